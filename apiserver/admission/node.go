package admission

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/admission"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/pki"
)

// restrictNodes confines the writes of an agent to its own objects, and to the parts of them that
// cannot draw other pods, and their Secrets, to its node.
func (r rules) restrictNodes(ctx context.Context, a admission.Attributes) error {
	node, ok := cluster.NodeOf(a.GetUserInfo())
	if !ok {
		return nil
	}
	if pod, ok := a.GetOldObject().(*corev1.Pod); ok && pod.Spec.NodeName != node {
		return fmt.Errorf("node %q can only change its own pods", node)
	}
	switch obj := a.GetObject().(type) {
	case *corev1.Node:
		old, _ := a.GetOldObject().(*corev1.Node)
		return restrictNode(node, obj, old)
	case *corev1.Pod:
		old, _ := a.GetOldObject().(*corev1.Pod)
		if old == nil || !maps.Equal(obj.Labels, old.Labels) || !maps.Equal(obj.Annotations, old.Annotations) || !slices.Equal(obj.Finalizers, old.Finalizers) {
			return fmt.Errorf("node %q can only change the status of pods", node)
		}
	case *corev1.PersistentVolume:
		old, _ := a.GetOldObject().(*corev1.PersistentVolume)
		return restrictVolume(node, obj, old)
	case *coordinationv1.Lease:
		if obj.Name != node {
			return fmt.Errorf("node %q can only write the Lease of its own name", node)
		}
	case *corev1.Event:
		old, _ := a.GetOldObject().(*corev1.Event)
		if !reportedBy(node, obj) || (old != nil && !reportedBy(node, old)) {
			return fmt.Errorf("node %q can only write Events that name it as their source", node)
		}
	case *authenticationv1.TokenRequest:
		return r.restrictToken(ctx, node, a.GetNamespace(), obj.Spec)
	case *certificatesv1.CertificateSigningRequest:
		request, err := pki.ParseRequest(obj.Spec.Request)
		if err != nil || request.Subject.CommonName != a.GetUserInfo().GetName() {
			return fmt.Errorf("node %q can only request certificates in its own name", node)
		}
	}
	return nil
}

func reportedBy(node string, e *corev1.Event) bool {
	return cmp.Or(e.Source.Host, e.ReportingInstance) == node
}

func restrictNode(name string, node, old *corev1.Node) error {
	if node.Name != name {
		return fmt.Errorf("node %q is not allowed to modify node %q", name, node.Name)
	}
	if old == nil {
		// A node may start out tainted, but not with a range of its own choosing.
		old = &corev1.Node{Spec: corev1.NodeSpec{Taints: node.Spec.Taints, Unschedulable: node.Spec.Unschedulable}}
	}
	allowed := old.Spec
	registry.Default(&allowed.ProviderID, node.Spec.ProviderID)
	if !equality.Semantic.DeepEqual(node.Spec, allowed) || !equality.Semantic.DeepEqual(node.OwnerReferences, old.OwnerReferences) {
		return fmt.Errorf("node %q is not allowed to modify its taints, cordon, pod range or owners", name)
	}
	// Otherwise a node that was deleted could register again, and renew its certificate for ever.
	if node.Annotations[cluster.NodeKeyAnnotation] != old.Annotations[cluster.NodeKeyAnnotation] {
		return fmt.Errorf("node %q is not allowed to modify the annotation %s", name, cluster.NodeKeyAnnotation)
	}
	for key := range sets.KeySet(node.Labels).Union(sets.KeySet(old.Labels)) {
		now, has := node.Labels[key]
		before, had := old.Labels[key]
		if (now != before || has != had) && cluster.IsTrustedLabel(key) {
			return fmt.Errorf("node %q is not allowed to modify the label %s", name, key)
		}
	}
	return nil
}

func restrictVolume(node string, volume, old *corev1.PersistentVolume) error {
	rest := func(v corev1.PersistentVolume) *corev1.PersistentVolume {
		v.TypeMeta, v.ManagedFields = metav1.TypeMeta{}, nil
		v.Finalizers = slices.DeleteFunc(slices.Clone(v.Finalizers), func(f string) bool { return f == cluster.FolderFinalizer })
		return &v
	}
	if old == nil || old.Labels[cluster.VolumeNodeLabel] != cluster.VolumeNode(node) || !equality.Semantic.DeepEqual(rest(*volume), rest(*old)) {
		return fmt.Errorf("node %q can only change the finalizer %s of its own volumes", node, cluster.FolderFinalizer)
	}
	return nil
}

func (r rules) restrictToken(ctx context.Context, node, namespace string, spec authenticationv1.TokenRequestSpec) error {
	ref := spec.BoundObjectRef
	if ref == nil || ref.Kind != "Pod" || ref.UID == "" {
		return errors.New("a node can only request tokens that are bound to a pod, by its UID")
	}
	pod, err := registry.Get[*corev1.Pod](ctx, r.registry, namespace, ref.Name)
	if err != nil {
		return err
	}
	if pod.Spec.NodeName != node {
		return fmt.Errorf("node %q can only request tokens for its own pods", node)
	}
	for _, v := range pod.Spec.Volumes {
		if v.Projected != nil && slices.ContainsFunc(v.Projected.Sources, func(source corev1.VolumeProjection) bool {
			return projects(source.ServiceAccountToken, spec, r.audience)
		}) {
			return nil
		}
	}
	return fmt.Errorf("pod %q projects no token with this audience and lifetime", pod.Name)
}

// projects reports whether a requested token is no more than one that a pod's volume asks for.
func projects(source *corev1.ServiceAccountTokenProjection, spec authenticationv1.TokenRequestSpec, apiAudience string) bool {
	return source != nil && slices.Equal(spec.Audiences, []string{cmp.Or(source.Audience, apiAudience)}) && *spec.ExpirationSeconds <= *source.ExpirationSeconds
}
