package pods

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// userOf returns whom a process runs as, or nil if it has gone. Only the runtime knows what the names in an image mean.
func userOf(pid int) *corev1.ContainerUser {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	ids := map[string][]int64{}
	for line := range strings.Lines(string(status)) {
		key, values, _ := strings.Cut(line, ":")
		for value := range strings.FieldsSeq(values) {
			if id, err := strconv.ParseInt(value, 10, 64); err == nil {
				ids[key] = append(ids[key], id)
			}
		}
	}
	if len(ids["Uid"]) == 0 || len(ids["Gid"]) == 0 {
		return nil
	}
	groups := append(ids["Groups"], ids["Gid"][0])
	slices.Sort(groups)
	return &corev1.ContainerUser{Linux: &corev1.LinuxContainerUser{UID: ids["Uid"][0], GID: ids["Gid"][0], SupplementalGroups: slices.Compact(groups)}}
}
