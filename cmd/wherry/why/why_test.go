package why

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/wherrytest"
)

func deployment(pod string) string {
	return "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {replicas: 2, selector: {matchLabels: {app: web}}, template: {metadata: {labels: {app: web}}, spec: " + pod + "}}}"
}

func service(spec string) string {
	return "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: " + spec + "}"
}

func policy(spec string) string {
	return "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: wall}, spec: " + spec + "}"
}

const ingress = `{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web}, spec: {ingressClassName: wherry, defaultBackend: {service: {name: web, port: {number: 80}}}}}`

var (
	healthy = deployment(`{containers: [{name: app, image: a, ports: [{name: http, containerPort: 8080}]}]}`)
	exposed = service(`{selector: {app: web}, ports: [{port: 80, targetPort: http}]}`)
)

// awaitReport asks until nothing is starting any more, and the printed answer has every wanted piece.
func awaitReport(t *testing.T, ask func() (Report, error), wants ...string) (report Report) {
	t.Helper()
	if err := wait.PollUntilContextTimeout(t.Context(), 100*time.Millisecond, time.Minute, true, func(context.Context) (_ bool, err error) {
		report, err = ask()
		lacks := func(want string) bool { return !strings.Contains(report.String(), want) }
		return !slices.ContainsFunc(wants, lacks) && !slices.ContainsFunc(report.Findings, func(f Finding) bool { return f.Reason == Starting }), err
	}); err != nil {
		t.Fatalf("%v: want %q in:\n%s", err, wants, report)
	}
	return report
}

