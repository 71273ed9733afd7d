package nft

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"wherry.dev/wherry/internal/hostnet/netnstest"
)

func drawObjects(t *rapid.T) Objects {
	o := NewObjects()
	o.Sets["ports"] = PortMap
	o.Chains["entry"] = Chain{Hook: NATOutput, Rules: []Rule{ByPort("ports")}}
	next := Drop
	for _, name := range rapid.SliceOfNDistinct(rapid.SampledFrom([]string{"a", "b", "c", "d"}), 0, 4, rapid.ID).Draw(t, "chains") {
		rule := next
		if rapid.Bool().Draw(t, "remembers") {
			o.Sets["clients-"+name] = ClientSet
			rule = Join(Remember("clients-"+name, time.Minute), next)
		}
		o.Chains[name], next = Chain{Rules: []Rule{rule}}, Goto(name)
		o.Targets[Key{Map: "ports", Protocol: unix.IPPROTO_TCP, Port: rapid.Uint16Range(1, 3).Draw(t, "port")}] = name
	}
	return o
}

func TestUpdatesAndRefillsEndWhereAFreshTableWould(t *testing.T) {
	if !netnstest.Isolate(t, "nft") {
		return
	}
	conn, err := Open(func(table string) { t.Errorf("our own change to %q was reported as foreign", table) })
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	// nft lists objects in the order of their making.
	listing := func() []string {
		text := strings.TrimPrefix(netnstest.Here.Run(t, "nft list ruleset"), "table ip wherry {")
		var blocks []string
		for block := range strings.SplitSeq(strings.TrimSuffix(text, "}"), "\n\n") {
			blocks = append(blocks, strings.TrimSpace(block))
		}
		return slices.Sorted(slices.Values(blocks))
	}
	rapid.Check(t, func(t *rapid.T) {
		must := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		old, want := drawObjects(t), drawObjects(t)
		must(conn.Replace(old))
		if rapid.Bool().Draw(t, "refill") {
			must(conn.refill(want))
		} else {
			must(conn.Update(old, want))
		}
		got := listing()
		conn.nft.DelTable(table)
		conn.nft.AddTable(table)
		must(conn.Update(Objects{}, want))
		if diff := cmp.Diff(listing(), got); diff != "" {
			t.Fatalf("table (-fresh +changed):\n%s", diff)
		}
	})
}

func TestAMissingFeatureIsNamed(t *testing.T) {
	if !netnstest.Isolate(t, "nft") {
		return
	}
	if name, ok := firstMissing(features); ok {
		t.Fatalf("this kernel lacks %s", name)
	}
	// The kernel answers for this as it does for any expression whose module it lacks.
	absent := feature{"an absent module", FilterInput, Rule{&expr.Match{Name: "absent", Info: &xt.Unknown{0}}}}
	if name, _ := firstMissing(slices.Insert(slices.Clone(features), 3, absent)); name != absent.name {
		t.Errorf("got %q, want %q", name, absent.name)
	}
	if left := netnstest.Here.Run(t, "nft list ruleset"); left != "" {
		t.Errorf("probing left behind:\n%s", left)
	}
}
