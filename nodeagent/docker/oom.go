package docker

import (
	"bytes"

	"github.com/docker/docker/api/types/container"
	"golang.org/x/sys/unix"
)

const (
	killedExitCode = 128 + int(unix.SIGKILL)
	// kernelLogBytes holds some dozens of the kernel's reports of a lack of memory.
	kernelLogBytes = 256 << 10
)

// ranOutOfMemory does not rely on Docker alone. containerd may tell it only after the exit, or miss a kill that closely
// follows the start. The kernel logs the victim's cgroup before it kills, and each cgroup driver puts the id in that name.
func (e *Engine) ranOutOfMemory(id string, s *container.State) bool {
	if s.OOMKilled || s.ExitCode != killedExitCode {
		return s.OOMKilled
	}
	for line := range bytes.Lines(e.kernelLog()) {
		if _, victim, _ := bytes.Cut(line, []byte(",task_memcg=")); bytes.Contains(victim, []byte(id)) {
			return true
		}
	}
	return false
}

// readKernelLog returns the log's end, or nothing where the agent may not read it.
func readKernelLog() []byte {
	text := make([]byte, kernelLogBytes)
	n, _ := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, text)
	return text[:max(n, 0)]
}
