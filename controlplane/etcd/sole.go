package etcd

import "sync"

// solitude lasts while a running member has never had another beside it. Such a member has applied every write that
// was ever answered, so its own state is the latest. A read need not ask raft, where it would wait for others' writes to reach the disk.
type solitude struct {
	mu    sync.RWMutex
	lasts bool
}

// hold reports whether it lasts. If so, it does until release.
func (s *solitude) hold() bool {
	if s.mu.RLock(); !s.lasts {
		s.mu.RUnlock()
		return false
	}
	return true
}

func (s *solitude) release() { s.mu.RUnlock() }

func (s *solitude) set(lasts bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lasts = lasts
}
