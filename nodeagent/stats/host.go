package stats

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Memory is the host's memory, in bytes.
type Memory struct{ Total, Available, Free, Anonymous uint64 }

// HostMemory reads the host's memory. Available is the kernel's own estimate.
func HostMemory() Memory {
	kib := readCounters(host, "proc/meminfo")
	return Memory{kib["MemTotal"] << 10, kib["MemAvailable"] << 10, kib["MemFree"] << 10, kib["AnonPages"] << 10}
}

// HostProcesses returns how many threads the host has, and how many it can have. Both are 0 if it does not say.
func HostProcesses() (running, most uint64) {
	load, _ := fs.ReadFile(host, "proc/loadavg")
	_, rest, _ := strings.Cut(string(load), "/")
	count, _, _ := strings.Cut(rest, " ")
	most = min(readCounters(host, "proc/sys/kernel/pid_max")[""], readCounters(host, "proc/sys/kernel/threads-max")[""])
	return min(number(count), most), most
}

// hostCPU returns the nanoseconds that the host's cores were busy, and the second of its boot.
func hostCPU(root fs.FS) (busy, boot uint64) {
	const tick = 10_000_000 // The kernel reports hundredths of a second, whatever its own rate.
	text, _ := fs.ReadFile(root, "proc/stat")
	for line := range strings.Lines(string(text)) {
		switch f := strings.Fields(line); {
		case len(f) > 7 && f[0] == "cpu": // user, nice, system, irq and softirq
			busy = tick * (number(f[1]) + number(f[2]) + number(f[3]) + number(f[6]) + number(f[7]))
		case len(f) == 2 && f[0] == "btime":
			boot = number(f[1])
		}
	}
	return busy, boot
}

// Disk is a file system's room.
type Disk struct{ Capacity, Available, Used, Inodes, InodesFree uint64 }

// DiskOf reads the file system that holds a path.
func DiskOf(path string) (Disk, error) {
	var s unix.Statfs_t
	if err := unix.Statfs(path, &s); err != nil {
		return Disk{}, fmt.Errorf("measuring the file system of %s: %w", path, err)
	}
	block := uint64(s.Bsize)
	return Disk{s.Blocks * block, s.Bavail * block, (s.Blocks - s.Bfree) * block, s.Files, s.Ffree}, nil
}

// TreeBytes returns the room that a folder takes on its own file system. What vanishes meanwhile counts as nothing.
func TreeBytes(ctx context.Context, dir string) (total int64) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return 0
	}
	defer root.Close()
	var device uint64
	linked := map[uint64]bool{}
	_ = fs.WalkDir(root.FS(), ".", func(path string, entry fs.DirEntry, _ error) error {
		info, err := root.Lstat(path)
		if err != nil {
			return ctx.Err()
		}
		stat := info.Sys().(*syscall.Stat_t)
		switch {
		case path == ".":
			device = stat.Dev
		case stat.Dev != device && entry.IsDir():
			return fs.SkipDir
		case !linked[stat.Ino]:
			total += stat.Blocks * 512
			if stat.Nlink > 1 && !entry.IsDir() {
				linked[stat.Ino] = true
			}
		}
		return ctx.Err()
	})
	return total
}

// Traffic is what has passed through a network interface in one direction.
type Traffic struct{ Bytes, Packets, Errors, Dropped uint64 }

// podInterface is the name of a pod's link, inside the pod.
const podInterface = "eth0"

func readTraffic(root fs.FS, pid int) (received, sent Traffic, ok bool) {
	text, _ := fs.ReadFile(root, fmt.Sprintf("proc/%d/net/dev", pid))
	for line := range strings.Lines(string(text)) {
		name, rest, _ := strings.Cut(line, ":")
		if f := strings.Fields(rest); strings.TrimSpace(name) == podInterface && len(f) >= 12 {
			return Traffic{number(f[0]), number(f[1]), number(f[2]), number(f[3])},
				Traffic{number(f[8]), number(f[9]), number(f[10]), number(f[11])}, true
		}
	}
	return received, sent, false
}
