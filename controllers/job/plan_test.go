package job

import (
	"slices"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/controllers/internal/podtest"
)

func TestEveryPodCountsOnceWhereverWeAreKilled(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		completions := rapid.Int32Range(1, 5).Draw(t, "completions")
		job := podtest.Parse[batchv1.Job]("spec: {completions: %d, parallelism: %d, backoffLimit: 1000, podReplacementPolicy: %s, %s}",
			completions, rapid.IntRange(1, 3).Draw(t, "parallelism"), rapid.SampledFrom([]string{"Failed", "TerminatingOrFailed"}).Draw(t, "replacement"),
			rapid.SampledFrom([]string{"", "completionMode: Indexed", "completionMode: Indexed, backoffLimitPerIndex: 1000"}).Draw(t, "mode"))
		var w podtest.World
		var succeeded, failed int32
		failuresOf := map[int]int{}
		reconcile := func(writes int) {
			p := decide(job, w.Pods, podtest.Epoch)
			steps := []func(){func() { job.Status = p.Status }}
			for _, pod := range p.Release {
				steps = append(steps, func() { pod.Finalizers = nil })
			}
			steps = append(steps, func() { w.Delete(p.Delete...) })
			for _, a := range p.Create {
				if job.Spec.BackoffLimitPerIndex != nil && a.Failures != failuresOf[a.Index] {
					t.Fatalf("index %d has failed %d times, but its pod says %d", a.Index, failuresOf[a.Index], a.Failures)
				}
				steps = append(steps, func() { w.Create(t, newPod(job, a)) })
			}
			for _, step := range steps[:min(writes, len(steps))] {
				step()
			}
		}
		end := func(pod *corev1.Pod, phase corev1.PodPhase) {
			if !pods.Active(pod) {
				return
			}
			if phase == corev1.PodSucceeded {
				succeeded++
			} else {
				failed, failuresOf[attemptOf(pod).Index] = failed+1, failuresOf[attemptOf(pod).Index]+1
			}
			pod.Status.Phase = phase
		}
		t.Repeat(map[string]func(*rapid.T){
			"reconcile": func(t *rapid.T) { reconcile(rapid.IntRange(1, 6).Draw(t, "writes")) },
			"succeed":   func(t *rapid.T) { end(w.Pick(t), corev1.PodSucceeded) },
			"fail":      func(t *rapid.T) { end(w.Pick(t), corev1.PodFailed) },
			"advance":   func(t *rapid.T) { w.Advance(w.Pick(t)) },
			"evict": func(t *rapid.T) {
				pod := w.Pick(t)
				end(pod, corev1.PodRunning)
				w.Delete(pod)
			},
			"": func(t *rapid.T) {
				if active := pods.Count(w.Pods, pods.Active); active > min(*job.Spec.Parallelism, completions-succeeded) {
					t.Fatalf("%d pods are active after %d successes", active, succeeded)
				}
			},
		})
		for i := 0; i < 50 && Outcome(job) == nil; i++ {
			reconcile(100)
			w.AdvanceAll()
			for _, pod := range w.Pods {
				end(pod, corev1.PodSucceeded)
			}
		}
		if s := job.Status; holding(&s, batchv1.JobComplete) == nil || succeeded != completions || s.Succeeded != succeeded || s.Failed != failed {
			t.Fatalf("after %d successes and %d failures the status is %+v", succeeded, failed, s)
		}
	})
}

