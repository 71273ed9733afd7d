package job

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

const (
	indexVariable = "JOB_COMPLETION_INDEX"
	noIndex       = -1
)

// An attempt is a pod to be made. Under backoffLimitPerIndex, it carries its index's failures so far.
type attempt struct{ Index, Failures, Ignored int }

func attemptOf(pod *corev1.Pod) attempt {
	number := func(annotation string, otherwise int) int {
		if n, err := strconv.Atoi(pod.Annotations[annotation]); err == nil && n >= 0 {
			return n
		}
		return otherwise
	}
	return attempt{
		number(batchv1.JobCompletionIndexAnnotation, noIndex),
		number(batchv1.JobIndexFailureCountAnnotation, 0), number(batchv1.JobIndexIgnoredFailureCountAnnotation, 0),
	}
}

func (a attempt) number() int { return a.Failures + a.Ignored }

func newPod(job *batchv1.Job, a attempt) *corev1.Pod {
	pod := pods.FromTemplate(&job.Spec.Template, job, kind)
	controllerutil.AddFinalizer(pod, batchv1.JobTrackingFinalizer)
	if a.Index == noIndex {
		return pod
	}
	index := strconv.Itoa(a.Index)
	pod.Spec.Hostname = job.Name + "-" + index
	pod.GenerateName = strings.TrimRight(job.Name[:min(len(job.Name), control.MaxNamePrefix-len(index)-2)], ".") + "-" + index + "-"
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, batchv1.JobCompletionIndexAnnotation, index)
	metav1.SetMetaDataLabel(&pod.ObjectMeta, batchv1.JobCompletionIndexAnnotation, index)
	if job.Spec.BackoffLimitPerIndex != nil {
		pod.Annotations[batchv1.JobIndexFailureCountAnnotation] = strconv.Itoa(a.Failures)
	}
	if a.Ignored > 0 {
		pod.Annotations[batchv1.JobIndexIgnoredFailureCountAnnotation] = strconv.Itoa(a.Ignored)
	}
	variable := corev1.EnvVar{Name: indexVariable, ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{
		FieldPath: "metadata.labels['" + batchv1.JobCompletionIndexAnnotation + "']",
	}}}
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i, c := range containers {
			if !slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == indexVariable }) {
				containers[i].Env = append(c.Env, variable)
			}
		}
	}
	return pod
}

// judge applies the failure policy to a failed pod, and says which rule matched.
func judge(policy *batchv1.PodFailurePolicy, pod *corev1.Pod) (batchv1.PodFailurePolicyAction, string) {
	for i, rule := range ptr.Deref(policy, batchv1.PodFailurePolicy{}).Rules {
		matching := fmt.Sprintf("matching %s rule at index %d", rule.Action, i)
		if rule.Name != nil {
			matching = fmt.Sprintf("matching %s rule %q", rule.Action, *rule.Name)
		}
		for _, pattern := range rule.OnPodConditions {
			if pods.Condition(pod, pattern.Type).Status == pattern.Status {
				return rule.Action, fmt.Sprintf("Pod %s/%s has condition %s %s", pod.Namespace, pod.Name, pattern.Type, matching)
			}
		}
		codes := rule.OnExitCodes
		for _, status := range slices.Concat(pod.Status.ContainerStatuses, pod.Status.InitContainerStatuses) {
			end := status.State.Terminated
			if codes != nil && end != nil && end.ExitCode != 0 && ptr.Deref(codes.ContainerName, status.Name) == status.Name &&
				slices.Contains(codes.Values, end.ExitCode) == (codes.Operator == batchv1.PodFailurePolicyOnExitCodesOpIn) {
				return rule.Action, fmt.Sprintf("Container %s for pod %s/%s failed with exit code %d %s", status.Name, pod.Namespace, pod.Name, end.ExitCode, matching)
			}
		}
	}
	return batchv1.PodFailurePolicyActionCount, ""
}
