// Package doctor checks that a host can be a node, and that it reaches the others. It changes nothing.
package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/cmd/wherry/terminal"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
)

// A Status grades a finding.
type Status string

// Only a Problem keeps Wherry from working.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Problem Status = "problem"
	Skipped Status = "skipped"
)

// A Finding is one result of a check. All but those that are OK have a remedy.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

// A Report holds the findings in the order of the checks.
type Report struct {
	Findings []Finding `json:"findings"`
}

// Healthy reports whether there is no problem.
func (r Report) Healthy() bool {
	return !slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Status == Problem })
}

func (r Report) String() string {
	var text strings.Builder
	for _, f := range r.Findings {
		status := string(f.Status)
		if f.Status == Problem {
			status = strings.ToUpper(status)
		}
		fmt.Fprintf(&text, "%-8s %-9s %s\n", status, f.Check, terminal.Escape(f.Detail))
		if f.Remedy != "" {
			fmt.Fprintf(&text, "%18s Fix: %s\n", "", terminal.Escape(f.Remedy))
		}
	}
	return text.String()
}

// Options describe the Wherry that runs on the host, or that is to.
type Options struct {
	config.Config
	// Server is the host and port of a server that the host is to join, if any.
	Server string
	// AdminKubeconfig is where a server keeps its administrator's credentials.
	AdminKubeconfig string
}

// stored is what a server's or a node's file says of the cluster.
type stored struct {
	Network   cluster.Network `json:"network"`
	CA        json.RawMessage `json:"ca"`
	Addresses []string        `json:"addresses"`
	Servers   []string        `json:"servers"`
}

type exam struct {
	Options
	Report
	// check names the one that is running.
	check string

	stored
	isServer, isNode bool
	// running is set if a Wherry holds the data folder.
	running bool
	// dockerDirs are known once Docker has been checked.
	dockerDirs []string
}

// Run takes a few seconds at most, unless Docker hangs.
func Run(ctx context.Context, opts Options) Report {
	e := &exam{Options: opts}
	e.isServer = e.read(datadir.ServerFile)
	e.isNode = !e.isServer && e.read(datadir.NodeFile)
	e.running = isLocked(e.DataDir)
	for _, check := range []struct {
		name       string
		run        func(context.Context)
		needsAgent bool
	}{
		{"docker", e.docker, true}, {"kernel", e.kernel, true}, {"ports", e.ports, false}, {"ranges", e.ranges, true},
		{"firewall", e.firewall, true}, {"clock", e.clock, false}, {"disk", e.disk, false}, {"nodes", e.nodes, false},
	} {
		if e.check = check.name; !check.needsAgent || !e.NoAgent {
			check.run(ctx)
		}
	}
	return e.Report
}

// read leaves a damaged file to wherry up, which says how to repair it.
func (e *exam) read(name string) bool {
	data, err := os.ReadFile(filepath.Join(e.DataDir, name))
	return err == nil && json.Unmarshal(data, &e.stored) == nil
}

func (e *exam) add(status Status, detail, remedy string) {
	e.Findings = append(e.Findings, Finding{e.check, status, detail, remedy})
}

func (e *exam) ok(format string, args ...any) { e.add(OK, fmt.Sprintf(format, args...), "") }

// problem reports one of Wherry's own errors, which give their remedy after the last colon.
func (e *exam) problem(err error, fallback string) {
	detail, remedy := err.Error(), fallback
	if i := strings.LastIndex(detail, ": "); i >= 0 && fallback == "" {
		detail, remedy = detail[:i], detail[i+2:]
	}
	e.add(Problem, detail, remedy)
}

func (e *exam) hasRoot() bool {
	if os.Geteuid() != 0 {
		e.add(Skipped, "this check needs root, as do pods", "use sudo")
	}
	return os.Geteuid() == 0
}

func at(addr netip.Addr, port uint16) string { return netip.AddrPortFrom(addr, port).String() }
