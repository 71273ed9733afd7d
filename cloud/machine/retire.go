package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/podinfo"
)

// Holds says what data would be lost with a machine, or nothing. Its node may be nil, and its disks there still.
// It can have run, and taken data, before its status says so.
func Holds(m *v1alpha1.Machine, own *corev1.Node, volumes []corev1.PersistentVolume) string {
	if m.Status.ProviderID == "" {
		return ""
	} else if m.Spec.Role != v1alpha1.RoleNode {
		return "a server's data"
	}
	node := &corev1.Node{Name: m.Name, Labels: labels.Set{corev1.LabelHostname: m.Name}}
	if own != nil {
		node.Labels = labels.Merge(node.Labels, own.Labels)
	} else if m.Status.Joined {
		node.Labels = labels.Merge(node.Labels, nodeLabels(m))
	}
	for _, volume := range volumes {
		here := volume.Labels[cluster.VolumeNodeLabel] == cluster.VolumeNode(m.Name)
		if affinity := volume.Spec.NodeAffinity; !here && (volume.Spec.Local != nil || volume.Spec.HostPath != nil) && affinity != nil && affinity.Required != nil {
			here, _ = nodeaffinity.NewLazyErrorNodeSelector(affinity.Required).Match(node)
		}
		if here {
			return "the volume " + volume.Name
		}
	}
	return ""
}

// Tenants returns the pods that would have to leave a node. Those of DaemonSets go with it.
func Tenants(pods []corev1.Pod, node string) (tenants []*corev1.Pod) {
	for i := range pods {
		pod := &pods[i]
		if owner := metav1.GetControllerOf(pod); pod.Spec.NodeName == node && !podinfo.Ended(pod) && (owner == nil || owner.Kind != "DaemonSet") {
			tenants = append(tenants, pod)
		}
	}
	return tenants
}

func (r *Reconciler) retire(ctx context.Context, m *v1alpha1.Machine) (state, error) {
	deleting := state{phase: v1alpha1.MachineDeleting}
	maker, err := r.Providers.MakerOf(m.Spec)
	if err != nil {
		return deleting, err
	}
	own, err := r.ownNode(ctx, m)
	if err != nil {
		return deleting, err
	}
	m.Status.Joined = m.Status.Joined || own != nil
	// This is asked again at each step, so a volume that is made during the drain stops the rest.
	if deleting.message, err = r.obstacle(ctx, m, own); err != nil || deleting.message != "" {
		deleting.recheckIn = r.Watch
		return deleting, err
	}
	if own != nil {
		if err := r.drain(ctx, own); err != nil {
			return deleting, err
		}
	}
	if err := maker.Delete(ctx, cloud.Machine{Name: m.Name, UID: m.UID, Spec: m.Spec}); err != nil {
		return deleting, err
	}
	if m.Status.Provisioned == nil && time.Since(m.DeletionTimestamp.Time) < r.Settle {
		deleting.message, deleting.recheckIn = fmt.Sprintf("Making sure for %s that nothing which was ordered turns up late", r.Settle), r.Watch
		return deleting, nil
	}
	// With the Node go its pods, which may start elsewhere only now that they cannot be running.
	if own != nil {
		if err := r.Delete(ctx, own, client.Preconditions{UID: &own.UID}); client.IgnoreNotFound(err) != nil {
			return deleting, err
		}
	}
	if err := r.revokeToken(ctx, m); err != nil {
		return deleting, err
	}
	controllerutil.RemoveFinalizer(m, finalizer)
	return deleting, client.IgnoreNotFound(r.Update(ctx, m))
}

// obstacle says what a person has to do before a machine can go, or nothing.
func (r *Reconciler) obstacle(ctx context.Context, m *v1alpha1.Machine, own *corev1.Node) (string, error) {
	if own != nil && metav1.HasLabel(own.ObjectMeta, cluster.ServerLabel) {
		return fmt.Sprintf("It is a server: run wherry server remove %s on another", m.Name), nil
	}
	var volumes corev1.PersistentVolumeList
	if err := r.List(ctx, &volumes); err != nil {
		return "", err
	}
	if held := Holds(m, own, volumes.Items); held != "" && m.Annotations[v1alpha1.DeleteDataAnnotation] != "true" {
		return fmt.Sprintf("It holds %s. To delete that too: kubectl annotate machine %s %s=true", held, m.Name, v1alpha1.DeleteDataAnnotation), nil
	}
	return "", nil
}

// drain returns nil once no pod is left that could still stop in good order.
func (r *Reconciler) drain(ctx context.Context, node *corev1.Node) error {
	if !node.Spec.Unschedulable {
		cordoned := node.DeepCopy()
		cordoned.Spec.Unschedulable = true
		// The next pass sees what was scheduled in the meantime.
		if err := r.Patch(ctx, cordoned, client.MergeFrom(node)); err != nil {
			return err
		}
		return cloud.Pending("the node to be cordoned")
	}
	var pods corev1.PodList
	if err := r.List(ctx, &pods, client.UnsafeDisableDeepCopy); err != nil {
		return err
	}
	tenants := slices.DeleteFunc(Tenants(pods.Items, node.Name), func(pod *corev1.Pod) bool {
		return pod.DeletionTimestamp != nil && time.Now().After(pod.DeletionTimestamp.Time) && !cluster.IsReady(node)
	})
	if len(tenants) == 0 {
		return nil
	}
	waiting := cloud.Pending(fmt.Sprintf("%d pods to leave", len(tenants)))
	var failure error
	for _, pod := range tenants {
		if pod.DeletionTimestamp != nil {
			continue
		}
		eviction := &policyv1.Eviction{DeleteOptions: &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &pod.UID}}}
		switch err := r.SubResource("eviction").Create(ctx, pod.DeepCopy(), eviction); {
		case apierrors.IsTooManyRequests(err):
			waiting = cloud.Pending(fmt.Sprintf("a PodDisruptionBudget to let %s/%s go", pod.Namespace, pod.Name))
		case !apierrors.IsNotFound(err) && !apierrors.IsConflict(err):
			failure = errors.Join(failure, err)
		}
	}
	return cmp.Or(failure, waiting)
}
