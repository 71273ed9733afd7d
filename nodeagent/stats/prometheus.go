package stats

import (
	"runtime"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
)

// series writes the samples of one subject. A name that ends in _total is a counter.
type series struct {
	out    chan<- prometheus.Metric
	labels prometheus.Labels
}

func (s series) put(name, help string, value float64) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	s.out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, s.labels), kind, value)
}

// collector describes nothing in advance, since its series come and go with pods.
type collector func(chan<- prometheus.Metric)

func (collector) Describe(chan<- *prometheus.Desc)       {}
func (c collector) Collect(out chan<- prometheus.Metric) { c(out) }

func seconds(nanoseconds uint64) float64 { return float64(nanoseconds) / float64(time.Second) }

const (
	cpuHelp        = "CPU time used, in core-seconds."
	workingSetHelp = "Memory in use that cannot be readily reclaimed, in bytes."
	startHelp      = "Start time, in seconds since the epoch."
)

// Resource has the series of /metrics/resource, which metrics-server reads.
func (c *Collector) Resource() prometheus.Collector {
	return collector(func(out chan<- prometheus.Metric) {
		// metrics-server takes rates from the samples' own times, and drops samples that have none.
		stamped, done := make(chan prometheus.Metric), make(chan struct{})
		go func(now time.Time) {
			defer close(done)
			for m := range stamped {
				out <- prometheus.NewMetricWithTimestamp(now, m)
			}
		}(time.Now())
		defer func() { close(stamped); <-done }()

		busy, _ := hostCPU(host)
		node, m := series{out: stamped}, HostMemory()
		node.put("node_cpu_usage_seconds_total", cpuHelp, seconds(busy))
		node.put("node_memory_working_set_bytes", workingSetHelp, float64(m.Total-m.Available))
		for _, pod := range c.Pods() {
			readings, total := pod.Read()
			for _, r := range readings {
				s := series{stamped, prometheus.Labels{"namespace": pod.Namespace, "pod": pod.Name, "container": r.Name}}
				s.put("container_cpu_usage_seconds_total", cpuHelp, seconds(r.CPU))
				s.put("container_memory_working_set_bytes", workingSetHelp, float64(r.WorkingSet))
				s.put("container_start_time_seconds", startHelp, float64(r.StartedAt.Unix()))
			}
			if s := (series{stamped, prometheus.Labels{"namespace": pod.Namespace, "pod": pod.Name}}); len(readings) > 0 {
				s.put("pod_cpu_usage_seconds_total", cpuHelp, seconds(total.CPU))
				s.put("pod_memory_working_set_bytes", workingSetHelp, float64(total.WorkingSet))
			}
		}
	})
}

// CAdvisor has the series of /metrics/cadvisor that the usual dashboards and alerts read.
func (c *Collector) CAdvisor() prometheus.Collector {
	return collector(func(out chan<- prometheus.Metric) {
		series{out: out}.put("machine_cpu_cores", "Logical cores.", float64(runtime.NumCPU()))
		series{out: out}.put("machine_memory_bytes", "Installed memory, in bytes.", float64(HostMemory().Total))
		for _, pod := range c.Pods() {
			labels := func(c engine.Container, image string) prometheus.Labels {
				return prometheus.Labels{
					"namespace": pod.Namespace, "pod": pod.Name, "container": c.Name, "image": image, "name": c.ID, "id": "/docker/" + c.ID,
				}
			}
			readings, _ := pod.Read()
			for _, r := range readings {
				if spec, ok := podspec.Find(pod.Pod, r.Name); ok {
					series{out, labels(r.Container, r.Image)}.container(r, podspec.Resources(spec.Resources))
				}
				for device, io := range readDiskIO(host, r.PID, r.ID) {
					s := series{out, labels(r.Container, r.Image)}
					s.labels["device"] = device
					s.diskIO(io)
				}
			}
			if received, sent, ok := pod.traffic(); ok {
				s := series{out, labels(pod.Sandbox, "sandbox")}
				s.labels["interface"] = podInterface
				s.traffic("receive", received)
				s.traffic("transmit", sent)
			}
		}
	})
}

