package docker

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/moby/moby/api/types/container"
	"golang.org/x/sys/unix"
)

const (
	killedExitCode = 128 + int(unix.SIGKILL)
	// kernelLogBytes holds some dozens of the kernel's reports of a lack of memory.
	kernelLogBytes = 256 << 10
)

// victimLine is strict, since the kernel also logs names that a container chose. A file's name may begin a line, but has no slash.
var victimLine = regexp.MustCompile(`(?m)^<\d+>(?:\[[ .\w]+\])* ?oom-kill:constraint=\S*,task_memcg=(/[^,\s]*)`)

// ranOutOfMemory does not rely on Docker alone. containerd may tell it only after the exit, or miss a kill that closely
// follows the start. The kernel logs the cgroup of up to ten victims in five seconds, and each driver puts the id in that name.
func (e *Engine) ranOutOfMemory(id string, s *container.State) bool {
	if s.OOMKilled || s.ExitCode != killedExitCode {
		return s.OOMKilled
	}
	return slices.ContainsFunc(victimLine.FindAllSubmatch(e.kernelLog(), -1), func(match [][]byte) bool {
		return bytes.Contains(match[1], []byte(id))
	})
}

// readKernelLog returns the log's end, or nothing where the agent may not read it.
func readKernelLog() []byte {
	text := make([]byte, kernelLogBytes)
	n, _ := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, text)
	return text[:max(n, 0)]
}
