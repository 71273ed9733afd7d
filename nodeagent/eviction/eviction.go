// Package eviction protects the host when memory or disk runs short, and holds pods to their storage limits.
package eviction

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/pods"
	"wherry.dev/wherry/nodeagent/stats"
)

const (
	// A calm look is two system calls and a few small files.
	calmInterval     = 15 * time.Second
	pressureInterval = 3 * time.Second
	// Pressure is reported for this long after it has passed, so that pods do not flood straight back.
	pressureLingers = time.Minute
	// Images are removed once less than this share of their disk is free, until a little more is.
	cleanBelow, cleanUntil = 0.15, 0.20
	cleanInterval          = 5 * time.Minute
	// evictionGrace is short, since the host is at risk.
	evictionGrace = 2 * time.Second
)

// Thresholds say how little may be left, in bytes, before pods are evicted.
type Thresholds struct {
	// Memory is 100 MiB if zero.
	Memory uint64
	// Disk, if zero, is a twentieth of each disk but at most 2 GiB: the host's own files may well fill most of a large one.
	Disk uint64
}

// MemoryFloor returns the memory that pods may not count on.
func (t Thresholds) MemoryFloor() uint64 { return cmp.Or(t.Memory, 100<<20) }

// DiskFloor returns the room that pods may not count on, on a disk of the given size.
func (t Thresholds) DiskFloor(capacity uint64) uint64 { return cmp.Or(t.Disk, min(capacity/20, 2<<30)) }

func (t Thresholds) short(d stats.Disk) bool {
	// Some file systems have no fixed count of inodes, and report none.
	return d.Available < t.DiskFloor(d.Capacity) || d.InodesFree < min(d.Inodes/20, 50_000)
}

// A Watcher looks after one node.
type Watcher struct {
	Thresholds Thresholds
	// Dirs holds a folder on each file system that pods fill. ImageDir is among them.
	Dirs     []string
	ImageDir string

	Memory       func() stats.Memory
	Disk         func(dir string) (stats.Disk, error)
	Processes    func() (running, most uint64)
	WrittenBytes func(ctx context.Context, container string) (int64, error)
	Pods         func() []*pods.Pod
	Evict        func(pod types.UID, message string, grace time.Duration)
	CleanImages  func(ctx context.Context, now time.Time, inUse map[string]bool, enough func() bool) error
	Report       func(memory, disk, pids bool)

	memoryLowAt, diskLowAt, pidsLowAt, cleanedAt time.Time
	// victim is the pod last evicted for pressure. The next waits until it has stopped.
	victim types.UID
}

// Run watches until the context ends.
func (w *Watcher) Run(ctx context.Context) {
	for {
		interval := calmInterval
		if evicting := w.Look(ctx, time.Now()); evicting {
			interval = pressureInterval
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait.Jitter(interval, 0.3)):
		}
	}
}

// Look makes one round, and reports whether a pod is being evicted for the node's sake.
func (w *Watcher) Look(ctx context.Context, now time.Time) (evicting bool) {
	all := w.Pods()
	w.cleanImages(ctx, all, now)
	memoryLow, diskLow := w.Memory().Available < w.Thresholds.MemoryFloor(), w.diskLow()
	if memoryLow {
		w.memoryLowAt = now
	}
	if diskLow {
		w.diskLowAt = now
	}
	// A shortage of process ids keeps new pods away, and evicts none.
	if running, most := w.Processes(); running > most-most/20 {
		w.pidsLowAt = now
	}
	lingers := func(since time.Time) bool { return now.Sub(since) < pressureLingers }
	w.Report(lingers(w.memoryLowAt), lingers(w.diskLowAt), lingers(w.pidsLowAt))

	var candidates []candidate
	for _, pod := range all {
		if pod.UID == w.victim && !podinfo.Ended(pod.Pod) {
			evicting = true
		}
		if pod.Ending || pod.Sandbox.ID == "" {
			continue
		}
		if limitsStorage(pod.Pod) {
			if message := overLimit(pod.Pod, w.storageOf(ctx, pod)); message != "" {
				w.Evict(pod.UID, message, evictionGrace)
				continue
			}
		}
		switch {
		case memoryLow:
			_, usage := pod.Read()
			candidates = append(candidates, candidate{pod.Pod, corev1.ResourceMemory, int64(usage.WorkingSet)})
		case diskLow:
			candidates = append(candidates, candidate{pod.Pod, corev1.ResourceEphemeralStorage, w.storageOf(ctx, pod).total()})
		}
	}
	if c, ok := choose(candidates); ok && !evicting {
		w.victim = c.pod.UID
		w.Evict(c.pod.UID, c.message(), evictionGrace)
		return true
	}
	return evicting
}

func (w *Watcher) diskLow() bool {
	return slices.ContainsFunc(w.Dirs, func(dir string) bool {
		d, err := w.Disk(dir)
		return err == nil && w.Thresholds.short(d)
	})
}

func (w *Watcher) cleanImages(ctx context.Context, all []*pods.Pod, now time.Time) {
	hasRoom := func(share float64) bool {
		d, err := w.Disk(w.ImageDir)
		return err != nil || float64(d.Available) >= share*float64(d.Capacity) && !w.Thresholds.short(d)
	}
	if now.Sub(w.cleanedAt) < cleanInterval && !w.diskLow() || hasRoom(cleanBelow) {
		return
	}
	w.cleanedAt = now
	inUse := map[string]bool{}
	for _, pod := range all {
		for _, c := range pod.Containers {
			inUse[c.ImageID] = true
		}
	}
	if err := w.CleanImages(ctx, now, inUse, func() bool { return hasRoom(cleanUntil) || ctx.Err() != nil }); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot remove unused images")
	}
}

// storageOf walks the pod's files, so it is called only for pods with limits or on a disk that is short.
func (w *Watcher) storageOf(ctx context.Context, pod *pods.Pod) storage {
	s := storage{containers: map[string]int64{}, volumes: map[string]int64{}}
	for _, c := range pod.Containers {
		if c.State != engine.Running {
			continue
		}
		s.containers[c.Name], _ = w.WrittenBytes(ctx, c.ID) // What cannot be measured is not held against the pod.
		if c.LogPath != "" {
			s.containers[c.Name] += stats.TreeBytes(ctx, filepath.Dir(c.LogPath))
		}
	}
	for _, v := range pod.Volumes() {
		if v.OnDisk {
			s.volumes[v.Name] = stats.TreeBytes(ctx, v.Path)
		}
	}
	files, _ := os.ReadDir(pod.Dir)
	for _, f := range files {
		if info, err := f.Info(); err == nil && !f.IsDir() {
			s.files += info.Size()
		}
	}
	return s
}
