package controllers_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
)

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

// pause gives the controllers several turns to do what they must not.
func pause() { time.Sleep(5 * cloudtest.Timing.Watch) }

func (w *world) awaitNode(name, want string) {
	w.t.Helper()
	cloudtest.Await(w.t, want, func() string {
		var node corev1.Node
		cloudtest.Must(w.t, w.Get(w.t.Context(), client.ObjectKey{Name: name}, &node))
		return fmt.Sprint(node.Spec.ProviderID, " ", node.Labels, " ", node.Status.Addresses)
	})
}

func TestAPoolGrowsRollsAndShrinks(t *testing.T) {
	w, ctx := newWorld(t), t.Context()
	w.pool("replicas: 2", `labels: {v: "1", node-role.kubernetes.io/worker: ""},`)
	w.await("Running1 Running1", 2, 2)
	first := w.machines()[0]
	w.awaitNode(first.Name, first.Status.ProviderID+" map[node-role.kubernetes.io/worker: topology.kubernetes.io/zone:z v:1 wherry.dev/pool:pool] [{ExternalIP 203.0.113.1}]")
	cloudtest.Await(t, "0 0", func() string {
		tokens, secrets := &v1alpha1.JoinTokenList{}, &corev1.SecretList{}
		cloudtest.Must(t, errors.Join(w.List(ctx, tokens), w.List(ctx, secrets)))
		return fmt.Sprint(len(tokens.Items), len(secrets.Items))
	})

	t.Log("a rollout goes on across restarts of the controllers, and makes no machine twice")
	w.pool("replicas: 2", `labels: {v: "2"},`)
	for range 3 {
		time.Sleep(400 * time.Millisecond)
		w.stop()
		w.start()
	}
	w.await("Running2 Running2", 2, 2)
	w.change(func() {
		if w.made != 4 {
			t.Errorf("%d machines were made", w.made)
		}
	})

	pool := &v1alpha1.MachinePool{ObjectMeta: named("pool")}
	cloudtest.Must(t, w.SubResource("scale").Update(ctx, pool, client.WithSubResourceBody(&autoscalingv1.Scale{Spec: autoscalingv1.ScaleSpec{Replicas: 1}})))
	w.await("Running2", 1, 1)
	cloudtest.Must(t, w.Delete(ctx, pool))
	w.await("", 0, 0)
}

func TestOnlyGoneDeletesANode(t *testing.T) {
	w, ctx := newWorld(t), t.Context()
	w.change(func() {
		w.instances["libvirt:///hand"] = cloud.Instance{ProviderID: "libvirt:///hand", Zone: "y", Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.9"}}}
	})
	for name, address := range map[string]string{"by-hand": "192.0.2.9", "elsewhere": "192.0.2.10"} {
		cloudtest.Must(t, w.Create(ctx, &corev1.Node{ObjectMeta: named(name), Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}}}}))
		cloudtest.Must(t, w.setReady(ctx, name, "True"))
	}
	w.awaitNode("by-hand", "libvirt:///hand map[topology.kubernetes.io/zone:y] [{InternalIP 192.0.2.9}]")
	w.pool("replicas: 1", "")
	w.await("Running", 3, 2)
	first := w.machines()[0]
	w.apply(`{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: default}, spec: {nodeName: by-hand, containers: [{name: a, image: a}]}}`)

	w.change(func() { clear(w.instances); w.silent = true })
	for _, name := range []string{"by-hand", "elsewhere", first.Name} {
		cloudtest.Must(t, w.setReady(ctx, name, "Unknown"))
	}
	pause()
	w.await("Running", 3, 0)
	w.change(func() { w.silent = false })
	w.await("Running", 2, 1)
	if w.machines()[0].UID == first.UID {
		t.Error("the machine was not replaced")
	}
	w.awaitNode("elsewhere", " map[] [{InternalIP 192.0.2.10}]")
	cloudtest.Await(t, "0", func() string {
		var pods corev1.PodList
		cloudtest.Must(t, w.List(ctx, &pods))
		return fmt.Sprint(len(pods.Items))
	})
}

func TestAMachineWithDataStaysAndOneWithPodsIsDrained(t *testing.T) {
	w, ctx := newWorld(t), t.Context()
	w.pool("replicas: 1", `labels: {v: "1"},`)
	w.await("Running1", 1, 1)
	name := w.machines()[0].Name
	w.apply(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: data}, spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], local: {path: /data},
		nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [%s]}]}]}}}}`, name)
	w.apply(`{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: a, namespace: default}, spec: {minAvailable: 1, selector: {}}}`)
	w.apply(`{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: default}, spec: {nodeName: %s, terminationGracePeriodSeconds: 0, containers: [{name: a, image: a}]}}`, name)
	cloudtest.Must(t, w.Status().Patch(ctx, &corev1.Pod{Namespace: "default", Name: "a"},
		client.RawPatch(types.MergePatchType, []byte(`{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}`))))

	w.pool("replicas: 0", `labels: {v: "2"},`)
	pause()
	w.await("Running1", 1, 1)
	cloudtest.Must(t, w.Delete(ctx, &v1alpha1.MachinePool{ObjectMeta: named("pool")}))
	w.awaitMessage(name, "It holds the volume data")
	w.apply(`{apiVersion: wherry.dev/v1alpha1, kind: Machine, metadata: {name: %s, annotations: {wherry.dev/delete-data: "true"}}}`, name)
	w.awaitMessage(name, "a PodDisruptionBudget to let default/a go")
	w.await("Deleting1", 1, 1)
	cloudtest.Must(t, w.Delete(ctx, &policyv1.PodDisruptionBudget{Namespace: "default", Name: "a"}))
	w.await("", 0, 0)
}

func TestAPoolFollowsItsPods(t *testing.T) {
	w := newWorld(t)
	w.pool("replicas: 0, autoscale: {min: 0, max: 3, emptySeconds: 1}", "")
	deploy := func(name string, replicas int, more string) {
		w.apply(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: %s, namespace: default}, spec: {replicas: %d, selector: {matchLabels: {a: %[1]s}},
			template: {metadata: {labels: {a: %[1]s}}, spec: {%[3]s terminationGracePeriodSeconds: 0, containers: [{name: a, image: a, resources: {requests: {cpu: 1}}}]}}}}`, name, replicas, more)
	}
	deploy("picky", 1, "nodeSelector: {gpu: big},")
	pause()
	w.await("", 0, 0)
	deploy("plain", 4, "")
	w.await("Running Running", 2, 2)
	pause()
	w.await("Running Running", 2, 2)
	deploy("plain", 20, "")
	w.await("Running Running Running", 3, 3)
	deploy("plain", 0, "")
	w.await("", 0, 0)
}

