package statefulset

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

type observed struct {
	*appsv1.StatefulSet
	pods map[int]*corev1.Pod
	// The wanted ordinals run from first up to, but not including, end.
	first, end int
	// current names the revision that the last finished rollout reached, and latest that of the spec.
	current, latest string
	available       pods.Availability
}

// A plan is the next move toward the spec. The zero plan means there is nothing to do.
type plan struct {
	Create []int
	Delete []*corev1.Pod
}

func observe(set *appsv1.StatefulSet, owned []*corev1.Pod, current, latest string, now time.Time) observed {
	first := int(ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start)
	seen := observed{
		StatefulSet: set, pods: map[int]*corev1.Pod{}, first: first, end: first + int(*set.Spec.Replicas),
		current: current, latest: latest, available: pods.Availability{MinReadySeconds: set.Spec.MinReadySeconds, Now: now},
	}
	for _, pod := range owned {
		seen.pods[ordinalIn(pod.Name, set.Name)] = pod
	}
	return seen
}

func decide(seen observed) (p plan) {
	ordered := seen.Spec.PodManagementPolicy != appsv1.ParallelPodManagement
	for ordinal := seen.first; ordinal < seen.end; ordinal++ {
		pod := seen.pods[ordinal]
		if pod == nil {
			p.Create = append(p.Create, ordinal)
		} else if seen.pause(pod) == 0 && podinfo.Ended(pod) && pod.DeletionTimestamp == nil {
			p.Delete = append(p.Delete, pod)
		}
		if (ordered && !seen.serves(ordinal)) || len(p.Create) == pods.Burst {
			return p
		}
	}
	surplus := slices.DeleteFunc(slices.Sorted(maps.Keys(seen.pods)), seen.wants)
	for _, ordinal := range slices.Backward(surplus) {
		pod := seen.pods[ordinal]
		// With several members down, the one that we would remove might be needed for the others to recover.
		halted := ordered && pods.Active(pod) && !seen.serves(ordinal) &&
			slices.ContainsFunc(surplus, func(other int) bool { return other != ordinal && !seen.serves(other) })
		if pod.DeletionTimestamp == nil && !halted {
			p.Delete = append(p.Delete, pod)
		}
		if ordered {
			return p
		}
	}
	if seen.Spec.UpdateStrategy.Type == appsv1.RollingUpdateStatefulSetStrategyType {
		p.Delete = append(p.Delete, seen.outdated()...)
	}
	return p
}

// outdated returns the pods to replace now, from the highest ordinal down.
func (o observed) outdated() (replace []*corev1.Pod) {
	limit := 1
	if bounds := o.Spec.UpdateStrategy.RollingUpdate; bounds != nil {
		limit = max(int(pods.Share(bounds.MaxUnavailable, *o.Spec.Replicas, false)), 1)
	}
	down, underWay := 0, 0
	for ordinal := o.first; ordinal < o.end; ordinal++ {
		if !o.serves(ordinal) {
			down++
		}
	}
	for ordinal := o.end - 1; ordinal >= o.firstUpdated() && underWay < limit; ordinal-- {
		pod, serves := o.pods[ordinal], o.serves(ordinal)
		switch {
		case pod == nil || !pods.Active(pod) || revisionOf(pod) == o.latest:
			if !serves {
				underWay++
			}
		case !serves: // Replacing it costs nothing, and may be the cure.
			replace, underWay = append(replace, pod), underWay+1
		case down < limit:
			replace, underWay, down = append(replace, pod), underWay+1, down+1
		}
	}
	return replace
}

// pause returns how long a pod that has ended is left before it is replaced.
func (o observed) pause(pod *corev1.Pod) time.Duration {
	if !podinfo.Ended(pod) {
		return 0
	}
	return pods.ReplacementPause(pod, o.available.Now)
}

func (o observed) wants(ordinal int) bool { return o.first <= ordinal && ordinal < o.end }

func (o observed) serves(ordinal int) bool {
	return o.pods[ordinal] != nil && o.available.Has(o.pods[ordinal])
}

// firstUpdated is the lowest ordinal that is to have the latest revision.
func (o observed) firstUpdated() int {
	if bounds := o.Spec.UpdateStrategy.RollingUpdate; bounds != nil {
		return o.first + int(ptr.Deref(bounds.Partition, 0))
	}
	return o.first
}

func (o observed) status(collisions *int32) appsv1.StatefulSetStatus {
	all := slices.Collect(maps.Values(o.pods))
	at := func(revision string) int32 {
		return pods.Count(all, func(pod *corev1.Pod) bool { return pods.Active(pod) && revisionOf(pod) == revision })
	}
	s := appsv1.StatefulSetStatus{
		ObservedGeneration: o.Generation, CollisionCount: new(ptr.Deref(collisions, 0)), Conditions: o.Status.Conditions,
		Replicas: int32(len(all)), ReadyReplicas: pods.Count(all, pods.Availability{}.Has), AvailableReplicas: pods.Count(all, o.available.Has),
		CurrentRevision: o.current, CurrentReplicas: at(o.current), UpdateRevision: o.latest, UpdatedReplicas: at(o.latest),
	}
	if want := *o.Spec.Replicas; s.Replicas == want && s.UpdatedReplicas == want && s.ReadyReplicas == want {
		s.CurrentRevision, s.CurrentReplicas = s.UpdateRevision, s.UpdatedReplicas
	}
	return s
}

func revisionOf(pod *corev1.Pod) string { return pod.Labels[appsv1.StatefulSetRevisionLabel] }

func podName(set *appsv1.StatefulSet, ordinal int) string {
	return set.Name + "-" + strconv.Itoa(ordinal)
}

// ordinalIn returns N for a name of the form base-N, and -1 for any other.
func ordinalIn(name, base string) int {
	digits, ok := strings.CutPrefix(name, base+"-")
	if n, err := strconv.Atoi(digits); ok && err == nil && n >= 0 && strconv.Itoa(n) == digits {
		return n
	}
	return -1
}

func newPod(set *appsv1.StatefulSet, template *corev1.PodTemplateSpec, revision string, ordinal int) *corev1.Pod {
	pod := pods.FromTemplate(template, set, kind)
	pod.Name = podName(set, ordinal)
	pod.Spec.Hostname, pod.Spec.Subdomain = pod.Name, set.Spec.ServiceName
	metav1.SetMetaDataLabel(&pod.ObjectMeta, appsv1.StatefulSetPodNameLabel, pod.Name)
	metav1.SetMetaDataLabel(&pod.ObjectMeta, appsv1.PodIndexLabel, strconv.Itoa(ordinal))
	metav1.SetMetaDataLabel(&pod.ObjectMeta, appsv1.StatefulSetRevisionLabel, revision)
	for _, claim := range set.Spec.VolumeClaimTemplates {
		pod.Spec.Volumes = append(slices.DeleteFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == claim.Name }), corev1.Volume{
			Name: claim.Name, PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name + "-" + pod.Name},
		})
	}
	return pod
}
