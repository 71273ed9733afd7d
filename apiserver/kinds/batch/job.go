// Package batch declares the kinds of the batch API group.
package batch

import (
	"context"
	"math"
	"strconv"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group.
func Install(r *registry.Registry) {
	v := r.AddVersion(batchv1.SchemeGroupVersion, batchv1.AddToScheme)
	registry.Add(v, jobKind)
	registry.Add(v, cronJobKind)
}

var jobKind = registry.Kind[*batchv1.Job]{
	Resource:        "jobs",
	Categories:      registry.InAll,
	Generation:      true,
	OrphanByDefault: true,
	Default:         defaultJob,
	PrepareCreate:   generateSelector,
	Validate:        validateJob,
	ValidateUpdate:  validateJobUpdate,
	Fields: func(job *batchv1.Job) fields.Set {
		return fields.Set{"status.successful": strconv.Itoa(int(job.Status.Succeeded))}
	},
	Row: jobRow,
}

func defaultJob(job *batchv1.Job) {
	spec := &job.Spec
	if spec.Parallelism == nil {
		registry.DefaultPtr(&spec.Completions, 1)
	}
	registry.DefaultPtr(&spec.Parallelism, 1)
	if spec.BackoffLimitPerIndex != nil {
		registry.DefaultPtr(&spec.BackoffLimit, math.MaxInt32)
	}
	registry.DefaultPtr(&spec.BackoffLimit, 6)
	registry.DefaultPtr(&spec.CompletionMode, batchv1.NonIndexedCompletion)
	registry.DefaultPtr(&spec.Suspend, false)
	registry.DefaultPtr(&spec.ManualSelector, false)
	if spec.PodFailurePolicy != nil {
		registry.DefaultPtr(&spec.PodReplacementPolicy, batchv1.Failed)
	}
	registry.DefaultPtr(&spec.PodReplacementPolicy, batchv1.TerminatingOrFailed)
	if len(job.Labels) == 0 {
		// The map is shared so that the Job also gets the labels that are generated for its pods.
		job.Labels = spec.Template.Labels
	}
	defaultJobTemplate(spec)
}

// defaultJobTemplate is the part of a Job's defaults that a CronJob's template gets too.
func defaultJobTemplate(spec *batchv1.JobSpec) {
	podspec.Default(&spec.Template.Spec)
	if spec.PodFailurePolicy == nil {
		return
	}
	for _, rule := range spec.PodFailurePolicy.Rules {
		for i := range rule.OnPodConditions {
			registry.Default(&rule.OnPodConditions[i].Status, corev1.ConditionTrue)
		}
	}
}

// generatedLabels tie pods to one Job, also when another of the same name came before it.
func generatedLabels(job *batchv1.Job) map[string]string {
	return map[string]string{
		batchv1.JobNameLabel: job.Name, "job-name": job.Name,
		batchv1.ControllerUidLabel: string(job.UID), "controller-uid": string(job.UID),
	}
}

func generateSelector(_ context.Context, job *batchv1.Job) {
	if *job.Spec.ManualSelector {
		return
	}
	template := &job.Spec.Template
	for key, value := range generatedLabels(job) {
		if !metav1.HasLabel(template.ObjectMeta, key) {
			metav1.SetMetaDataLabel(&template.ObjectMeta, key, value)
		}
	}
	registry.DefaultPtr(&job.Spec.Selector, metav1.LabelSelector{})
	if _, set := job.Spec.Selector.MatchLabels[batchv1.ControllerUidLabel]; !set {
		metav1.AddLabelToSelector(job.Spec.Selector, batchv1.ControllerUidLabel, string(job.UID))
	}
}

func jobRow(job *batchv1.Job) table.Row {
	completions := strconv.Itoa(int(ptr.Deref(job.Spec.Completions, 1)))
	if parallelism := ptr.Deref(job.Spec.Parallelism, 0); job.Spec.Completions == nil && parallelism > 1 {
		completions += " of " + strconv.Itoa(int(parallelism))
	}
	var took string
	if start := job.Status.StartTime; start != nil {
		took = duration.HumanDuration(ptr.Deref(job.Status.CompletionTime, metav1.NewTime(time.Now())).Sub(start.Time))
	}
	return append(table.Row{
		table.Name(job), table.Text("Status", jobSummary(job)), table.Textf("Completions", "%d/%s", job.Status.Succeeded, completions),
		table.Text("Duration", took), table.Age(job),
	}, podspec.WideCells(&job.Spec.Template, job.Spec.Selector)...)
}

func jobSummary(job *batchv1.Job) batchv1.JobConditionType {
	const terminating = "Terminating"
	holds := map[batchv1.JobConditionType]bool{terminating: job.DeletionTimestamp != nil}
	for _, condition := range job.Status.Conditions {
		holds[condition.Type] = condition.Status == corev1.ConditionTrue
	}
	for _, state := range []batchv1.JobConditionType{batchv1.JobComplete, batchv1.JobFailed, terminating, batchv1.JobSuspended, batchv1.JobFailureTarget, batchv1.JobSuccessCriteriaMet} {
		if holds[state] {
			return state
		}
	}
	return "Running"
}
