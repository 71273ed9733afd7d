package job

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

const (
	firstBackoff = 10 * time.Second
	lastBackoff  = 6 * time.Minute
)

// A plan is carried out in the order of its fields, and is safe to stop anywhere.
type plan struct {
	Status batchv1.JobStatus
	// Release loses the tracking finalizer, and Track gains it.
	Release, Track []*corev1.Pod
	Delete         []*corev1.Pod
	Create         []attempt
	RecheckIn      time.Duration
}

func decide(job *batchv1.Job, owned []*corev1.Pod, now time.Time) plan {
	owned = slices.SortedFunc(slices.Values(owned), control.OldestFirst)
	p := plan{Status: *job.Status.DeepCopy()}
	status := &p.Status
	if status.UncountedTerminatedPods == nil {
		status.UncountedTerminatedPods = &batchv1.UncountedTerminatedPods{}
	}
	t, ended := count(job, owned, status)
	active := pods.Filter(owned, pods.Active)
	status.Active, status.Ready, status.Terminating = int32(len(active)), new(pods.Count(active, pods.Ready)), new(pods.Count(owned, pods.Terminating))

	verdict := holding(status, batchv1.JobFailureTarget, batchv1.JobSuccessCriteriaMet)
	if verdict == nil {
		followSuspension(job, status, now)
		if verdict = t.verdict(status, now); verdict != nil {
			setCondition(status, *verdict, now)
		}
	}
	entered := sets.New(status.UncountedTerminatedPods.Succeeded...).Insert(status.UncountedTerminatedPods.Failed...)
	p.Release = pods.Filter(owned, func(pod *corev1.Pod) bool { return entered.Has(pod.UID) })
	for _, pod := range ended {
		if len(p.Release) < pods.Burst && (verdict != nil || !t.isLastRecord(pod)) {
			t.enter(pod, status)
			p.Release = append(p.Release, pod)
		}
	}

	// Pods that are dismissed, and not at fault, lose their finalizer first and so are never counted.
	var dismissed []*corev1.Pod
	switch {
	case verdict != nil && verdict.Type == batchv1.JobFailureTarget:
		p.Delete = active
	case verdict != nil || ptr.Deref(job.Spec.Suspend, false):
		dismissed = active
	default:
		dismissed = t.surplus(active, now)
		kept := pods.Filter(active, func(pod *corev1.Pod) bool { return !slices.Contains(dismissed, pod) })
		p.Track = pods.Filter(kept, func(pod *corev1.Pod) bool { return !isTracked(pod) })
		p.Create, p.RecheckIn = t.missing(kept, now)
		p.RecheckIn = control.Sooner(p.RecheckIn, untilDeadline(job, status, now))
	}
	p.Release, p.Delete = append(p.Release, pods.Filter(dismissed, isTracked)...), append(p.Delete, dismissed...)

	if verdict != nil && !slices.ContainsFunc(owned, func(pod *corev1.Pod) bool { return isTracked(pod) || !podinfo.Ended(pod) }) {
		conclude(status, *verdict, now)
	}
	return p
}

func followSuspension(job *batchv1.Job, status *batchv1.JobStatus, now time.Time) {
	if ptr.Deref(job.Spec.Suspend, false) {
		setCondition(status, batchv1.JobCondition{Type: batchv1.JobSuspended, Status: corev1.ConditionTrue, Reason: "JobSuspended", Message: "Job suspended"}, now)
		status.StartTime = nil
		return
	}
	if holding(status, batchv1.JobSuspended) != nil {
		setCondition(status, batchv1.JobCondition{Type: batchv1.JobSuspended, Status: corev1.ConditionFalse, Reason: "JobResumed", Message: "Job resumed"}, now)
	}
	if status.StartTime == nil {
		status.StartTime = new(metav1.NewTime(now))
	}
}

