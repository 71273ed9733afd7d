package controllers_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/wherrytest"
)

const claimSpec = "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}"

func (s space) images() (images []string) {
	for _, pod := range pods.Filter(list[*corev1.Pod](s), pods.Availability{}.Has) {
		images = append(images, pod.Spec.Containers[0].Image)
	}
	return images
}

// undo does what kubectl rollout undo does.
func (s space) undo(workload client.Object, revision int64) {
	revisions := list[*appsv1.ControllerRevision](s)
	i := slices.IndexFunc(revisions, func(r *appsv1.ControllerRevision) bool { return r.Revision == revision })
	s.must(s.api.Patch(s.Context(), workload, client.RawPatch(types.StrategicMergePatchType, revisions[i].Data.Raw)))
}

func TestStatefulSetUpdatesByPartitionAndKeepsItsClaims(t *testing.T) {
	s := newSpace(t)
	set := create[*appsv1.StatefulSet](s, "db", "spec: {replicas: 3, serviceName: db, volumeClaimTemplates: [{metadata: {name: data}, %s}], %s}", claimSpec, selected("a"))
	before := s.awaitPods(3)
	s.watchPods(func(all []*corev1.Pod) {
		if ready := pods.Count(all, pods.Availability{}.Has); ready < 2 {
			t.Errorf("only %d pods are ready", ready)
		}
	})
	edit(s, "db", func(set *appsv1.StatefulSet) {
		set.Spec.Template.Spec.Containers[0].Image, set.Spec.UpdateStrategy.RollingUpdate.Partition = "b", new(int32(1))
	})
	awaitEqual(s, []string{"a", "b", "b"}, s.images)

	s.delete(before[0])
	await(s, "db-0", "to be replaced", func(pod *corev1.Pod) bool { return pod.UID != before[0].UID })
	awaitEqual(s, []string{"a", "b", "b"}, s.images)

	s.undo(set, 1)
	awaitEqual(s, []string{"a", "a", "a"}, s.images)
	await(s, "db", "to settle", func(set *appsv1.StatefulSet) bool {
		return set.Status.CurrentRevision == set.Status.UpdateRevision && set.Status.UpdatedReplicas == 3 && set.Status.AvailableReplicas == 3
	})
	for i, pod := range s.awaitPods(3) {
		if pod.Spec.NodeName != before[i].Spec.NodeName {
			t.Errorf("%s left its data on %s and moved to %s", pod.Name, before[i].Spec.NodeName, pod.Spec.NodeName)
		}
	}
}

func TestStatefulSetRetentionPolicy(t *testing.T) {
	s := newSpace(t)
	set := create[*appsv1.StatefulSet](s, "db", "spec: {replicas: 3, podManagementPolicy: Parallel, volumeClaimTemplates: [{metadata: {name: data}, %s}], %s}", claimSpec, selected("a"))
	s.awaitPods(3)
	claims := func() (names []string) {
		for _, claim := range list[*corev1.PersistentVolumeClaim](s) {
			names = append(names, claim.Name)
		}
		return names
	}
	edit(s, "db", func(set *appsv1.StatefulSet) { set.Spec.Replicas = new(int32(2)) })
	awaitGone[*corev1.Pod](s, "db-2")
	edit(s, "db", func(set *appsv1.StatefulSet) {
		set.Spec.Replicas = new(int32(1))
		set.Spec.PersistentVolumeClaimRetentionPolicy = &appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy{WhenScaled: "Delete", WhenDeleted: "Delete"}
	})
	awaitEqual(s, []string{"data-db-0", "data-db-2"}, claims)
	s.delete(set)
	awaitEqual(s, []string{"data-db-2"}, claims)
}

func TestDaemonSetSurgesAndRollsBack(t *testing.T) {
	s := newSpace(t)
	ds := create[*appsv1.DaemonSet](s, "agent", "spec: {updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}, %s}", selected("a"))
	s.awaitPods(sharedNodes)
	s.watchPods(func(all []*corev1.Pod) {
		if active, ready := pods.Count(all, pods.Active), pods.Count(all, pods.Availability{}.Has); active > sharedNodes+1 || ready < sharedNodes {
			t.Errorf("%d pods are active and %d ready", active, ready)
		}
	})
	edit(s, "agent", func(ds *appsv1.DaemonSet) { ds.Spec.Template.Spec.Containers[0].Image = "b" })
	awaitEqual(s, []string{"b", "b", "b"}, s.images)
	s.undo(ds, 1)
	awaitEqual(s, []string{"a", "a", "a"}, s.images)
	await(s, "agent", "to report", func(ds *appsv1.DaemonSet) bool {
		return ds.Status.UpdatedNumberScheduled == sharedNodes && ds.Status.NumberAvailable == sharedNodes && ds.Status.ObservedGeneration == ds.Generation
	})
}

