package why

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/internal/podinfo"
)

const claimProtection = "kubernetes.io/pvc-protection"

// stuck reports whether an object should be gone by now. A pod's timestamp includes its grace period.
func (w *world) stuck(obj object) bool {
	due := obj.GetDeletionTimestamp()
	return due != nil && !w.now.Before(due.Add(-time.Second))
}

func (w *world) deletion(obj object) []Finding {
	if pod, ok := obj.(*corev1.Pod); ok && !podinfo.Ended(pod) {
		if findings := w.nodeOf(pod); len(findings) > 0 {
			return findings
		}
	}
	if !w.stuck(obj) {
		return nil
	}
	var findings []Finding
	if namespace, ok := obj.(*corev1.Namespace); ok {
		findings = w.contents(namespace)
	}
	// The last comes first, so that the patch of each fix leaves the next one's index as it is.
	for _, finalizer := range slices.Backward(obj.GetFinalizers()) {
		findings = append(findings, w.finalizer(obj, finalizer)...)
	}
	return findings
}

func (w *world) finalizer(obj object, name string) []Finding {
	var waitsFor []Finding
	switch name {
	case metav1.FinalizerDeleteDependents:
		waitsFor = explainEach(w, w.owned[obj.GetUID()])
	case claimProtection:
		for _, pod := range only(w.objects, func(p *corev1.Pod) bool {
			return p.Namespace == obj.GetNamespace() && slices.Contains(claimsOf(p), obj.GetName())
		}) {
			return found(StuckFinalizer, fmt.Sprintf("it is being deleted, but %s still uses it", nameOf(pod)), "Delete that pod, or what owns it. The claim then goes by itself.")
		}
	}
	i := slices.Index(obj.GetFinalizers(), name)
	return either(waitsFor, found(StuckFinalizer,
		fmt.Sprintf("it was deleted %s ago, and the finalizer %s holds it", w.since(obj.GetDeletionTimestamp().Time), name),
		"Start the controller that owns the finalizer. If that is gone for good, skip its clean-up: "+
			kubectl(obj, `patch %s --type json -p '[{"op":"remove","path":"/metadata/finalizers/%d"}]'`, nameOf(obj), i)))
}

func (w *world) contents(namespace *corev1.Namespace) []Finding {
	inside := only(w.objects, func(o object) bool { return o.GetNamespace() == namespace.Name && o.GetDeletionTimestamp() != nil })
	if findings := explainEach(w, inside); len(findings) > 0 {
		return findings
	}
	var messages []string
	for _, c := range namespace.Status.Conditions {
		if c.Status == corev1.ConditionTrue {
			messages = append(messages, c.Message)
		}
	}
	if len(messages) == 0 {
		return nil
	}
	return found(StuckFinalizer, "it is being deleted: "+strings.Join(messages, "; "), "Ask about the objects that remain: wherry why -n "+namespace.Name+" KIND/NAME")
}