func (s series) container(r Reading, limits engine.Resources) {
	s.put("container_cpu_usage_seconds_total", cpuHelp, seconds(r.CPU))
	s.put("container_memory_usage_bytes", "Memory in use, cache included, in bytes.", float64(r.Memory))
	s.put("container_memory_working_set_bytes", workingSetHelp, float64(r.WorkingSet))
	s.put("container_memory_rss", "Anonymous memory, in bytes.", float64(r.RSS))
	s.put("container_memory_cache", "Page cache, in bytes.", float64(r.Cache))
	s.put("container_oom_events_total", "Processes killed for lack of memory.", float64(r.OOMKills))
	s.put("container_threads", "Threads.", float64(r.Tasks))
	s.put("container_start_time_seconds", startHelp, float64(r.StartedAt.Unix()))
	s.put("container_last_seen", "Time of this reading, in seconds since the epoch.", float64(time.Now().Unix()))
	s.put("container_spec_cpu_shares", "CPU weight.", float64(limits.CPUShares))
	s.put("container_spec_cpu_period", "Period of the CPU quota, in microseconds.", engine.CPUPeriod)
	s.put("container_spec_memory_limit_bytes", "Memory limit in bytes, or 0.", float64(limits.MemoryBytes))
	if limits.CPUQuota > 0 {
		s.put("container_spec_cpu_quota", "CPU quota per period, in microseconds.", float64(limits.CPUQuota))
		s.put("container_cpu_cfs_periods_total", "Periods in which the container ran.", float64(r.Periods))
		s.put("container_cpu_cfs_throttled_periods_total", "Periods in which it used up its quota.", float64(r.ThrottledPeriods))
		s.put("container_cpu_cfs_throttled_seconds_total", "Time for which it was held back, in seconds.", seconds(r.Throttled))
	}
}

func (s series) diskIO(io DiskIO) {
	s.put("container_fs_reads_total", "Reads completed.", float64(io.Reads))
	s.put("container_fs_writes_total", "Writes completed.", float64(io.Writes))
	s.put("container_fs_reads_bytes_total", "Bytes read.", float64(io.ReadBytes))
	s.put("container_fs_writes_bytes_total", "Bytes written.", float64(io.WrittenBytes))
}

func (s series) traffic(direction string, t Traffic) {
	prefix := "container_network_" + direction
	s.put(prefix+"_bytes_total", "Bytes.", float64(t.Bytes))
	s.put(prefix+"_packets_total", "Packets.", float64(t.Packets))
	s.put(prefix+"_errors_total", "Errors.", float64(t.Errors))
	s.put(prefix+"_packets_dropped_total", "Packets dropped.", float64(t.Dropped))
}

// Agent has the series of /metrics.
func (c *Collector) Agent() prometheus.Collector {
	return collector(func(out chan<- prometheus.Metric) {
		var sandboxes float64
		states, claims := map[engine.State]float64{engine.Running: 0, engine.Exited: 0}, map[string]bool{}
		for _, pod := range c.Pods() {
			if pod.Sandbox.ID != "" {
				sandboxes++
			}
			for _, container := range pod.Containers {
				states[container.State]++
			}
			for _, v := range pod.Volumes() {
				if key := pod.Namespace + "/" + v.Claim; v.Claim != "" && !claims[key] {
					claims[key] = true // Pods may share a claim.
					if d, ok := c.disks.read(v.Path); ok {
						series{out, prometheus.Labels{"namespace": pod.Namespace, "persistentvolumeclaim": v.Claim}}.volume(d)
					}
				}
			}
		}
		series{out, prometheus.Labels{"node": c.NodeName}}.put("kubelet_node_name", "The node's name.", 1)
		series{out: out}.put("kubelet_running_pods", "Pods that have a running sandbox.", sandboxes)
		for state, count := range states {
			series{out, prometheus.Labels{"container_state": string(state)}}.put("kubelet_running_containers", "Containers by state.", count)
		}
	})
}

func (s series) volume(d Disk) {
	s.put("kubelet_volume_stats_capacity_bytes", "Size of the volume's file system.", float64(d.Capacity))
	s.put("kubelet_volume_stats_available_bytes", "Free bytes in the volume's file system.", float64(d.Available))
	s.put("kubelet_volume_stats_used_bytes", "Used bytes in the volume's file system.", float64(d.Used))
	s.put("kubelet_volume_stats_inodes", "Inodes of the volume's file system.", float64(d.Inodes))
	s.put("kubelet_volume_stats_inodes_free", "Free inodes in the volume's file system.", float64(d.InodesFree))
	s.put("kubelet_volume_stats_inodes_used", "Used inodes in the volume's file system.", float64(d.Inodes-d.InodesFree))
}