// verdict returns the condition that seals a Job's fate, if something does.
func (t *tally) verdict(status *batchv1.JobStatus, now time.Time) *batchv1.JobCondition {
	spec := &t.job.Spec
	failure := func(reason, message string) *batchv1.JobCondition {
		return &batchv1.JobCondition{Type: batchv1.JobFailureTarget, Status: corev1.ConditionTrue, Reason: reason, Message: message}
	}
	success := func(reason, message string) *batchv1.JobCondition {
		return &batchv1.JobCondition{Type: batchv1.JobSuccessCriteriaMet, Status: corev1.ConditionTrue, Reason: reason, Message: message}
	}
	rule := slices.IndexFunc(ptr.Deref(spec.SuccessPolicy, batchv1.SuccessPolicy{}).Rules, t.meets)
	switch abandoned := t.abandoned.size(); {
	case t.fatal != "":
		return failure(batchv1.JobReasonPodFailurePolicy, t.fatal)
	case t.failed > *spec.BackoffLimit || t.restarts() >= max(*spec.BackoffLimit, 1):
		return failure(batchv1.JobReasonBackoffLimitExceeded, "Job has reached the specified backoff limit")
	case spec.MaxFailedIndexes != nil && abandoned > int(*spec.MaxFailedIndexes):
		return failure(batchv1.JobReasonMaxFailedIndexesExceeded, "Job has exceeded the specified maximal number of failed indexes")
	case abandoned > 0 && abandoned+t.completed.size() >= t.completions():
		return failure(batchv1.JobReasonFailedIndexes, "Job has failed indexes")
	case rule >= 0:
		return success(batchv1.JobReasonSuccessPolicy, fmt.Sprintf("Matched rules at index %d", rule))
	case (spec.Completions == nil && t.succeeded > 0 && status.Active == 0) || (spec.Completions != nil && t.succeeded >= *spec.Completions):
		return success(batchv1.JobReasonCompletionsReached, "Reached expected number of succeeded pods")
	case untilDeadline(t.job, status, now) < 0:
		return failure(batchv1.JobReasonDeadlineExceeded, "Job was active longer than specified deadline")
	}
	return nil
}

func (t *tally) meets(rule batchv1.SuccessPolicyRule) bool {
	if rule.SucceededIndexes == nil {
		return rule.SucceededCount != nil && t.succeeded >= *rule.SucceededCount
	}
	listed := parseIndexes(*rule.SucceededIndexes, t.completions())
	return len(listed) > 0 && listed.shared(t.completed) >= int(ptr.Deref(rule.SucceededCount, int32(listed.size())))
}

// restarts counts the retries that nodes made in place.
func (t *tally) restarts() (n int32) {
	if t.job.Spec.Template.Spec.RestartPolicy != corev1.RestartPolicyOnFailure {
		return 0
	}
	for _, pod := range pods.Filter(t.owned, pods.Active) {
		for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			n += status.RestartCount
		}
	}
	return n
}

// untilDeadline is negative once the deadline has passed, and zero if there is none.
func untilDeadline(job *batchv1.Job, status *batchv1.JobStatus, now time.Time) time.Duration {
	if job.Spec.ActiveDeadlineSeconds == nil || status.StartTime == nil {
		return 0
	}
	const century = 100 * 365 * 24 * 3600
	return cmp.Or(status.StartTime.Add(time.Duration(min(*job.Spec.ActiveDeadlineSeconds, century))*time.Second).Sub(now), -1)
}

// wanted is how many pods should be active.
func (t *tally) wanted() int {
	wanted := int(*t.job.Spec.Parallelism)
	if t.job.Spec.Completions != nil {
		wanted = min(wanted, t.completions()-int(t.succeeded)-t.abandoned.size())
	}
	return max(wanted, 0)
}

func (t *tally) surplus(active []*corev1.Pod, now time.Time) (surplus []*corev1.Pod) {
	taken := sets.New[int]()
	useful := pods.Filter(active, func(pod *corev1.Pod) bool {
		index := attemptOf(pod).Index
		if t.isIndexed() && (!t.isOpen(index) || taken.Has(index)) {
			surplus = append(surplus, pod)
			return false
		}
		taken.Insert(index)
		return true
	})
	if excess := len(useful) - t.wanted(); excess > 0 {
		surplus = append(surplus, pods.LeastMissed(useful, excess, pods.Availability{Now: now})...)
	}
	return surplus
}

