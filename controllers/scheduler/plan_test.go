package scheduler

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/controllers/internal/podtest"
)

// testNode has four CPUs. Its name starts with that of its zone.
func testNode(name, spec string) *corev1.Node {
	return podtest.Parse[corev1.Node](`{metadata: {name: %[1]s, labels: {kubernetes.io/hostname: %[1]s, zone: %[2]s}}, spec: {%[3]s},
  status: {allocatable: {cpu: 4, memory: 8Gi, pods: 5}}}`, name, name[:1], spec)
}

// testPod has the label app, whose value is its name up to a dash.
func testPod(name, spec string) *corev1.Pod {
	app, _, _ := strings.Cut(name, "-")
	return podtest.Parse[corev1.Pod]("{metadata: {name: %s, namespace: ns, labels: {app: %s}}, spec: {schedulerName: default-scheduler, %s}}", name, app, spec)
}

func cpu(amount any) string {
	return fmt.Sprintf("containers: [{resources: {requests: {cpu: %v}}}]", amount)
}

func required(kind, app, key string) string {
	return fmt.Sprintf("affinity: {%s: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: %s, labelSelector: {matchLabels: {app: %s}}}]}}", kind, key, app)
}

func observe(all []*corev1.Pod, nodes ...*corev1.Node) observed {
	on := func(node string) []*corev1.Pod {
		return pods.Filter(all, func(p *corev1.Pod) bool { return p.Spec.NodeName == node })
	}
	seen := observed{Waiting: pods.Filter(on(""), isWaiting)}
	for _, n := range nodes {
		seen.Nodes = append(seen.Nodes, newNode(n, on(n.Name), parse))
	}
	return seen
}

func summary(d decision) string {
	if d.Nominated != "" {
		return fmt.Sprint(d.Nominated, " without ", podtest.Names(d.Victims))
	}
	return d.Node + strings.TrimPrefix(d.Why, "0/2 nodes are available: ")
}

