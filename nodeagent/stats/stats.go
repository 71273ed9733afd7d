// Package stats measures the node and its pods, and serves the figures under kubelet's names.
// It reads the kernel's counters when asked and never calls the engine, so it costs nothing between scrapes.
package stats

import (
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/volume"
)

const (
	// A CPU rate needs two readings. An earlier one serves if its age is within these bounds.
	shortestWindow = 250 * time.Millisecond
	longestWindow  = 2 * time.Minute
	// nodeKey stands for the host among container ids.
	nodeKey = ""
)

// Pod is a pod and what it has on the node.
type Pod struct {
	*corev1.Pod
	// Sandbox is zero unless one runs.
	Sandbox engine.Container
	// Containers holds the attempts that were started and still exist.
	Containers []engine.Container
	// Dir holds the files that the agent binds into its containers.
	Dir string
	// Ending says that the pod is being stopped, or has been.
	Ending bool
	// Volume returns a volume if it is ready. It is nil before the pod has any.
	Volume func(name string) (volume.Volume, bool)
}

// Volumes returns those that are ready.
func (p *Pod) Volumes() []volume.Volume {
	var ready []volume.Volume
	for _, spec := range p.Spec.Volumes {
		if p.Volume != nil {
			if v, ok := p.Volume(spec.Name); ok {
				ready = append(ready, v)
			}
		}
	}
	return ready
}

// Running returns the pod's running container of that name.
func (p *Pod) Running(name string) (engine.Container, bool) {
	for _, c := range p.Containers {
		if c.Name == name && c.State == engine.Running {
			return c, true
		}
	}
	return engine.Container{}, false
}

// A Reading is the usage of one running container.
type Reading struct {
	engine.Container
	Usage
}

// Read measures the pod's running containers, and their sum.
func (p *Pod) Read() (containers []Reading, total Usage) {
	for _, c := range p.Containers {
		if c.State != engine.Running {
			continue
		}
		if usage, err := OfProcess(c.PID, c.ID); err == nil { // Otherwise it has just exited.
			containers = append(containers, Reading{c, usage})
			total.add(usage)
		}
	}
	return containers, total
}

// A Collector measures a node.
type Collector struct {
	NodeName string
	// DataDir and ImageDir are on the file systems of volumes and of images.
	DataDir, ImageDir string
	Pods              func() []*Pod

	mu sync.Mutex
	// base is the reading from which rates are taken, and newer is the one that will succeed it.
	base, newer cpuReading
	disks       diskReader
}

type cpuReading struct {
	at   time.Time
	used map[string]uint64
}

// Summary returns the figures of /stats/summary.
func (c *Collector) Summary(ctx context.Context, onlyCPUAndMemory bool) *statsapi.Summary {
	base := c.cpuBase(ctx)
	now := cpuReading{time.Now(), map[string]uint64{}}
	stamp := metav1.NewTime(now.at)
	cpu := func(key string, used uint64, started time.Time) *statsapi.CPUStats {
		now.used[key] = used
		before, seen := base.used[key]
		window := now.at.Sub(base.at)
		if !seen {
			window = max(now.at.Sub(started), shortestWindow)
		}
		rate := uint64(float64(used-min(before, used)) / window.Seconds())
		return &statsapi.CPUStats{Time: stamp, UsageCoreNanoSeconds: &used, UsageNanoCores: &rate}
	}

	busy, boot := hostCPU(host)
	booted, m := time.Unix(int64(boot), 0), HostMemory()
	summary := &statsapi.Summary{Node: statsapi.NodeStats{
		NodeName: c.NodeName, StartTime: metav1.NewTime(booted), CPU: cpu(nodeKey, busy, booted),
		Memory: &statsapi.MemoryStats{
			Time: stamp, AvailableBytes: &m.Available, UsageBytes: new(m.Total - m.Free),
			WorkingSetBytes: new(m.Total - m.Available), RSSBytes: &m.Anonymous,
		},
	}}
	if !onlyCPUAndMemory {
		summary.Node.Fs = c.fsStats(c.DataDir, stamp)
		summary.Node.Runtime = &statsapi.RuntimeStats{ImageFs: c.fsStats(c.ImageDir, stamp)}
	}
	for _, pod := range c.Pods() {
		readings, total := pod.Read()
		if len(readings) == 0 {
			continue
		}
		s := statsapi.PodStats{
			PodRef:    statsapi.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: string(pod.UID)},
			StartTime: metav1.NewTime(pod.Sandbox.StartedAt), Memory: memoryStats(total, stamp),
			CPU: &statsapi.CPUStats{Time: stamp, UsageCoreNanoSeconds: &total.CPU, UsageNanoCores: new(uint64)},
		}
		for _, r := range readings {
			cs := statsapi.ContainerStats{
				Name: r.Name, StartTime: metav1.NewTime(r.StartedAt), CPU: cpu(r.ID, r.CPU, r.StartedAt), Memory: memoryStats(r.Usage, stamp),
			}
			*s.CPU.UsageNanoCores += *cs.CPU.UsageNanoCores
			s.Containers = append(s.Containers, cs)
		}
		if !onlyCPUAndMemory {
			c.addDetails(&s, pod, total, stamp)
		}
		summary.Pods = append(summary.Pods, s)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if now.at.Sub(c.newer.at) >= shortestWindow {
		c.base, c.newer = c.newer, now
	}
	return summary
}