func (s space) finish(name string, exitCode int32) {
	editStatus(s, name, func(pod *corev1.Pod) {
		if pod.Status.Phase = corev1.PodSucceeded; exitCode != 0 {
			pod.Status.Phase = corev1.PodFailed
		}
		pod.Status.ContainerStatuses[0].State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
			ExitCode: exitCode, FinishedAt: metav1.NewTime(time.Now().Add(-time.Hour)), // So that no back-off is left.
		}}
	})
}

func jobIs(kind batchv1.JobConditionType, reason string) func(*batchv1.Job) bool {
	return func(job *batchv1.Job) bool {
		return slices.ContainsFunc(job.Status.Conditions, func(c batchv1.JobCondition) bool {
			return c.Type == kind && c.Reason == reason && c.Status == corev1.ConditionTrue
		})
	}
}

var jobTemplate = template("work", "restartPolicy: Never")

func TestJobCountsEachPodOnceAcrossRestarts(t *testing.T) {
	t.Parallel()
	config := wherrytest.Start(t, wherrytest.WithoutControllers(), wherrytest.WithNodes(1))
	stop := runControllers(t, config)
	s := newSpaceIn(t, config)
	create[*batchv1.Job](s, "work", "spec: {completions: 4, parallelism: 2, %s}", jobTemplate)
	for _, exitCodes := range [][]int32{{0, 1}, {0, 0}, {0}} {
		running := s.awaitPods(len(exitCodes))
		s.finish(running[0].Name, exitCodes[0])
		stop()
		for i, pod := range running[1:] {
			s.finish(pod.Name, exitCodes[i+1])
			s.delete(pod)
		}
		stop = runControllers(t, config)
	}
	job := await(s, "work", "to complete", jobIs(batchv1.JobComplete, "CompletionsReached"))
	if job.Status.Succeeded != 4 || job.Status.Failed != 1 || job.Status.CompletionTime == nil {
		t.Errorf("status is %+v, want 4 successes and 1 failure", job.Status)
	}
}

func TestIndexedJobGivesUpOnAnIndexAndExpires(t *testing.T) {
	s := newSpace(t)
	create[*batchv1.Job](s, "work", "spec: {completions: 2, parallelism: 2, completionMode: Indexed, backoffLimitPerIndex: 1, %s}", jobTemplate)
	running := s.awaitPods(2)
	s.finish(running[0].Name, 0)
	s.finish(running[1].Name, 1)
	s.finish(s.awaitPods(1)[0].Name, 1)
	job := await(s, "work", "to fail", jobIs(batchv1.JobFailed, "FailedIndexes"))
	if job.Status.CompletedIndexes != "0" || *job.Status.FailedIndexes != "1" || job.Status.Failed != 2 {
		t.Errorf("status is %+v, want index 0 completed, and index 1 failed twice", job.Status)
	}
	edit(s, "work", func(job *batchv1.Job) { job.Spec.TTLSecondsAfterFinished = new(int32(0)) })
	awaitGone[*batchv1.Job](s, "work")
	awaitEqual(s, 0, func() int { return len(list[*corev1.Pod](s)) })
}

func TestJobSuspendsResumesAndMeetsItsDeadline(t *testing.T) {
	s := newSpace(t)
	create[*batchv1.Job](s, "work", "spec: {backoffLimit: 0, %s}", jobTemplate)
	s.awaitPods(1)
	edit(s, "work", func(job *batchv1.Job) { job.Spec.Suspend = new(true) })
	await(s, "work", "to be suspended", jobIs(batchv1.JobSuspended, "JobSuspended"))
	s.awaitPods(0)
	edit(s, "work", func(job *batchv1.Job) { job.Spec.Suspend = new(false) })
	s.awaitPods(1)
	edit(s, "work", func(job *batchv1.Job) { job.Spec.ActiveDeadlineSeconds = new(int64(1)) })
	await(s, "work", "to fail", jobIs(batchv1.JobFailed, "DeadlineExceeded"))
	s.awaitPods(0)
}

