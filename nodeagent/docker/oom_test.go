package docker

import (
	"testing"

	"github.com/moby/moby/api/types/container"
)

func TestTheKernelKnowsOfKillsThatDockerMissed(t *testing.T) {
	e := &Engine{kernelLog: func() []byte {
		return []byte(`<6>[8.1] Memory cgroup stats for /docker/aaaa:
<6>[    8.2] oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=bbbb,mems_allowed=0,oom_memcg=/docker/bbbb,task_memcg=/docker/bbbb,task=dd,pid=7,uid=0
<6>[9.3][    T8] oom-kill:constraint=CONSTRAINT_NONE,nodemask=(null),cpuset=docker-aaaa.scope,mems_allowed=0,global_oom,task_memcg=/system.slice/docker-cccc.scope,task=dd,pid=8,uid=0
<6>[9.4] ,task_memcg=/[9]: segfault at 0 in ,task_memcg=eeee
<6>[9.4] oom-kill:constraint=,task_memcg=eeee[400000+1000]
<5>[9.5] audit: apparmor="DENIED" name="/oom-kill:constraint=,task_memcg=/eeee"
`)
	}}
	for name, tc := range map[string]struct {
		id    string
		state container.State
		want  bool
	}{
		"at its limit, under cgroupfs":          {"bbbb", container.State{ExitCode: 137}, true},
		"on a full host, under systemd":         {"cccc", container.State{ExitCode: 137}, true},
		"killed by hand, and named in a report": {"aaaa", container.State{ExitCode: 137}, false},
		"named by a file":                       {"eeee", container.State{ExitCode: 137}, false},
		"failed by itself":                      {"bbbb", container.State{ExitCode: 1}, false},
		"known to Docker alone":                 {"dddd", container.State{ExitCode: 137, OOMKilled: true}, true},
	} {
		if got := e.ranOutOfMemory(tc.id, &tc.state); got != tc.want {
			t.Errorf("%s: out of memory is %v", name, got)
		}
	}
}
