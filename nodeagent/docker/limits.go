package docker

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// hostLimits is the most that a container can be granted here. Asking for more fails its start.
type hostLimits struct {
	openFiles        int64
	leastOOMScoreAdj int
}

// readHostLimits takes the agent's own bounds for Docker's. They bind where root lacks CAP_SYS_RESOURCE,
// as in a container or on some virtual servers.
func readHostLimits() hostLimits {
	limits := hostLimits{openFiles: 1 << 20, leastOOMScoreAdj: -1000}
	if n, ok := readNumber("/proc/sys/fs/nr_open"); ok {
		limits.openFiles = min(limits.openFiles, int64(n))
	}
	capable, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
	if capable == 1 && !inUserNamespace() {
		return limits
	}
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil {
		limits.openFiles = int64(min(uint64(limits.openFiles), files.Max))
	}
	own, _ := readNumber("/proc/self/oom_score_adj")
	limits.leastOOMScoreAdj = max(own, 0)
	return limits
}

func inUserNamespace() bool {
	uids, err := os.ReadFile("/proc/self/uid_map")
	return err == nil && strings.Join(strings.Fields(string(uids)), " ") != "0 0 4294967295"
}

func readNumber(path string) (int, bool) {
	text, _ := os.ReadFile(path)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return n, err == nil
}