func TestVerdicts(t *testing.T) {
	const (
		exits    = "{phase: Failed, containerStatuses: [{name: main, state: {terminated: {exitCode: 3}}}]}"
		evicted  = "{phase: Failed, conditions: [{type: DisruptionTarget, status: 'True'}]}"
		succeeds = "{phase: Succeeded}"
		runs     = "{phase: Running}"
		indexed  = "completionMode: Indexed, completions: 3, backoffLimit: 9, "
		policy   = "podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: 'True'}]}, {onExitCodes: {operator: In, values: [3]}, action: "
	)
	for _, test := range []struct {
		spec string
		pods []string
		want string
	}{
		{"backoffLimit: 1", []string{exits}, ""},
		{"backoffLimit: 1", []string{exits, exits}, "BackoffLimitExceeded"},
		{"backoffLimit: 2, template: {spec: {restartPolicy: OnFailure}}", []string{"{containerStatuses: [{restartCount: 2}]}"}, "BackoffLimitExceeded"},
		{"backoffLimit: 0, " + policy + "FailJob}]}", []string{evicted}, ""},
		{"backoffLimit: 9, " + policy + "FailJob}]}", []string{exits}, "PodFailurePolicy"},
		{indexed + "backoffLimitPerIndex: 5, " + policy + "FailIndex}]}", []string{exits, succeeds, succeeds}, "FailedIndexes"},
		{indexed + "backoffLimitPerIndex: 0, maxFailedIndexes: 1", []string{exits, runs}, ""},
		{indexed + "backoffLimitPerIndex: 0, maxFailedIndexes: 1", []string{exits, exits}, "MaxFailedIndexesExceeded"},
		{indexed + "successPolicy: {rules: [{succeededIndexes: '0,2'}]}", []string{succeeds, succeeds, runs}, ""},
		{indexed + "successPolicy: {rules: [{succeededIndexes: '0,2'}]}", []string{succeeds, runs, succeeds}, "SuccessPolicy"},
		{indexed + "successPolicy: {rules: [{succeededCount: 1}]}", []string{runs, succeeds}, "SuccessPolicy"},
		{"backoffLimit: 0", []string{succeeds, runs}, ""},
		{"backoffLimit: 0", []string{succeeds}, "CompletionsReached"},
	} {
		job := podtest.Parse[batchv1.Job]("spec: {parallelism: 3, %s}", test.spec)
		var owned []*corev1.Pod
		for i, status := range test.pods {
			pod := newPod(job, attempt{Index: i})
			pod.Status, owned = *podtest.Parse[corev1.PodStatus]("%s", status), append(owned, pod)
		}
		var got string
		if conditions := decide(job, owned, podtest.Epoch).Status.Conditions; len(conditions) > 0 {
			got = conditions[0].Reason
		}
		if got != test.want {
			t.Errorf("%s with %v: got %q, want %q", test.spec, test.pods, got, test.want)
		}
	}
}

func TestBackoffDoublesUpToALimit(t *testing.T) {
	failed := &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodFailed}}
	failed.CreationTimestamp.Time = podtest.Epoch
	for failures, want := range map[int]time.Duration{0: 0, 1: 10 * time.Second, 3: 40 * time.Second, 99: 6 * time.Minute} {
		if got := backoff(slices.Repeat([]*corev1.Pod{failed}, failures), podtest.Epoch); got != want {
			t.Errorf("after %d failures: got %v, want %v", failures, got, want)
		}
	}
}

func FuzzIndexes(f *testing.F) {
	for _, seed := range []string{"", "1,3-5,7", "5-3", "0-99999999999999999999", "2,1,1,-4", "98-200"} {
		f.Add(seed, uint8(6))
	}
	f.Fuzz(func(t *testing.T, text string, index uint8) {
		const limit = 256
		set := parseIndexes(text, limit)
		if again := parseIndexes(set.String(), limit); !slices.Equal(set, again) || set.size() > limit {
			t.Errorf("%q reads as %v, and then as %v", text, set, again)
		}
		grown := set.with(int(index))
		if !grown.has(int(index)) || grown.shared(set) != set.size() || (grown.size() == set.size()) != set.has(int(index)) {
			t.Errorf("%v with %d is %v", set, index, grown)
		}
	})
}

func TestAFailureIsBlamedOnItsRuleByNameOrIndex(t *testing.T) {
	policy := podtest.Parse[batchv1.PodFailurePolicy](`rules: [
  {name: bad-input, action: FailJob, onExitCodes: {operator: In, values: [2]}}, {action: FailJob, onExitCodes: {operator: In, values: [3]}}]`)
	for code, want := range map[int]string{2: `FailJob rule "bad-input"`, 3: "FailJob rule at index 1"} {
		pod := podtest.Parse[corev1.Pod]("status: {containerStatuses: [{name: main, state: {terminated: {exitCode: %d}}}]}", code)
		if _, got := judge(policy, pod); !strings.HasSuffix(got, want) {
			t.Errorf("exit code %d: got %q, want it to end in %q", code, got, want)
		}
	}
}