func TestCronJobMakesUpForOneMissedRun(t *testing.T) {
	s := newSpace(t)
	create[*batchv1.CronJob](s, "tick", "spec: {schedule: '@yearly', timeZone: Asia/Tokyo, successfulJobsHistoryLimit: 0, jobTemplate: {spec: {%s}}}", jobTemplate)
	editStatus(s, "tick", func(cj *batchv1.CronJob) {
		cj.Status.LastScheduleTime = new(metav1.NewTime(time.Now().AddDate(-3, 0, 0)))
	})
	await(s, "tick", "to start a Job", func(cj *batchv1.CronJob) bool { return len(cj.Status.Active) == 1 })
	s.finish(s.awaitPods(1)[0].Name, 0)
	await(s, "tick", "to see it end", func(cj *batchv1.CronJob) bool {
		return len(cj.Status.Active) == 0 && cj.Status.LastSuccessfulTime != nil
	})
	awaitEqual(s, 0, func() int { return len(list[*batchv1.Job](s)) })
}

func TestDisruptionBudgetLimitsEvictions(t *testing.T) {
	s := newSpace(t)
	create[*appsv1.Deployment](s, "web", "spec: {replicas: 3, %s}", selected("a"))
	create[*policyv1.PodDisruptionBudget](s, "web", "spec: {maxUnavailable: 1, selector: {matchLabels: {app: web}}}")
	running := s.awaitPods(3)
	await(s, "web", "to allow one", func(b *policyv1.PodDisruptionBudget) bool {
		return b.Status.DisruptionsAllowed == 1 && b.Status.ExpectedPods == 3
	})
	editStatus(s, running[0].Name, func(pod *corev1.Pod) { pod.Status.Conditions = nil })
	await(s, "web", "to allow none", func(b *policyv1.PodDisruptionBudget) bool { return b.Status.DisruptionsAllowed == 0 })
	evict := func(pod *corev1.Pod) error {
		return s.api.SubResource("eviction").Create(t.Context(), pod, &policyv1.Eviction{})
	}
	if err := evict(running[1]); !apierrors.IsTooManyRequests(err) {
		t.Errorf("evicting a second pod: got %v, want a refusal", err)
	}
	s.must(evict(running[0]))
	s.eventually(func() string { return complaint(evict(running[1])) })
}

func TestDisruptionBudgetFollowsAResizeThatChangesNoPod(t *testing.T) {
	s := newSpace(t)
	create[*corev1.ResourceQuota](s, "few", "spec: {hard: {pods: 3}}")
	s.awaitUsed("few", map[string]string{"pods": "0"})
	create[*appsv1.Deployment](s, "web", "spec: {replicas: 3, %s}", selected("a"))
	create[*policyv1.PodDisruptionBudget](s, "web", "spec: {maxUnavailable: 1, selector: {matchLabels: {app: web}}}")
	await(s, "web", "to allow one", func(b *policyv1.PodDisruptionBudget) bool { return b.Status.DisruptionsAllowed == 1 })
	for _, replicas := range []int32{4, 5} {
		edit(s, "web", func(d *appsv1.Deployment) { d.Spec.Replicas = &replicas })
		await(s, "web", "to expect more", func(b *policyv1.PodDisruptionBudget) bool {
			return b.Status.DisruptionsAllowed == 0 && b.Status.ExpectedPods == replicas
		})
	}
}

func complaint(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func TestAutoscalerKeepsBoundsAndSaysWhatItLacks(t *testing.T) {
	s := newSpace(t)
	create[*appsv1.Deployment](s, "web", "spec: {replicas: 1, %s}", selected("a"))
	create[*autoscalingv2.HorizontalPodAutoscaler](s, "web", `spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, minReplicas: 2, maxReplicas: 4,
  metrics: [{type: External, external: {metric: {name: queue}, target: {type: Value, value: 1}}}]}`)
	s.awaitPods(2)
	edit(s, "web", func(hpa *autoscalingv2.HorizontalPodAutoscaler) { hpa.Spec.MaxReplicas = 5 })
	await(s, "web", "to name the metric", func(hpa *autoscalingv2.HorizontalPodAutoscaler) bool {
		return slices.ContainsFunc(hpa.Status.Conditions, func(c autoscalingv2.HorizontalPodAutoscalerCondition) bool {
			return c.Reason == "FailedGetExternalMetric" && strings.Contains(c.Message, "queue")
		})
	})
}
