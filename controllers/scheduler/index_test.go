package scheduler

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"
)

func drawPod(t *rapid.T) *pod {
	pick := func(options ...string) string { return rapid.SampledFrom(options).Draw(t, "option") }
	selector := func() string {
		return "topologyKey: zone, " + pick("", "matchLabelKeys: [tier], ") + "labelSelector: " + pick("null", "{}",
			"{matchLabels: {app: web}}", "{matchLabels: {app: db, tier: a}}", "{matchLabels: {tier: ''}}",
			"{matchExpressions: [{key: app, operator: In, values: [web]}]}", "{matchExpressions: [{key: app, operator: In, values: [web, db]}]}",
			"{matchExpressions: [{key: app, operator: NotIn, values: [web]}]}", "{matchExpressions: [{key: tier, operator: DoesNotExist}]}")
	}
	rules := func() string {
		return strings.Join([]string{
			pick("", "requiredDuringSchedulingIgnoredDuringExecution: [{"+selector()+"}],"),
			pick("", "preferredDuringSchedulingIgnoredDuringExecution: [{weight: 3, podAffinityTerm: {"+selector()+"}}]"),
		}, " ")
	}
	p := testPod(pick("web", "db", "other"), pick("", fmt.Sprintf("affinity: {podAffinity: {%s}, podAntiAffinity: {%s}}, ", rules(), rules()))+
		pick("", "topologySpreadConstraints: [{"+selector()+"}]"))
	maps.Copy(p.Labels, rapid.SampledFrom([]map[string]string{nil, {"tier": "a"}, {"tier": ""}}).Draw(t, "labels"))
	return parse(p)
}

func TestTheIndexFindsEveryPodThatCountsOnce(t *testing.T) {
	tallies := func(a *attempt) (all []tally) {
		for _, s := range a.spread {
			all = append(all, tally{{"zone", "a"}: s.counts["a"], {"zone", "b"}: s.counts["b"]})
		}
		return append(all, a.affinity.wanted, a.affinity.shunned, a.affinity.hostile, a.affinity.liking)
	}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(observe(nil, testNode("a1", ""), testNode("a2", ""), testNode("b1", "")))
		empty := newWorld(observe(nil))
		for range 8 {
			p := drawPod(t)
			got, _ := newAttempt(w, p)
			want, _ := newAttempt(empty, p)
			want.world = w
			want.spread = want.newSpreads()
			for _, n := range w.nodes {
				for _, other := range n.pods {
					want.count(other, n, +1)
				}
			}
			if diff := cmp.Diff(tallies(want), tallies(got)); diff != "" {
				t.Fatalf("(-all pods +those found):\n%s", diff)
			}
			if n := rapid.SampledFrom(w.nodes).Draw(t, "node"); len(n.pods) > 1 && rapid.Bool().Draw(t, "remove") {
				n.remove(n.pods[0])
			} else {
				n.add(p)
			}
		}
	})
}
