package roster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/cluster"
)

// A Record is what is stored about a server.
type Record struct {
	ID   string         `json:"id"`
	Name string         `json:"name"`
	API  netip.AddrPort `json:"api"`
	// Peer is where its member of the embedded store listens.
	Peer netip.AddrPort `json:"peer"`
	// Removed keeps a server that was down at its removal from entering again.
	Removed bool `json:"removed,omitempty"`
}

// A Server is a Record with its present state.
type Server struct {
	Record
	Up    bool `json:"up"`
	Leads bool `json:"leads"`
}

// A View is the roster at one moment.
type View struct {
	// Servers are in the order of their names.
	Servers []Server
	// Term is set while this server leads.
	Term store.Fence
	// Stale is closed once there is a newer view.
	Stale <-chan struct{}
}

// Addresses is what the rest of the cluster needs to know.
func (v View) Addresses() []cluster.Server {
	var servers []cluster.Server
	for _, s := range v.Servers {
		servers = append(servers, cluster.Server{ID: s.ID, API: s.API, Up: s.Up})
	}
	return servers
}

func (r *Roster) parse(response *clientv3.GetResponse) (view View, _ error) {
	since := map[string]int64{}
	for _, kv := range response.Kvs {
		var record Record
		if id, ok := strings.CutPrefix(string(kv.Key), upPrefix); ok {
			since[id] = kv.CreateRevision
		} else if err := json.Unmarshal(kv.Value, &record); err != nil {
			return view, fmt.Errorf("reading %s: %w", kv.Key, err)
		} else if !record.Removed {
			view.Servers = append(view.Servers, Server{Record: record})
		} else if record.ID == r.self.ID {
			return view, ErrRemoved
		}
	}
	slices.SortFunc(view.Servers, func(a, b Server) int { return cmp.Compare(a.Name, b.Name) })
	var leader *Server
	for i := range view.Servers {
		s := &view.Servers[i]
		if _, s.Up = since[s.ID]; s.Up && (leader == nil || since[s.ID] < since[leader.ID]) {
			leader = s
		}
	}
	if leader != nil {
		if leader.Leads = true; leader.ID == r.self.ID {
			view.Term = store.Fence{Key: upPrefix + leader.ID, Created: since[leader.ID]}
		}
	}
	return view, nil
}