// cpuBase returns the latest reading that is old enough. If there is none, it takes one and lets it age.
func (c *Collector) cpuBase(ctx context.Context) cpuReading {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range []cpuReading{c.newer, c.base} {
		if age := time.Since(r.at); age >= shortestWindow && age <= longestWindow {
			return r
		}
	}
	c.newer = cpuReading{time.Now(), map[string]uint64{}}
	c.newer.used[nodeKey], _ = hostCPU(host)
	for _, pod := range c.Pods() {
		readings, _ := pod.Read()
		for _, r := range readings {
			c.newer.used[r.ID] = r.CPU
		}
	}
	select {
	case <-ctx.Done():
	case <-time.After(shortestWindow):
	}
	return c.newer
}

func memoryStats(u Usage, stamp metav1.Time) *statsapi.MemoryStats {
	return &statsapi.MemoryStats{
		Time: stamp, UsageBytes: &u.Memory, WorkingSetBytes: &u.WorkingSet, RSSBytes: &u.RSS,
		PageFaults: &u.PageFaults, MajorPageFaults: &u.MajorPageFaults,
	}
}

func (c *Collector) addDetails(s *statsapi.PodStats, pod *Pod, total Usage, stamp metav1.Time) {
	s.ProcessStats = &statsapi.ProcessStats{ProcessCount: &total.Tasks}
	if in, out, ok := pod.traffic(); ok {
		link := statsapi.InterfaceStats{Name: podInterface, RxBytes: &in.Bytes, RxErrors: &in.Errors, TxBytes: &out.Bytes, TxErrors: &out.Errors}
		s.Network = &statsapi.NetworkStats{Time: stamp, InterfaceStats: link, Interfaces: []statsapi.InterfaceStats{link}}
	}
	for _, v := range pod.Volumes() {
		if v.Claim == "" {
			continue
		}
		if fs := c.fsStats(v.Path, stamp); fs != nil {
			s.VolumeStats = append(s.VolumeStats, statsapi.VolumeStats{
				Name: v.Name, FsStats: *fs, PVCRef: &statsapi.PVCReference{Name: v.Claim, Namespace: pod.Namespace},
			})
		}
	}
}

func (p *Pod) traffic() (received, sent Traffic, ok bool) {
	if p.Spec.HostNetwork {
		return received, sent, false
	}
	return readTraffic(host, p.Sandbox.PID)
}

func (c *Collector) fsStats(path string, stamp metav1.Time) *statsapi.FsStats {
	d, ok := c.disks.read(path)
	if !ok {
		return nil
	}
	return &statsapi.FsStats{
		Time: stamp, CapacityBytes: &d.Capacity, AvailableBytes: &d.Available, UsedBytes: &d.Used,
		Inodes: &d.Inodes, InodesFree: &d.InodesFree, InodesUsed: new(d.Inodes - d.InodesFree),
	}
}

// diskTimeout is how long a scrape waits for a file system, which may be on a server that is down.
const diskTimeout = time.Second

// A diskReader remembers the file systems that have not answered yet, so that each holds up one call at most.
type diskReader struct{ asked sync.Map }

func (c *diskReader) read(path string) (Disk, bool) {
	type query struct {
		done     chan struct{}
		deadline time.Time
		disk     Disk
		err      error
	}
	stored, joined := c.asked.LoadOrStore(path, &query{done: make(chan struct{}), deadline: time.Now().Add(diskTimeout)})
	q := stored.(*query)
	if !joined {
		go func() {
			q.disk, q.err = DiskOf(path)
			c.asked.Delete(path)
			close(q.done)
		}()
	}
	select {
	case <-q.done:
		return q.disk, q.err == nil
	case <-time.After(time.Until(q.deadline)):
		return Disk{}, false
	}
}