func TestPlacement(t *testing.T) {
	const (
		port   = "containers: [{ports: [{hostPort: 80, protocol: %s, hostIP: '%s'}]}]"
		spread = "topologySpreadConstraints: [{topologyKey: zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: web}}, %s}]"
		onA    = "nodeSelector: {zone: a}, "
	)
	for _, test := range []struct {
		name string
		// nodeA is the spec of node a. Others maps the names of the other pods to their specs.
		nodeA, pod string
		others     map[string]string
		want       string
	}{
		{name: "the emptier node", others: map[string]string{"x": "nodeName: a, " + cpu(1)}, want: "b"},
		{name: "too large", pod: cpu(5), want: "2 Insufficient cpu."},
		{name: "absurdly large", pod: cpu("9E"), want: "2 Insufficient cpu."},
		{name: "init container", pod: "initContainers: [{resources: {requests: {cpu: 4}}}], " + cpu(4), want: "a"},
		{name: "sidecar", pod: "initContainers: [{restartPolicy: Always, resources: {requests: {cpu: 1}}}], " + cpu(4), want: "2 Insufficient cpu."},
		{name: "overhead", pod: "overhead: {cpu: 1m}, " + cpu(4), want: "2 Insufficient cpu."},
		{name: "extended resource", pod: "containers: [{resources: {requests: {example.com/gpu: 1}}}]", want: "2 Insufficient example.com/gpu."},
		{name: "cordon", nodeA: "unschedulable: true", pod: onA, want: "1 node(s) didn't match Pod's node affinity/selector, 1 node(s) were unschedulable."},
		{name: "taint", nodeA: "taints: [{key: k, effect: NoSchedule}]", want: "b"},
		{name: "soft taint", nodeA: "taints: [{key: k, effect: PreferNoSchedule}]", want: "b"},
		{name: "toleration", nodeA: "taints: [{key: k, effect: NoExecute}]", pod: "tolerations: [{key: k, operator: Exists}]", want: "a"},
		{
			name: "preferred node", others: map[string]string{"x": "nodeName: b, " + cpu(3)}, want: "b",
			pod: "affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [{key: zone, operator: In, values: [b]}]}}]}}",
		},
		{
			name: "port on every address", pod: onA + fmt.Sprintf(port, "TCP", "192.0.2.1"), others: map[string]string{"x": "nodeName: a, " + fmt.Sprintf(port, "TCP", "")},
			want: "1 node(s) didn't have free ports for the requested pod ports, 1 node(s) didn't match Pod's node affinity/selector.",
		},
		{name: "port of another protocol", pod: onA + fmt.Sprintf(port, "UDP", ""), others: map[string]string{"x": "nodeName: a, " + fmt.Sprintf(port, "TCP", "")}, want: "a"},
		{name: "affinity", pod: required("podAffinity", "db", "zone"), others: map[string]string{"db": "nodeName: b"}, want: "b"},
		{name: "affinity to nothing", pod: required("podAffinity", "db", "zone"), want: "2 node(s) didn't match pod affinity rules."},
		{name: "first of a flock", pod: required("podAffinity", "web", "zone"), want: "a"},
		{
			name: "repelled both ways", pod: required("podAntiAffinity", "db", "zone"),
			others: map[string]string{"db": "nodeName: a", "x": "nodeName: b, " + required("podAntiAffinity", "web", "zone")},
			want:   "1 node(s) didn't match pod anti-affinity rules, 1 node(s) didn't satisfy existing pods anti-affinity rules.",
		},
		{name: "spread", pod: fmt.Sprintf(spread, ""), others: map[string]string{"web-1": "nodeName: a", "x": "nodeName: b, " + cpu(3)}, want: "b"},
		{name: "spread within the selected", pod: onA + fmt.Sprintf(spread, ""), others: map[string]string{"web-1": "nodeName: a"}, want: "a"},
		{
			name: "too few domains", pod: fmt.Sprintf(spread, "minDomains: 3"), others: map[string]string{"web-1": "nodeName: a", "web-2": "nodeName: b"},
			want: "2 node(s) didn't match pod topology spread constraints.",
		},
		{
			name: "fewest and least victims", pod: "priority: 9, " + cpu(2), want: "b without [least]",
			others: map[string]string{"x": "nodeName: a, priority: 5, " + cpu(4), "z": "nodeName: b, priority: 2, " + cpu(2), "least": "nodeName: b, priority: 1, " + cpu(2)},
		},
		{
			name: "budgets are spared", pod: "priority: 9, " + cpu(2), want: "b without [x]",
			others: map[string]string{"guarded": "nodeName: a, " + cpu(4), "x": "nodeName: b, priority: 5, " + cpu(4)},
		},
		{
			name: "never preempting", pod: "priority: 9, preemptionPolicy: Never, " + cpu(2), want: "2 Insufficient cpu.",
			others: map[string]string{"x": "nodeName: a, " + cpu(4), "z": "nodeName: b, " + cpu(4)},
		},
	} {
		all := []*corev1.Pod{testPod("web", test.pod)}
		for name, spec := range test.others {
			all = append(all, testPod(name, spec))
		}
		seen := observe(all, testNode("a", test.nodeA), testNode("b", ""))
		seen.Budgets = []*policyv1.PodDisruptionBudget{podtest.Parse[policyv1.PodDisruptionBudget]("{metadata: {namespace: ns}, spec: {selector: {matchLabels: {app: guarded}}}}")}
		decisions := decide(seen)
		if got := summary(decisions[0]); got != test.want {
			t.Errorf("%s:\n got %s\nwant %s", test.name, got, test.want)
		}
	}
}

