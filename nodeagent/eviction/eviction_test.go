package eviction

import (
	"context"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/pods"
	"wherry.dev/wherry/nodeagent/stats"
)

func TestDiskPressureEvictsOneAtATimeInOrder(t *testing.T) {
	written := map[string]int64{}
	pod := func(name string, priority int32, request string, usedMiB int64) *pods.Pod {
		p := &pods.Pod{Pod: &corev1.Pod{}, Sandbox: engine.Container{ID: "s"}, Containers: []engine.Container{{ID: name, State: engine.Running}}}
		p.UID, p.Spec.Priority, written[name] = types.UID(name), &priority, usedMiB<<20
		p.Spec.Containers = []corev1.Container{{Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{"ephemeral-storage": resource.MustParse(request)}}}}
		return p
	}
	all := []*pods.Pod{
		pod("critical", 2_000_000_000, "0", 900), pod("within its request", 0, "1Gi", 800), pod("tiny", 0, "0", 1),
		pod("important", 5, "0", 700), pod("small", 0, "0", 100), pod("large", 0, "100Mi", 600),
	}
	var evicted []types.UID
	var pressure, cleaned bool
	disk := stats.Disk{Capacity: 1 << 40, Available: 3 << 30}
	w := &Watcher{
		Dirs:         []string{"data"},
		Memory:       func() stats.Memory { return stats.Memory{Available: 1 << 30} },
		Disk:         func(string) (stats.Disk, error) { return disk, nil },
		WrittenBytes: func(_ context.Context, id string) (int64, error) { return written[id], nil },
		Pods:         func() []*pods.Pod { return all },
		Evict:        func(uid types.UID, _ string, _ time.Duration) { evicted = append(evicted, uid) },
		CleanImages:  func(context.Context, time.Time, map[string]bool, func() bool) error { cleaned = true; return nil },
		Processes:    func() (uint64, uint64) { return 1, 100 },
		Report:       func(_, disk, _ bool) { pressure = disk },
	}
	now := time.Now()
	if w.Look(t.Context(), now); pressure || len(evicted) > 0 || !cleaned {
		t.Fatalf("on a large disk that is nearly full: pressure %v, evicted %v, images cleaned %v", pressure, evicted, cleaned)
	}

	disk.Available = 1 << 30
	for range all {
		before := len(evicted)
		w.Look(t.Context(), now)
		if w.Look(t.Context(), now); len(evicted) > before+1 {
			t.Fatalf("evicted %v without waiting for a pod to stop", evicted)
		}
		for _, p := range all {
			if p.UID == w.victim {
				p.Ending, p.Status.Phase = true, corev1.PodFailed
			}
		}
	}
	if diff := cmp.Diff([]types.UID{"large", "small", "important"}, evicted); diff != "" {
		t.Errorf("evictions (-want +got):\n%s", diff)
	}

	disk.Available = 3 << 30
	if w.Look(t.Context(), now.Add(time.Second)); !pressure {
		t.Error("pressure ended at once")
	}
	if w.Look(t.Context(), now.Add(pressureLingers)); pressure {
		t.Error("pressure did not end")
	}
}

func TestPIDPressureComesWithinATwentiethOfTheLimit(t *testing.T) {
	for running, want := range map[uint64]bool{950: false, 951: true} {
		var got bool
		w := &Watcher{
			Memory:    func() stats.Memory { return stats.Memory{Available: 1 << 30} },
			Disk:      func(string) (stats.Disk, error) { return stats.Disk{Capacity: 100, Available: 100}, nil },
			Processes: func() (uint64, uint64) { return running, 1000 },
			Pods:      func() []*pods.Pod { return nil },
			Report:    func(_, _, pids bool) { got = pids },
		}
		if w.Look(t.Context(), time.Now()); got != want {
			t.Errorf("with %d of 1000: pressure is %v", running, got)
		}
	}
}
