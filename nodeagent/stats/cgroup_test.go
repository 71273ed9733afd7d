package stats

import (
	"io/fs"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
)

func TestUsageUnderEachCgroupLayout(t *testing.T) {
	unified := func(dir, own string) map[string]string {
		return map[string]string{
			"proc/7/cgroup":                            "0::/" + dir + own + "\n",
			"sys/fs/cgroup/" + dir + "/cpu.stat":       "usage_usec 5\nnr_throttled 2\n",
			"sys/fs/cgroup/" + dir + "/memory.current": "100\n",
			"sys/fs/cgroup/" + dir + "/memory.stat":    "anon 60\ninactive_file 30\n",
		}
	}
	for name, files := range map[string]map[string]string{
		"v2, systemd":                 unified("system.slice/docker-c0ffee.scope", ""),
		"v2, cgroupfs":                unified("docker/c0ffee", ""),
		"v2, with cgroups of its own": unified("docker/c0ffee", "/init.scope"),
		"v1 beside an empty v2": {
			"proc/7/cgroup": "4:memory:/docker/c0ffee\n3:cpu,cpuacct:/docker/c0ffee\n0::/docker/c0ffee\n",
			"sys/fs/cgroup/cpu,cpuacct/docker/c0ffee/cpuacct.usage":    "5000\n",
			"sys/fs/cgroup/cpu,cpuacct/docker/c0ffee/cpu.stat":         "nr_throttled 2\n",
			"sys/fs/cgroup/memory/docker/c0ffee/memory.usage_in_bytes": "100\n",
			"sys/fs/cgroup/memory/docker/c0ffee/memory.stat":           "total_rss 60\ntotal_inactive_file 30\n",
		},
	} {
		root := fstest.MapFS{}
		for path, text := range files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		got, err := readUsage(root, 7, "c0ffee")
		if diff := cmp.Diff(Usage{CPU: 5000, ThrottledPeriods: 2, Memory: 100, WorkingSet: 70, RSS: 60}, got); diff != "" || err != nil {
			t.Errorf("%s: error %v, usage (-want +got):\n%s", name, err, diff)
		}
		if _, err := readUsage(root, 7, "another"); err == nil {
			t.Errorf("%s: a process id that was reused was measured", name)
		}
	}
}

func TestDiskIOUnderEachCgroupVersion(t *testing.T) {
	for name, files := range map[string]map[string]string{
		"v2": {
			"proc/7/cgroup":                       "0::/docker/c0ffee\n",
			"sys/fs/cgroup/docker/c0ffee/io.stat": "7:0 \n8:0 rbytes=300 wbytes=400 rios=1 wios=2 dbytes=9 dios=9\n",
		},
		"v1": {
			"proc/7/cgroup": "5:blkio:/docker/c0ffee\n0::/docker/c0ffee\n",
			"sys/fs/cgroup/blkio/docker/c0ffee/blkio.throttle.io_serviced_recursive":      "8:0 Read 1\n8:0 Write 2\n8:0 Total 3\nTotal 3\n",
			"sys/fs/cgroup/blkio/docker/c0ffee/blkio.throttle.io_service_bytes_recursive": "8:0 Read 300\n8:0 Write 400\nTotal 700\n",
		},
	} {
		root := fstest.MapFS{"sys/dev/block/8:0": {Mode: fs.ModeSymlink, Data: []byte("../../devices/pci0/block/sda")}}
		for path, text := range files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if diff := cmp.Diff(map[string]DiskIO{"/dev/sda": {1, 2, 300, 400}}, readDiskIO(root, 7, "c0ffee")); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