func TestPodsOfOneControllerKeepApart(t *testing.T) {
	var nodes []*corev1.Node
	for _, name := range []string{"a1", "a2", "a3", "b1", "b2"} {
		n := testNode(name, "")
		n.Labels[corev1.LabelTopologyZone] = name[:1]
		nodes = append(nodes, n)
	}
	// Were free room all that counted, zone b would get none.
	all := []*corev1.Pod{testPod("x-1", "nodeName: b1, "+cpu(3)), testPod("x-2", "nodeName: b2, "+cpu(3))}
	for i := range 4 {
		p := testPod(fmt.Sprint("web-", i), "")
		p.OwnerReferences = []metav1.OwnerReference{{UID: "web", Controller: new(true)}}
		all = append(all, p)
	}
	var got []string
	for _, d := range decide(observe(all, nodes...)) {
		got = append(got, d.Node)
	}
	if want := []string{"a1", "b1", "a2", "b2"}; !slices.Equal(got, want) {
		t.Errorf("the pods went to %v, want %v", got, want)
	}
}

func TestRoomThatIsBeingMadeIsKeptAndNotMadeTwice(t *testing.T) {
	leaving, nominee := testPod("leaving", "nodeName: a, "+cpu(2)), testPod("nominee", "priority: 9, "+cpu(3))
	new(podtest.World).Delete(leaving)
	nominee.Status.NominatedNodeName = "a"
	all := []*corev1.Pod{leaving, nominee, testPod("bystander", "nodeName: a, "+cpu(1)), testPod("opportunist", cpu(1))}
	decisions := decide(observe(all, testNode("a", "")))
	if summary(decisions[0]) != "a without []" || decisions[1].Node != "" {
		t.Errorf("got %q and %q, want both to wait", summary(decisions[0]), summary(decisions[1]))
	}
}

func TestNoNodeIsEverOvercommitted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		nodes := []*corev1.Node{testNode("a1", ""), testNode("a2", ""), testNode("b1", "")}
		var w podtest.World
		// The cache shows what we wrote, but may still hold pods that have gone.
		var ghosts []*corev1.Pod
		t.Repeat(map[string]func(*rapid.T){
			"create": func(t *rapid.T) {
				for range rapid.IntRange(1, 4).Draw(t, "count") {
					app, rule := "any", ""
					if rapid.Bool().Draw(t, "solitary") {
						app, rule = "solitary", required("podAntiAffinity", "solitary", "zone")
					}
					p := testPod(app, fmt.Sprintf("priority: %d, %s, %s", rapid.IntRange(0, 2).Draw(t, "priority"), cpu(rapid.IntRange(0, 3).Draw(t, "cpu")), rule))
					p.Name = ""
					w.Create(t, p)
				}
			},
			"remove": func(t *rapid.T) {
				p := w.Pick(t)
				w.Delete(p)
				w.Advance(p)
				ghosts = append(ghosts, p)
			},
			"catch up": func(*rapid.T) { ghosts = nil },
			"schedule": func(t *rapid.T) {
				for _, d := range decide(observe(slices.Concat(w.Pods, ghosts), nodes...)) {
					if rapid.IntRange(0, 4).Draw(t, "write fails") == 4 {
						continue
					}
					d.Pod.Spec.NodeName, d.Pod.Status.NominatedNodeName = d.Node, d.Nominated
					if w.Delete(d.Victims...); slices.ContainsFunc(d.Victims, func(v *corev1.Pod) bool { return *v.Spec.Priority >= *d.Pod.Spec.Priority }) {
						t.Fatalf("%s preempted %v", d.Pod.Name, podtest.Names(d.Victims))
					}
				}
			},
			"": func(t *rapid.T) {
				cpus, count, solitary := map[string]int64{}, map[string]int{}, map[byte]int{}
				for _, p := range w.Pods {
					n := p.Spec.NodeName
					if n == "" {
						continue
					}
					if p.Labels["app"] == "solitary" {
						solitary[n[0]]++
					}
					if cpus[n], count[n] = cpus[n]+p.Spec.Containers[0].Resources.Requests.Cpu().Value(), count[n]+1; cpus[n] > 4 || count[n] > 5 || solitary[n[0]] > 1 {
						t.Fatalf("CPUs %v, pods %v, solitary pods by zone %v", cpus, count, solitary)
					}
				}
			},
		})
	})
}
