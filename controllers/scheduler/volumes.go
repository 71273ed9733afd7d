package scheduler

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	volumehelper "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
)

type (
	claim  = corev1.PersistentVolumeClaim
	volume = corev1.PersistentVolume
)

// storage is the claims and volumes of the cluster, with what this pass has promised so far.
type storage struct {
	claims  map[control.Key]*claim
	classes map[string]*storagev1.StorageClass
	free    []*volume
	// A claim that is bound, or about to be, has a volume. One that is being provisioned has a node.
	volumeOf map[*claim]*volume
	nodeOf   map[*claim]*node
}

// A volumeChoice gives a claim an existing volume, or with none, has one provisioned.
type volumeChoice struct {
	Claim  *claim
	Volume *volume
}

func newStorage(seen observed, nodeNamed func(string) *node) *storage {
	s := &storage{
		claims: map[control.Key]*claim{}, classes: map[string]*storagev1.StorageClass{},
		volumeOf: map[*claim]*volume{}, nodeOf: map[*claim]*node{},
	}
	for _, c := range seen.Claims {
		s.claims[control.KeyOf(c)], s.nodeOf[c] = c, nodeNamed(c.Annotations[volumehelper.AnnSelectedNode])
	}
	for _, class := range seen.Classes {
		s.classes[class.Name] = class
	}
	for _, v := range slices.SortedFunc(slices.Values(seen.Volumes), control.ByName) {
		ref := v.Spec.ClaimRef
		if ref == nil {
			s.free = append(s.free, v)
		} else if c := s.claims[control.Key{Namespace: ref.Namespace, Name: ref.Name}]; c != nil && volumehelper.IsVolumeBoundToClaim(v, c) &&
			(c.Spec.VolumeName == "" || c.Spec.VolumeName == v.Name) {
			s.volumeOf[c] = v
		}
	}
	return s
}

func (s *storage) reserve(choices []volumeChoice, n *node) {
	for _, choice := range choices {
		s.volumeOf[choice.Claim], s.nodeOf[choice.Claim] = choice.Volume, n
		s.free = slices.DeleteFunc(s.free, func(v *volume) bool { return v == choice.Volume })
	}
}

// podVolumes is the claims of one pod.
type podVolumes struct {
	*storage
	claims []*claim
	// rivals counts the pods that hold one of its ReadWriteOncePod claims.
	rivals int
}

// volumesOf also returns what keeps the pod off every node, if anything does.
func (s *storage) volumesOf(p *pod) (*podVolumes, string) {
	v := &podVolumes{storage: s}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(p.claims))) {
		c := s.claims[control.Key{Namespace: p.Namespace, Name: name}]
		ephemeral := slices.ContainsFunc(p.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil && p.Name+"-"+v.Name == name })
		switch {
		case c == nil && ephemeral:
			return nil, fmt.Sprintf("waiting for ephemeral volume controller to create the persistentvolumeclaim %q", name)
		case c == nil:
			return nil, fmt.Sprintf("persistentvolumeclaim %q not found", name)
		case c.DeletionTimestamp != nil:
			return nil, fmt.Sprintf("persistentvolumeclaim %q is being deleted", name)
		case ephemeral && !metav1.IsControlledBy(c, p):
			return nil, fmt.Sprintf("persistentvolumeclaim %q was not created for this pod", name)
		case c.Status.Phase == corev1.ClaimLost || (c.Status.Phase == corev1.ClaimBound && s.volumeOf[c] == nil):
			return nil, fmt.Sprintf("persistentvolumeclaim %q bound to non-existent persistentvolume %q", name, c.Spec.VolumeName)
		case s.volumeOf[c] == nil && (c.Spec.VolumeName != "" || !s.bindsOnUse(c)):
			return nil, "pod has unbound immediate PersistentVolumeClaims"
		}
		v.claims = append(v.claims, c)
	}
	// Small claims choose first, or they might be left with nothing but what a large one needed.
	slices.SortStableFunc(v.claims, func(a, b *claim) int {
		return a.Spec.Resources.Requests.Storage().Cmp(*b.Spec.Resources.Requests.Storage())
	})
	return v, ""
}

func (s *storage) classOf(c *claim) *storagev1.StorageClass {
	return s.classes[volumehelper.GetPersistentVolumeClaimClass(c)]
}

func (s *storage) bindsOnUse(c *claim) bool {
	class := s.classOf(c)
	return class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}

func (v *podVolumes) awaited() bool {
	return slices.ContainsFunc(v.claims, func(c *claim) bool { return c.Status.Phase != corev1.ClaimBound })
}

func isForOnePod(c *claim) bool { return slices.Contains(c.Spec.AccessModes, corev1.ReadWriteOncePod) }

func (v *podVolumes) count(other *pod, delta int) {
	for _, c := range v.claims {
		if c.Namespace == other.Namespace && slices.Contains(other.claims, c.Name) && isForOnePod(c) {
			v.rivals += delta
		}
	}
}

func (v *podVolumes) objection(n *node) string {
	if v.rivals > 0 {
		return "node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode already in-use by another pod"
	}
	_, reason := v.choose(n)
	return reason
}

// choose finds a volume on a node for each claim that needs one, or says why it cannot.
func (v *podVolumes) choose(n *node) (choices []volumeChoice, objection string) {
	const none = "node(s) didn't find available persistent volumes to bind"
	var taken map[string]*volume
	for _, c := range v.claims {
		if pv := v.volumeOf[c]; pv != nil {
			if !reaches(n, pv) {
				return nil, "node(s) didn't match PersistentVolume's node affinity"
			}
			continue
		}
		if chosen := v.nodeOf[c]; chosen != nil {
			if chosen != n {
				return nil, none
			}
			continue
		}
		pv, _ := volumehelper.FindMatchingVolume(c, v.free, n.Node, taken, true, true) // A malformed selector matches nothing.
		if pv != nil {
			if taken == nil {
				taken = map[string]*volume{}
			}
			taken[pv.Name] = pv
		} else if !canProvision(v.classOf(c), n) {
			return nil, none
		}
		choices = append(choices, volumeChoice{c, pv})
	}
	return choices, ""
}

func reaches(n *node, pv *volume) bool {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return true
	}
	matches, _ := corev1helpers.MatchNodeSelectorTerms(n.Node, pv.Spec.NodeAffinity.Required)
	return matches
}

func canProvision(class *storagev1.StorageClass, n *node) bool {
	allows := func(t corev1.TopologySelectorTerm) bool {
		return !slices.ContainsFunc(t.MatchLabelExpressions, func(r corev1.TopologySelectorLabelRequirement) bool {
			value, ok := n.Labels[r.Key]
			return !ok || !slices.Contains(r.Values, value)
		})
	}
	return class.Provisioner != volumehelper.NotSupportedProvisioner && (len(class.AllowedTopologies) == 0 || slices.ContainsFunc(class.AllowedTopologies, allows))
}
