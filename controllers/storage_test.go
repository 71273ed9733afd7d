package controllers_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"wherry.dev/wherry/internal/cluster"
)

const podWithClaim = "spec: {containers: [{name: main, image: web}], volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]}"

func isBound(c *corev1.PersistentVolumeClaim) bool { return c.Status.Phase == corev1.ClaimBound }

func TestBuiltInVolumeBindsOnUseGrowsAndGoes(t *testing.T) {
	s := newSpace(t)
	claim := create[*corev1.PersistentVolumeClaim](s, "data", claimSpec)
	pod := create[*corev1.Pod](s, "user", podWithClaim)
	s.awaitPods(1)
	volume := await(s, "data", "to be bound", isBound).Spec.VolumeName

	edit(s, "data", func(c *corev1.PersistentVolumeClaim) {
		c.Spec.Resources.Requests["storage"] = resource.MustParse("2Gi")
	})
	await(s, "data", "to grow", func(c *corev1.PersistentVolumeClaim) bool { return c.Status.Capacity.Storage().String() == "2Gi" })

	s.delete(claim)
	// The scheduler may hear of this pod before it hears of the deletion, and must not place it meanwhile.
	create[*corev1.Pod](s, "late", "%s", strings.Replace(podWithClaim, "volumes:", "nodeSelector: {zone: nowhere}, volumes:", 1))
	await(s, "late", "to be turned away", unschedulable(`"data" is being deleted`))
	await(s, volume, "to stay while in use", func(v *corev1.PersistentVolume) bool { return v.Status.Phase == corev1.VolumeBound })
	s.delete(pod)
	awaitGone[*corev1.PersistentVolumeClaim](s, "data")
	awaitGone[*corev1.PersistentVolume](s, volume)
}

func TestHandMadeVolumeIsBoundOnceAndNeverDeleted(t *testing.T) {
	s := newSpace(t)
	const spec = "spec: {storageClassName: %s, accessModes: [ReadWriteOnce], %s}"
	first := create[*corev1.PersistentVolumeClaim](s, "first", spec, s.name, "resources: {requests: {storage: 1Gi}}")
	create[*corev1.PersistentVolume](s, s.name, spec, s.name, "capacity: {storage: 5Gi}, hostPath: {path: /srv}, persistentVolumeReclaimPolicy: Delete")
	await(s, "first", "to be bound", isBound)
	create[*corev1.PersistentVolumeClaim](s, "second", spec, s.name, "resources: {requests: {storage: 1Gi}}")
	s.delete(first)
	await(s, s.name, "to say that it stays", func(v *corev1.PersistentVolume) bool {
		return v.Status.Phase == corev1.VolumeFailed && v.Spec.ClaimRef.Name == "first"
	})
	edit(s, s.name, func(v *corev1.PersistentVolume) { v.Spec.ClaimRef = nil })
	await(s, "second", "to be bound", isBound)
}

func TestPodFollowsItsLocalVolume(t *testing.T) {
	s := newSpace(t)
	create[*storagev1.StorageClass](s, s.name, "{provisioner: kubernetes.io/no-provisioner, volumeBindingMode: WaitForFirstConsumer}")
	create[*corev1.PersistentVolumeClaim](s, "data", "spec: {storageClassName: %s, accessModes: [ReadWriteOncePod], resources: {requests: {storage: 1Gi}}}", s.name)
	create[*corev1.Pod](s, "user", podWithClaim)
	await(s, "user", "to wait", unschedulable("didn't find available persistent volumes"))
	create[*corev1.PersistentVolume](s, s.name, `spec: {storageClassName: %s, accessModes: [ReadWriteOncePod], capacity: {storage: 1Gi}, local: {path: /srv},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-2]}]}]}}}`, s.name)
	await(s, "user", "to go to the volume", isOn("node-2"))
	create[*corev1.Pod](s, "rival", podWithClaim)
	await(s, "rival", "to wait", unschedulable("ReadWriteOncePod"))
}

func TestExternalProvisionerIsAskedAndObeyed(t *testing.T) {
	s := newSpace(t)
	create[*storagev1.StorageClass](s, s.name, "provisioner: example.com/nfs")
	create[*corev1.PersistentVolumeClaim](s, "data", "spec: {storageClassName: %s, accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}", s.name)
	claim := await(s, "data", "to ask", func(c *corev1.PersistentVolumeClaim) bool {
		return c.Annotations["volume.kubernetes.io/storage-provisioner"] == "example.com/nfs"
	})
	create[*corev1.PersistentVolume](s, s.name, `{metadata: {annotations: {pv.kubernetes.io/provisioned-by: example.com/nfs}},
  spec: {storageClassName: %[1]s, accessModes: [ReadWriteMany], capacity: {storage: 1Gi}, nfs: {server: nas, path: /a}, persistentVolumeReclaimPolicy: Delete,
    claimRef: {namespace: %[1]s, name: data, uid: %[2]s}}}`, s.name, claim.UID)
	await(s, "data", "to be bound", isBound)
	s.delete(claim)
	await(s, s.name, "to be left to its provisioner", func(v *corev1.PersistentVolume) bool { return v.Status.Phase == corev1.VolumeReleased })
}

func TestEphemeralVolumeLivesAsLongAsItsPod(t *testing.T) {
	s := newSpace(t)
	pod := create[*corev1.Pod](s, "user", "spec: {containers: [{name: main, image: web}], volumes: [{name: tmp, ephemeral: {volumeClaimTemplate: {%s}}}]}", claimSpec)
	s.awaitPods(1)
	volume := await(s, "user-tmp", "to be bound", isBound).Spec.VolumeName
	s.delete(pod)
	awaitGone[*corev1.PersistentVolume](s, volume)
}

func TestNodeMayOnlyMarkItsOwnVolumes(t *testing.T) {
	s := newSpace(t)
	config, err := shared.ConfigFor(cluster.NodeUserPrefix+"node-1", "system:nodes")
	s.must(err)
	volumes := corev1client.NewForConfigOrDie(config).PersistentVolumes()
	for selector, want := range map[string]bool{"wherry.dev/node=node-1": true, "wherry.dev/node=node-2": false, "wherry.dev/node!=node-1": false, "": false} {
		if _, err := volumes.List(t.Context(), metav1.ListOptions{LabelSelector: selector}); (err == nil) != want {
			t.Errorf("listing %q: got %v", selector, err)
		}
	}
	update := func(node, suffix string, change func(*corev1.PersistentVolume)) error {
		create[*corev1.PersistentVolume](s, s.name+suffix, `{metadata: {labels: {wherry.dev/node: %s}},
  spec: {storageClassName: none, accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: /srv}}}`, node)
		v := await(s, s.name+suffix, "to settle", func(v *corev1.PersistentVolume) bool { return v.Status.Phase == corev1.VolumeAvailable })
		change(v)
		_, err := volumes.Update(t.Context(), v, metav1.UpdateOptions{})
		return err
	}
	mark := func(v *corev1.PersistentVolume) { v.Finalizers = append(v.Finalizers, cluster.FolderFinalizer) }
	s.must(update("node-1", "a", mark))
	s.wantRefusal(update("node-2", "b", mark), "forbidden")
	s.wantRefusal(update("node-1", "c", func(v *corev1.PersistentVolume) { v.Finalizers = nil }), "can only change")
	s.wantRefusal(update("node-1", "d", func(v *corev1.PersistentVolume) { v.Spec.StorageClassName = "local" }), "can only change")
}