func TestAPoolGrowsOnceForAPodThatIsTooLarge(t *testing.T) {
	w := newWorld(t)
	w.change(func() { w.slow = true })
	w.pool("replicas: 0, autoscale: {min: 0, max: 3, emptySeconds: 1}", "")
	w.apply(`{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: default}, spec: {containers: [{name: a, image: a, resources: {requests: {cpu: 64}}}]}}`)
	w.await("Booting", 1, 1)
	pause()
	w.await("Booting", 1, 1)
	cloudtest.Must(t, w.setReady(t.Context(), w.machines()[0].Name, "True"))
	w.await("", 0, 0)
	pause()
	w.change(func() {
		if w.made != 1 {
			t.Errorf("%d machines were made", w.made)
		}
	})
}

func TestAPoolReplacesAMachineThatItsProviderGaveUpOn(t *testing.T) {
	w := newWorld(t)
	w.change(func() { w.failing = true })
	w.pool("replicas: 1", "")
	cloudtest.Await(t, "true", func() string { return fmt.Sprint(len(w.machines()) > 1) })
	w.change(func() { w.failing = false })
	w.await("Running", 1, 1)
}

func TestAMachineThatJoinedUnseenHasNotFailed(t *testing.T) {
	w, ctx := newWorld(t), t.Context()
	w.stop()
	addresses := []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.9"}}
	w.instances["libvirt:///a"] = cloud.Instance{ProviderID: "libvirt:///a", Addresses: addresses}
	w.apply(`{apiVersion: wherry.dev/v1alpha1, kind: Machine, metadata: {name: a}, spec: %s}`, w.spec(""))
	m := w.machines()[0]
	m.Status = v1alpha1.MachineStatus{Phase: v1alpha1.MachineBooting, ProviderID: "libvirt:///a", Provisioned: new(metav1.NewTime(time.Now().Add(-time.Hour)))}
	cloudtest.Must(t, errors.Join(w.Status().Update(ctx, &m), w.Create(ctx, &corev1.Node{ObjectMeta: named("a"), Status: corev1.NodeStatus{Addresses: addresses}})))
	w.start()
	w.awaitMessage("a", "the node of that name")
	w.await("Booting", 1, 1)
	cloudtest.Must(t, w.setReady(ctx, "a", "True"))
	w.await("Running", 1, 1)
}

func TestMachinesOfTheirOwn(t *testing.T) {
	w, ctx := newWorld(t), t.Context()
	machine := func(name, spec string) string {
		return fmt.Sprintf(`{apiVersion: wherry.dev/v1alpha1, kind: Machine, metadata: {name: %s}, spec: %s}`, name, spec)
	}
	cloudtest.Must(t, w.Create(ctx, &corev1.Node{ObjectMeta: named("taken")}))
	w.apply("%s", machine("taken", w.spec("")))
	w.apply("%s", machine("founder", w.spec("role: NewCluster,")))
	w.awaitMessage("taken", "Another host is the node of that name")
	w.await("Provisioning Running", 1, 1)
	w.change(func() {
		if w.ensured < 3 {
			t.Errorf("after a lost answer and a good one, the provider had no turn to tidy up: %d calls", w.ensured)
		}
	})
	aws := `aws: {image: ami-1, instanceType: a, subnet: subnet-1, %s}`
	onAWS := func(more, fields string) string {
		return strings.Replace(w.spec(more), "libvirt: {baseImage: base}", fmt.Sprintf(aws, fields), 1)
	}
	for manifest, want := range map[string]string{
		machine("founder", w.spec("role: Node,")):                        "cannot change",
		machine("a.b", w.spec("")):                                       "no dots",
		machine("a", w.spec(fmt.Sprintf(aws, "")+",")):                   "exactly one of",
		machine("a", onAWS("", "reservedIP: auto")):                      "are for servers",
		machine("a", onAWS("role: Server,", "reservedIP: mine")):         "must be auto",
		machine("a", onAWS("", "allowedRanges: [10.0.0.0/8, 10.0.0.0]")): "IPv4 range",
		`{apiVersion: wherry.dev/v1alpha1, kind: MachinePool, metadata: {name: a}, spec: {template: ` + w.spec("role: Server,") + "}}": "only nodes",
	} {
		if err := w.tryApply(manifest); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", manifest, err, want)
		}
	}
	w.apply("%s", machine("unconfigured", onAWS("", "allowedRanges: [10.0.0.0/8]")))
	w.awaitMessage("unconfigured", "no section [aws]")

	cloudtest.Must(t, w.DeleteAllOf(ctx, &v1alpha1.Machine{}))
	w.awaitMessage("founder", "It holds a server's data")
	w.await("Deleting", 1, 1)
}
