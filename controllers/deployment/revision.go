package deployment

import (
	"maps"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"wherry.dev/wherry/controllers/internal/history"
)

// kubectl reads these annotations of a ReplicaSet for `rollout history` and `rollout undo`.
const (
	annotationPrefix   = "deployment.kubernetes.io/"
	revisionAnnotation = annotationPrefix + "revision"
	// formerAnnotation lists the numbers that a set had before it was rolled back to.
	formerAnnotation = annotationPrefix + "revision-history"
	// These hold the Deployment's replicas, and that plus the surge, when the set was last sized.
	desiredAnnotation = annotationPrefix + "desired-replicas"
	maxAnnotation     = annotationPrefix + "max-replicas"

	maxFormer = 100
)

func number(obj metav1.Object, annotation string) int64 {
	n, _ := strconv.ParseInt(obj.GetAnnotations()[annotation], 10, 64)
	return max(n, 0)
}

func setNumber(rs *appsv1.ReplicaSet, annotation string, n int64) {
	metav1.SetMetaDataAnnotation(&rs.ObjectMeta, annotation, strconv.FormatInt(n, 10))
}

func sameTemplate(a, b *corev1.PodTemplateSpec) bool {
	unhashed := func(t corev1.PodTemplateSpec) *corev1.PodTemplateSpec {
		t.Labels = maps.Clone(t.Labels)
		delete(t.Labels, appsv1.DefaultDeploymentUniqueLabelKey)
		return &t
	}
	return equality.Semantic.DeepEqual(unhashed(*a), unhashed(*b))
}

func (r rollout) newReplicaSet(replicas int32) *appsv1.ReplicaSet {
	hash, template := history.Hash(&r.Spec.Template, r.Status.CollisionCount), r.Spec.Template.DeepCopy()
	metav1.SetMetaDataLabel(&template.ObjectMeta, appsv1.DefaultDeploymentUniqueLabelKey, hash)
	rs := &appsv1.ReplicaSet{
		Namespace: r.Namespace, Name: history.Name(r.Name, hash, validation.DNS1123SubdomainMaxLength), Labels: maps.Clone(template.Labels),
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(r.Deployment, kind)},
		Spec: appsv1.ReplicaSetSpec{
			Selector: metav1.AddLabelToSelector(r.Spec.Selector.DeepCopy(), appsv1.DefaultDeploymentUniqueLabelKey, hash),
			Template: *template,
		},
	}
	r.markCurrent(rs)
	r.resize(rs, replicas)
	return rs
}

// updated returns a copy of a set as it should be.
func (r rollout) updated(rs *appsv1.ReplicaSet, next sizes) *appsv1.ReplicaSet {
	to := rs.DeepCopy()
	if rs == r.current {
		r.markCurrent(to)
	}
	if n, ok := next[rs]; ok && (n > 0 || size(rs) > 0) {
		r.resize(to, n)
	}
	return to
}

func (r rollout) resize(rs *appsv1.ReplicaSet, replicas int32) {
	rs.Spec.Replicas = &replicas
	setNumber(rs, desiredAnnotation, int64(*r.Spec.Replicas))
	setNumber(rs, maxAnnotation, int64(*r.Spec.Replicas)+int64(r.maxSurge()))
}

// markCurrent gives a set the highest revision, and what it inherits from the Deployment.
func (r rollout) markCurrent(rs *appsv1.ReplicaSet) {
	rs.Spec.MinReadySeconds = r.Spec.MinReadySeconds
	for key, value := range r.Annotations {
		if key != corev1.LastAppliedConfigAnnotation && !strings.HasPrefix(key, annotationPrefix) {
			metav1.SetMetaDataAnnotation(&rs.ObjectMeta, key, value)
		}
	}
	var highest int64
	if len(r.old) > 0 {
		highest = number(r.old[len(r.old)-1], revisionAnnotation)
	}
	if number(rs, revisionAnnotation) > highest {
		return
	}
	if was, ok := rs.Annotations[revisionAnnotation]; ok {
		former := append(strings.FieldsFunc(rs.Annotations[formerAnnotation], func(c rune) bool { return c == ',' }), was)
		rs.Annotations[formerAnnotation] = strings.Join(former[max(len(former)-maxFormer, 0):], ",")
	}
	setNumber(rs, revisionAnnotation, highest+1)
}
