package stats

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
)

// Usage is what a cgroup has used. CPU times are in nanoseconds, and memory is in bytes.
type Usage struct {
	CPU                                  uint64
	Periods, ThrottledPeriods, Throttled uint64

	Memory, WorkingSet, RSS, Cache uint64
	PageFaults, MajorPageFaults    uint64
	OOMKills                       uint64

	Tasks uint64
}

func (u *Usage) add(v Usage) {
	u.CPU += v.CPU
	u.Memory += v.Memory
	u.WorkingSet += v.WorkingSet
	u.RSS += v.RSS
	u.PageFaults += v.PageFaults
	u.MajorPageFaults += v.MajorPageFaults
	u.Tasks += v.Tasks
}

// host is the root of the file system, from which /proc and /sys are read.
var host = os.DirFS("/")

// OfProcess reads the cgroup of the container that has the given id and first process.
func OfProcess(pid int, id string) (Usage, error) { return readUsage(host, pid, id) }

// cgroupsOf returns a container's folder for each controller. It asks the process, so it need not know the engine's
// cgroup driver.
func cgroupsOf(root fs.FS, pid int, id string) (map[string]string, error) {
	table, err := fs.ReadFile(root, fmt.Sprintf("proc/%d/cgroup", pid))
	if err != nil {
		return nil, err
	}
	// The unified hierarchy has the controller "".
	dirs := map[string]string{}
	for line := range strings.Lines(string(table)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		// The process may have moved down into a cgroup of its own making, or its id may be another's by now.
		before, after, ours := strings.Cut(fields[2], id)
		if !ours {
			continue
		}
		suffix, _, _ := strings.Cut(after, "/")
		for controller := range strings.SplitSeq(fields[1], ",") {
			dirs[controller] = path.Join("sys/fs/cgroup", fields[1], before+id+suffix)
		}
	}
	return dirs, nil
}

func readUsage(root fs.FS, pid int, id string) (Usage, error) {
	dirs, err := cgroupsOf(root, pid, id)
	if err != nil {
		return Usage{}, err
	}
	read := func(controller, name string) counters { return readCounters(root, path.Join(dirs[controller], name)) }

	var u Usage
	var inactive uint64
	switch {
	case dirs["memory"] != "":
		cpu, memory := read("cpu", "cpu.stat"), read("memory", "memory.stat")
		u = Usage{
			CPU:     read("cpuacct", "cpuacct.usage")[""],
			Periods: cpu["nr_periods"], ThrottledPeriods: cpu["nr_throttled"], Throttled: cpu["throttled_time"],
			Memory: read("memory", "memory.usage_in_bytes")[""], RSS: memory["total_rss"], Cache: memory["total_cache"],
			PageFaults: memory["total_pgfault"], MajorPageFaults: memory["total_pgmajfault"],
			OOMKills: read("memory", "memory.oom_control")["oom_kill"], Tasks: read("pids", "pids.current")[""],
		}
		inactive = memory["total_inactive_file"]
	case dirs[""] != "":
		cpu, memory := read("", "cpu.stat"), read("", "memory.stat")
		u = Usage{
			CPU:     cpu["usage_usec"] * 1000,
			Periods: cpu["nr_periods"], ThrottledPeriods: cpu["nr_throttled"], Throttled: cpu["throttled_usec"] * 1000,
			Memory: read("", "memory.current")[""], RSS: memory["anon"], Cache: memory["file"],
			PageFaults: memory["pgfault"], MajorPageFaults: memory["pgmajfault"],
			OOMKills: read("", "memory.events")["oom_kill"], Tasks: read("", "pids.current")[""],
		}
		inactive = memory["inactive_file"]
	default:
		return u, fmt.Errorf("process %d is not in container %.12s", pid, id)
	}
	u.WorkingSet = u.Memory - min(inactive, u.Memory)
	return u, nil
}

// counters holds the lines "name number" of a kernel file. A lone number has the name "".
type counters map[string]uint64

// readCounters reads a missing file as empty, since a kernel may lack any controller.
func readCounters(root fs.FS, name string) counters {
	text, _ := fs.ReadFile(root, name)
	c := counters{}
	for line := range strings.Lines(string(text)) {
		switch fields := strings.Fields(line); len(fields) {
		case 0:
		case 1:
			c[""] = number(fields[0])
		default:
			c[strings.TrimSuffix(fields[0], ":")] = number(fields[1])
		}
	}
	return c
}

func number(s string) uint64 {
	n, _ := strconv.ParseUint(s, 10, 64)
	return n
}
