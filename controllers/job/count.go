package job

import (
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

// A tally is what a Job's pods have achieved, whether or not its status shows that yet.
type tally struct {
	job   *batchv1.Job
	owned []*corev1.Pod

	succeeded, failed int32
	// completed and abandoned are the indexes that succeeded, and that failed for good.
	completed, abandoned indexes
	// next is the attempt that would follow, for each index that has had a pod.
	next map[int]attempt
	// fatal says which pod a FailJob rule matched.
	fatal string
}

func (t *tally) isIndexed() bool {
	return ptr.Deref(t.job.Spec.CompletionMode, "") == batchv1.IndexedCompletion
}

func (t *tally) completions() int { return int(ptr.Deref(t.job.Spec.Completions, 0)) }

// isOpen reports whether an index still needs a pod to succeed.
func (t *tally) isOpen(index int) bool {
	return 0 <= index && index < t.completions() && !t.completed.has(index) && !t.abandoned.has(index)
}

// waitsForEnd reports whether a terminating pod keeps its place until it has stopped.
func (t *tally) waitsForEnd() bool {
	return ptr.Deref(t.job.Spec.PodReplacementPolicy, "") == batchv1.Failed
}

func (t *tally) hasFailed(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed || (pods.Terminating(pod) && !t.waitsForEnd())
}

// count brings the counters of a status up to date, and returns the pods that have still to be entered in it.
func count(job *batchv1.Job, owned []*corev1.Pod, status *batchv1.JobStatus) (t *tally, ended []*corev1.Pod) {
	t = &tally{job: job, owned: owned, next: map[int]attempt{}}
	t.completed = parseIndexes(status.CompletedIndexes, t.completions())
	t.abandoned = parseIndexes(ptr.Deref(status.FailedIndexes, ""), t.completions())

	tracked, entered := sets.New[types.UID](), sets.New[types.UID]()
	for _, pod := range pods.Filter(owned, isTracked) {
		tracked.Insert(pod.UID)
	}
	settle := func(uids *[]types.UID, counter *int32) int32 {
		total := *counter + int32(len(*uids))
		*uids = slices.DeleteFunc(*uids, func(uid types.UID) bool { return !tracked.Has(uid) })
		entered.Insert(*uids...)
		*counter = total - int32(len(*uids))
		return total
	}
	t.succeeded = settle(&status.UncountedTerminatedPods.Succeeded, &status.Succeeded)
	t.failed = settle(&status.UncountedTerminatedPods.Failed, &status.Failed)

	ended = pods.Filter(owned, func(pod *corev1.Pod) bool {
		return isTracked(pod) && !entered.Has(pod.UID) && (podinfo.Ended(pod) || t.hasFailed(pod))
	})
	for _, pod := range pods.Filter(ended, func(pod *corev1.Pod) bool { return !t.hasFailed(pod) }) {
		if t.succeeded++; t.isIndexed() && t.isOpen(attemptOf(pod).Index) {
			t.completed = t.completed.with(attemptOf(pod).Index)
		}
	}
	for _, pod := range pods.Filter(ended, t.hasFailed) {
		t.noteFailure(pod)
	}
	if job.Spec.BackoffLimitPerIndex != nil {
		for _, pod := range owned {
			if a := t.after(pod); a.number() >= t.next[a.Index].number() {
				t.next[a.Index] = a
			}
		}
		status.FailedIndexes = new(t.abandoned.String())
	}
	if t.isIndexed() {
		t.succeeded = int32(t.completed.size())
		status.Succeeded, status.CompletedIndexes = t.succeeded, t.completed.String()
	}
	return t, ended
}

func (t *tally) noteFailure(pod *corev1.Pod) {
	action, why := judge(t.job.Spec.PodFailurePolicy, pod)
	if action == batchv1.PodFailurePolicyActionIgnore {
		return
	}
	t.failed++
	if action == batchv1.PodFailurePolicyActionFailJob {
		t.fatal = why
	}
	a, limit := attemptOf(pod), t.job.Spec.BackoffLimitPerIndex
	if limit != nil && t.isOpen(a.Index) && (action == batchv1.PodFailurePolicyActionFailIndex || a.Failures >= int(*limit)) {
		t.abandoned = t.abandoned.with(a.Index)
	}
}

// after returns the attempt that would replace a pod. One that we dismissed ourselves was no failure.
func (t *tally) after(pod *corev1.Pod) attempt {
	a := attemptOf(pod)
	if !t.hasFailed(pod) || (pod.DeletionTimestamp != nil && !isTracked(pod)) {
		return a
	}
	if action, _ := judge(t.job.Spec.PodFailurePolicy, pod); action == batchv1.PodFailurePolicyActionIgnore {
		a.Ignored++
	} else {
		a.Failures++
	}
	return a
}

// isLastRecord reports whether a failed pod must stay because no successor carries its index's failures yet.
func (t *tally) isLastRecord(pod *corev1.Pod) bool {
	a := attemptOf(pod)
	return t.job.Spec.BackoffLimitPerIndex != nil && t.hasFailed(pod) && t.isOpen(a.Index) &&
		!slices.ContainsFunc(t.owned, func(other *corev1.Pod) bool {
			b := attemptOf(other)
			return b.Index == a.Index && b.number() > a.number()
		})
}

// enter writes an ended pod into a status, after which its finalizer may go.
func (t *tally) enter(pod *corev1.Pod, status *batchv1.JobStatus) {
	uncounted := status.UncountedTerminatedPods
	if !t.hasFailed(pod) {
		if !t.isIndexed() {
			uncounted.Succeeded = append(uncounted.Succeeded, pod.UID)
		}
	} else if action, _ := judge(t.job.Spec.PodFailurePolicy, pod); action != batchv1.PodFailurePolicyActionIgnore {
		uncounted.Failed = append(uncounted.Failed, pod.UID)
	}
}
