package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"k8s.io/apimachinery/pkg/util/wait"

	"wherry.dev/wherry/test/lab"
)

// memory is in bytes of proportional set size, which counts a shared page once in all.
type memory struct{ total, anonymous uint64 }

// usage is what a set of processes has used so far.
type usage struct {
	memory  memory
	cpu     time.Duration
	written uint64
}

// survey sums up the host's processes that have one of the given names, or all of them.
func survey(host *lab.Host, programs []string) (usage, error) {
	processes, err := processesOf(host)
	var sum usage
	for _, p := range processes {
		stat, err := p.Stat()
		if err != nil || (programs != nil && !slices.Contains(programs, stat.Comm)) {
			continue
		}
		// A process that ends just now has nothing to add.
		io, _ := p.IO()
		rollup, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", p.PID))
		const tick = time.Second / 100
		sum.cpu += time.Duration(int(stat.UTime+stat.STime)+stat.CUTime+stat.CSTime) * tick
		sum.written += io.WriteBytes
		sum.memory.total += uint64(numberAfter(rollup, "Pss:")) << 10
		sum.memory.anonymous += uint64(numberAfter(rollup, "Pss_Anon:")) << 10
	}
	if err == nil && sum.memory.total == 0 {
		err = errors.New("found no process to measure")
	}
	return sum, err
}

// surveyOver returns what processes use during a time, with their memory at its end.
func surveyOver(ctx context.Context, host *lab.Host, programs []string, d time.Duration) (usage, error) {
	before, err := survey(host, programs)
	if err := errors.Join(err, sleep(ctx, d)); err != nil {
		return usage{}, err
	}
	after, err := survey(host, programs)
	return usage{after.memory, after.cpu - before.cpu, after.written - before.written}, err
}

// numberAfter reads the line of a report that begins with a label.
func numberAfter(report []byte, label string) (number float64) {
	if _, rest, found := strings.Cut(string(report), "\n"+label); found {
		_, _ = fmt.Sscan(rest, &number)
	}
	return number
}

// kill ends the host's processes that have one of the given names, and waits until they are gone.
func kill(ctx context.Context, host *lab.Host, programs []string) error {
	return wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) {
		processes, err := processesOf(host)
		gone := true
		for _, p := range processes {
			if name, _ := p.Comm(); slices.Contains(programs, name) {
				gone = syscall.Kill(p.PID, syscall.SIGKILL) != nil && gone
			}
		}
		return gone, err
	})
}

// processesOf returns the processes in a host's PID namespace, and their descendants in containers.
func processesOf(host *lab.Host) ([]procfs.Proc, error) {
	first, err := host.InitPID()
	if err != nil {
		return nil, err
	}
	namespaceOf := func(pid int) string {
		link, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid))
		return link
	}
	all, err := procfs.AllProcs()
	parents := map[int]int{}
	for _, p := range all {
		stat, _ := p.Stat()
		parents[p.PID] = stat.PPID
	}
	inside := namespaceOf(first)
	return slices.DeleteFunc(all, func(p procfs.Proc) bool {
		for pid := p.PID; pid != 0; pid = parents[pid] {
			if namespaceOf(pid) == inside {
				return false
			}
		}
		return true
	}), err
}
