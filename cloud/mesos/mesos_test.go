package mesos

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
)

const (
	other  = `{"id": "S0", "hostname": "other", "pid": "slave(1)@192.0.2.1:5051", "active": true}`
	active = `{"id": "S1", "hostname": "a", "pid": "slave(1)@192.0.2.2:5051", "active": true,
		"domain": {"fault_domain": {"region": {"name": "r"}, "zone": {"name": "z"}}}}`
	recovered = `{"id": "S1", "hostname": "a", "port": 5051}`
)

// masters is a follower that points at a leader, which wants a password.
type masters struct {
	cloudtest.Faults
	config Config
	answer string
}

func (m *masters) list(agents, recovered string) {
	m.Between(func() { m.answer = fmt.Sprintf(`{"slaves": [%s], "recovered_slaves": [%s]}`, agents, recovered) })
}

func newMasters(t *testing.T) *masters {
	m := &masters{}
	leader := m.Server(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "dummy" || r.URL.Path != "/master/slaves" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(w, m.answer)
	}))
	follower := httptest.NewServer(http.RedirectHandler(strings.TrimPrefix(leader.URL, "http:")+"/master/slaves", http.StatusTemporaryRedirect))
	t.Cleanup(leader.Close)
	t.Cleanup(follower.Close)
	m.config = Config{Master: []string{follower.URL, leader.URL}, Username: "dummy", Password: "dummy"}
	return m
}

func TestContract(t *testing.T) {
	m := newMasters(t)
	cloudtest.Contract(t, cloudtest.Peer{
		Faults: &m.Faults,
		New: func() cloud.Provider {
			p, err := New(m.config)
			cloudtest.Must(t, err)
			p.Grace = 0
			return p
		},
		Add:    func() string { m.list(other+","+active, ""); return "mesos:///S1" },
		Stop:   func(string) { m.list(other, recovered) },
		Remove: func(string) { m.list(other, "") },
	})
}

func TestAnAgentIsGoneOnlyAfterALongAbsenceFromARealList(t *testing.T) {
	m := newMasters(t)
	p, err := New(m.config)
	cloudtest.Must(t, err)
	m.list(active, "")
	if got, err := p.Get(t.Context(), "mesos:///S1"); err != nil || got.ExternalID != "192.0.2.2" || got.Zone != "z" || len(got.Addresses) != 1 {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, agents := range []string{other, ""} {
		m.list(agents, "")
		if _, err := p.Get(t.Context(), "mesos:///S1"); err == nil || errors.Is(err, cloud.ErrGone) {
			t.Errorf("with the agents %q: got %v", agents, err)
		}
		p.Grace = 0
	}
}

func TestThePasswordFollowsOnlyToAKnownMaster(t *testing.T) {
	m := newMasters(t)
	m.list(active, "")
	m.config.Master = m.config.Master[:1]
	p, err := New(m.config)
	cloudtest.Must(t, err)
	if _, err := p.List(t.Context()); err == nil || !strings.Contains(err.Error(), "401") {
		t.Errorf("got %v, want a refusal", err)
	}
}