func TestCausesOnACluster(t *testing.T) {
	cluster, err := wherrytest.New(t.Context(), wherrytest.WithNodes(1))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cluster.Stop() })
	c, err := New(cluster.Config)
	if err != nil {
		t.Fatal(err)
	}
	create := func(t *testing.T, namespace string, manifests ...string) {
		for _, manifest := range append([]string{"{apiVersion: v1, kind: Namespace, metadata: {name: " + namespace + "}}"}, manifests...) {
			var obj unstructured.Unstructured
			err := yaml.Unmarshal([]byte(manifest), &obj)
			if obj.SetNamespace(namespace); err == nil {
				err = c.reader.Create(t.Context(), &obj)
			}
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	for name, test := range map[string]struct {
		objects []string
		subject string
		reason  Reason
		wants   []string
	}{
		"healthy": {[]string{healthy, exposed}, "svc/web", "", []string{"Nothing is wrong"}},
		"too-big": {[]string{deployment(`{containers: [{name: app, image: a, resources: {requests: {cpu: 99}}}]}`)}, "deploy/web", NoNodeFits,
			[]string{"deployment/web > replicaset/web-", " > pod/web-", "and 1 more", "Insufficient cpu", "resources.requests"}},
		"no-claim": {[]string{deployment(`{containers: [{name: app, image: a}], volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]}`), exposed}, "deployments.apps/web", MissingClaim,
			[]string{"PersistentVolumeClaim data"}},
		"no-class": {[]string{
			`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: fast, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`,
			deployment(`{containers: [{name: app, image: a}], volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]}`),
		}, "deploy/web", UnboundClaim, []string{"> persistentvolumeclaim/data", `"fast" not found`}},
		"quota": {[]string{`{apiVersion: v1, kind: ResourceQuota, metadata: {name: small}, spec: {hard: {pods: 0}}}`, healthy, exposed}, "svc/web", Quota,
			[]string{"service/web > deployment/web > replicaset/", "exceeded quota: small"}},
		"selector":    {[]string{healthy, service(`{selector: {app: wbe}, ports: [{port: 80}]}`)}, "svc/web", SelectorMismatch, []string{"app=wbe matches no pod", "labels app=web"}},
		"port-number": {[]string{healthy, service(`{selector: {app: web}, ports: [{port: 80}]}`)}, "svc/web", PortMismatch, []string{"targetPort 80", "http=8080"}},
		"port-name":   {[]string{healthy, service(`{selector: {app: web}, ports: [{port: 80, targetPort: htp}]}`)}, "svc/web", PortMismatch, []string{"targetPort htp"}},
		"policy-port": {[]string{healthy, exposed, policy(`{podSelector: {}, ingress: [{ports: [{port: 80}]}]}`)}, "svc/web", BlockingPolicy, []string{"networkpolicy/wall"}},
		"policy-peer": {[]string{healthy, exposed, policy(`{podSelector: {}, ingress: [{from: [{podSelector: {matchLabels: {app: none}}}]}]}`)}, "svc/web", BlockingPolicy, []string{"networkpolicy/wall"}},
		"policy-open": {[]string{healthy, exposed, policy(`{podSelector: {}, ingress: [{ports: [{port: 8000, endPort: 9000}]}]}`)}, "svc/web", "", []string{"Nothing is wrong", "Only the clients"}},
		"policy-dns":  {[]string{healthy, policy(`{podSelector: {}, policyTypes: [Egress]}`)}, "deploy/web", "", []string{"Nothing is wrong", "cannot look up names"}},
		"ingress":     {[]string{healthy, exposed, ingress, policy(`{podSelector: {}, ingress: [{from: [{podSelector: {}}]}]}`)}, "ing/web", BlockingPolicy, []string{"wherry-ingress"}},
		"whole":       {[]string{ingress}, "ns/whole", MissingService, []string{"ingress/web, in whole"}},
		"no-service":  {[]string{ingress}, "ing/web", MissingService, []string{"the Service web"}},
	} {
		t.Run(name, func(t *testing.T) {
			create(t, name, test.objects...)
			kind, object, _ := strings.Cut(test.subject, "/")
			report := awaitReport(t, func() (Report, error) { return c.One(t.Context(), name, kind, object) }, test.wants...)
			if test.reason != "" && (len(report.Findings) != 1 || report.Findings[0].Reason != test.reason) {
				t.Errorf("want only %s, got %+v", test.reason, report.Findings)
			}
		})
	}
	t.Run("a finalizer holds a namespace", func(t *testing.T) {
		create(t, "held", `{apiVersion: v1, kind: ConfigMap, metadata: {name: a, finalizers: [example.com/keep]}}`)
		if err := c.reader.Delete(t.Context(), &corev1.Namespace{Name: "held"}); err != nil {
			t.Fatal(err)
		}
		awaitReport(t, func() (Report, error) { return c.One(t.Context(), "", "ns", "held") }, "namespace/held > configmap/a, in held", "example.com/keep", "/metadata/finalizers/0")
	})
	t.Run("each cause is listed once, and none for the system's own objects", func(t *testing.T) {
		report := awaitReport(t, func() (Report, error) { return c.All(t.Context(), "") }, "in too-big", "in quota", "in held")
		count := map[string]int{}
		for _, f := range report.Findings {
			count[f.Namespace]++
		}
		if count["quota"] != 1 || count["held"] != 1 || count["healthy"]+count["default"]+count["kube-system"]+count[""] != 0 {
			t.Errorf("got:\n%s", report)
		}
	})
	t.Run("a viewer is told what it cannot see", func(t *testing.T) {
		create(t, "viewed", deployment(`{nodeSelector: {a: b}, containers: [{name: app, image: a, envFrom: [{secretRef: {name: s}}]}]}`),
			`{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: v}, roleRef: {kind: ClusterRole, name: view}, subjects: [{kind: User, name: viewer}]}`)
		config, err := cluster.ConfigFor("viewer")
		if err != nil {
			t.Fatal(err)
		}
		viewer, err := New(config)
		if err != nil {
			t.Fatal(err)
		}
		awaitReport(t, func() (Report, error) {
			report, err := viewer.All(t.Context(), "viewed")
			if apierrors.IsForbidden(err) { // The binding is not in force yet.
				err = nil
			}
			return report, err
		}, "no node fits", "may not list", "Secret")
		awaitReport(t, func() (Report, error) { return c.All(t.Context(), "viewed") }, "the Secret s, which does not exist")
	})
	if _, err := c.One(t.Context(), "default", "gadget", "a"); err == nil || !strings.Contains(err.Error(), `no kind "gadget"`) {
		t.Errorf("an unknown kind gave %v", err)
	}
}

// These states need a node that fails, and so are written out.
func TestCausesInAPodsStatus(t *testing.T) {
	const running = `state: {running: {startedAt: "2030-01-01T00:09:50Z"}}`
	for name, test := range map[string]struct {
		node, container string
		want            []string
	}{
		"ready":              {"True", "ready: true, " + running, nil},
		"one old crash":      {"True", "ready: true, restartCount: 1, lastState: {terminated: {exitCode: 1}}, " + running, nil},
		"between crashes":    {"True", "ready: true, restartCount: 4, lastState: {terminated: {exitCode: 1}}, " + running, []string{"pod/a CrashLoop container app keeps exiting with status 1"}},
		"out of memory":      {"True", "state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 137, reason: OOMKilled}}", []string{"pod/a OutOfMemory container app was killed when node n1 ran out of memory"}},
		"a dead node's word": {"Unknown", "ready: true, " + running, []string{"node/n1 DeadNode node n1 has been silent for at least 10m"}},
	} {
		w := newWorld(time.Date(2030, 1, 1, 0, 10, 0, 0, time.UTC))
		add := func(kind string, obj client.Object, text string) {
			if err := yaml.UnmarshalStrict([]byte(text), obj); err != nil {
				t.Fatal(err)
			}
			obj.SetUID(types.UID(kind))
			w.add(corev1.SchemeGroupVersion.WithKind(kind), obj)
		}
		add("Node", &corev1.Node{}, `{metadata: {name: n1}, status: {conditions: [{type: Ready, status: "`+test.node+`", lastTransitionTime: "2030-01-01T00:00:00Z"}]}}`)
		add("Pod", &corev1.Pod{}, `{metadata: {name: a}, spec: {nodeName: n1, restartPolicy: Always, containers: [{name: app}]},
  status: {conditions: [{type: Ready, status: "True"}], containerStatuses: [{name: app, `+test.container+`}]}}`)
		var got []string
		for _, f := range w.explainAll() {
			got = append(got, fmt.Sprint(strings.Join(f.Path, ">"), " ", f.Reason, " ", f.Cause))
		}
		if diff := cmp.Diff(test.want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestNothingIsPrintedRaw(t *testing.T) {
	text := Report{Findings: []Finding{{Path: []string{"pod/a"}, Cause: "a\x1b[2J\nFix: forged"}}, Notes: []string{"\a"}}.String()
	if want := "pod/a\n  Cause: a\\x1b[2J\\nFix: forged\n  Fix:   \nNote: \\a\n"; text != want {
		t.Errorf("got %q, want %q", text, want)
	}
	report := new(Client).report(t.Context(), []Finding{{Cause: "\u009b2J\x7f"}}, nil)
	if got, want := report.Findings[0].Cause, `\u009b2J\x7f`; got != want {
		t.Errorf("for JSON: got %q, want %q", got, want)
	}
}

func TestANodeThatNeverReportedIsDead(t *testing.T) {
	if got := newWorld(time.Now()).node(&corev1.Node{}); len(got) != 1 || got[0].Reason != DeadNode {
		t.Errorf("got %+v", got)
	}
}

func TestTheFixesForTwoFinalizersWorkInTurn(t *testing.T) {
	now := metav1.Now()
	got := newWorld(now.Time).deletion(&corev1.ConfigMap{DeletionTimestamp: &now, Finalizers: []string{"x/a", "x/b"}})
	if len(got) != 2 || !strings.Contains(got[0].Fix, "finalizers/1") || !strings.Contains(got[1].Fix, "finalizers/0") {
		t.Errorf("got %+v", got)
	}
}