// missing returns the pods to create now, and when back-off will allow more.
func (t *tally) missing(kept []*corev1.Pod, now time.Time) (create []attempt, wait time.Duration) {
	if t.job.Spec.Completions == nil && t.succeeded > 0 { // The queue of work is empty.
		return nil, 0
	}
	if t.waitsForEnd() {
		kept = pods.Filter(t.owned, func(pod *corev1.Pod) bool { return !podinfo.Ended(pod) })
	}
	n := min(t.wanted()-len(kept), pods.Burst)
	if n <= 0 {
		return nil, 0
	}
	perIndex := t.job.Spec.BackoffLimitPerIndex != nil
	if wait := backoff(t.owned, now); wait > 0 && !perIndex {
		return nil, wait
	}
	if !t.isIndexed() {
		return slices.Repeat([]attempt{{Index: noIndex}}, n), 0
	}
	taken, history := sets.New[int](), map[int][]*corev1.Pod{}
	for _, pod := range kept {
		taken.Insert(attemptOf(pod).Index)
	}
	for _, pod := range pods.Filter(t.owned, podinfo.Ended) {
		history[attemptOf(pod).Index] = append(history[attemptOf(pod).Index], pod)
	}
	for index := 0; index < t.completions() && len(create) < n; index++ {
		if !t.isOpen(index) || taken.Has(index) {
			continue
		}
		if pause := backoff(history[index], now); perIndex && pause > 0 {
			wait = control.Sooner(wait, pause)
			continue
		}
		create = append(create, attempt{index, t.next[index].Failures, t.next[index].Ignored})
	}
	return create, wait
}

// backoff doubles with each pod that has failed since the last one succeeded.
func backoff(all []*corev1.Pod, now time.Time) time.Duration {
	var lastSuccess, lastFailure time.Time
	for _, pod := range all {
		if at := pods.EndedAt(pod); pod.Status.Phase == corev1.PodSucceeded && at.After(lastSuccess) {
			lastSuccess = at
		}
	}
	failures := 0
	for _, pod := range all {
		if at := pods.EndedAt(pod); pod.Status.Phase == corev1.PodFailed && pod.DeletionTimestamp == nil && !at.Before(lastSuccess) {
			if failures++; at.After(lastFailure) {
				lastFailure = at
			}
		}
	}
	if failures == 0 || lastFailure.After(now.Add(lastBackoff)) { // The node's clock is wrong.
		return 0
	}
	return lastFailure.Add(min(firstBackoff<<min(failures-1, 10), lastBackoff)).Sub(now)
}

func conclude(status *batchv1.JobStatus, verdict batchv1.JobCondition, now time.Time) {
	if verdict.Type == batchv1.JobFailureTarget {
		verdict.Type = batchv1.JobFailed
	} else {
		verdict.Type, status.CompletionTime = batchv1.JobComplete, new(metav1.NewTime(now))
	}
	setCondition(status, verdict, now)
}

// holding returns the first condition that is true and has one of the types, or nil.
func holding(status *batchv1.JobStatus, kinds ...batchv1.JobConditionType) *batchv1.JobCondition {
	for _, c := range status.Conditions {
		if c.Status == corev1.ConditionTrue && slices.Contains(kinds, c.Type) {
			return &c
		}
	}
	return nil
}

func setCondition(status *batchv1.JobStatus, c batchv1.JobCondition, now time.Time) {
	c.LastProbeTime, c.LastTransitionTime = metav1.NewTime(now), metav1.NewTime(now)
	if i := slices.IndexFunc(status.Conditions, func(old batchv1.JobCondition) bool { return old.Type == c.Type }); i < 0 {
		status.Conditions = append(status.Conditions, c)
	} else if status.Conditions[i].Status != c.Status {
		status.Conditions[i] = c
	}
}
