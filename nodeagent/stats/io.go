package stats

import (
	"io/fs"
	"path"
	"strings"
)

// DiskIO is what a cgroup has asked of one block device.
type DiskIO struct{ Reads, Writes, ReadBytes, WrittenBytes uint64 }

// readDiskIO returns a container's I/O by the path of the device.
func readDiskIO(root fs.FS, pid int, id string) map[string]DiskIO {
	dirs, _ := cgroupsOf(root, pid, id) // A container that has just ended has no I/O to show.
	// Both versions come down to a device's number and a key.
	counts := map[string]counters{}
	each := func(controller, name string, take func(c counters, fields []string)) {
		text, _ := fs.ReadFile(root, path.Join(dirs[controller], name))
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > 2 {
				if counts[fields[0]] == nil {
					counts[fields[0]] = counters{}
				}
				take(counts[fields[0]], fields[1:])
			}
		}
	}
	if dirs["blkio"] != "" {
		each("blkio", "blkio.throttle.io_serviced_recursive", func(c counters, f []string) { c[f[0]] = number(f[1]) })
		each("blkio", "blkio.throttle.io_service_bytes_recursive", func(c counters, f []string) { c[f[0]+"Bytes"] = number(f[1]) })
	} else if dirs[""] != "" {
		keys := map[string]string{"rios": "Read", "wios": "Write", "rbytes": "ReadBytes", "wbytes": "WriteBytes"}
		each("", "io.stat", func(c counters, fields []string) {
			for _, field := range fields {
				key, value, _ := strings.Cut(field, "=")
				c[keys[key]] = number(value)
			}
		})
	}
	devices := map[string]DiskIO{}
	for device, c := range counts {
		// Dashboards pick devices by name.
		if link, err := fs.ReadLink(root, "sys/dev/block/"+device); err == nil {
			device = "/dev/" + path.Base(link)
		}
		devices[device] = DiskIO{c["Read"], c["Write"], c["ReadBytes"], c["WriteBytes"]}
	}
	return devices
}
