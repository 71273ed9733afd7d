package pods

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
)

func TestPodThatTheNodeFailsShowsWhy(t *testing.T) {
	pod := podOf("initContainers: [{name: init}], containers: [{name: app}]")
	r := report{world: world{Pod: pod, StopBy: epoch}, Failure: verdict{"NodePorts", "taken"}}
	for _, agent := range []string{"the agent that rejected it", "the next agent"} {
		pod.Status = r.status(epoch)
		if s := pod.Status; s.Phase != corev1.PodFailed || s.Reason != "NodePorts" || len(s.InitContainerStatuses)+len(s.ContainerStatuses) > 0 {
			t.Errorf("%s reports %+v", agent, s)
		}
		r.Failure = verdict{}
	}

	r = report{
		world:   world{Pod: podOf("containers: [{name: late}, {name: ran}]"), Instances: []*instance{up("ran", 0, exit(137))}, StopBy: epoch},
		Failure: verdict{reasonDeadline, "too long"},
	}
	if got := r.status(epoch).ContainerStatuses[0].State.Waiting.Reason; got != reasonDeadline {
		t.Errorf("a container that will never start waits with the reason %q", got)
	}
}

func TestStatusHasTheUserOnlyWhenItIsCertain(t *testing.T) {
	pod := podOf(`securityContext: {runAsUser: 1, fsGroup: 4, supplementalGroups: [3, 4]},
containers: [{name: a, securityContext: {runAsGroup: 2}}, {name: b}]`)
	got := report{world: world{Pod: pod, Instances: []*instance{up("", 0), up("a", 0), up("b", 0)}}}.status(epoch).ContainerStatuses
	want := &corev1.ContainerUser{Linux: &corev1.LinuxContainerUser{UID: 1, GID: 2, SupplementalGroups: []int64{2, 3, 4}}}
	if diff := cmp.Diff([]*corev1.ContainerUser{want, nil}, []*corev1.ContainerUser{got[0].User, got[1].User}); diff != "" {
		t.Errorf("users (-want +got):\n%s", diff)
	}
}
