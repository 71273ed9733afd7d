package datadir

import (
	"math"
	"syscall"
)

// Reserve is the room that is kept on a data folder's disk. The store makes its log in files of 64 MiB, one ahead.
const Reserve = 256 << 20

// FreeBytes is the room on the disk of a path. One that cannot be asked is taken to have plenty.
func FreeBytes(path string) uint64 {
	var disk syscall.Statfs_t
	if syscall.Statfs(path, &disk) != nil || disk.Blocks == 0 {
		return math.MaxUint64
	}
	return disk.Bavail * uint64(disk.Bsize)
}

// SameDisk reports whether two paths are known to be on one file system.
func SameDisk(a, b string) bool {
	var first, second syscall.Stat_t
	return syscall.Stat(a, &first) == nil && syscall.Stat(b, &second) == nil && first.Dev == second.Dev
}
