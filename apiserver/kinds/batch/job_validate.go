package batch

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
)

const maxPolicyRules = 20

func isIndexed(spec *batchv1.JobSpec) bool {
	return ptr.Deref(spec.CompletionMode, "") == batchv1.IndexedCompletion
}

func validateJob(f check.Field, job *batchv1.Job) {
	spec := f.At("spec")
	validateJobSpec(spec, &job.Spec)
	podspec.ValidateSelected(spec, job.Spec.Selector, &job.Spec.Template)
	if completions := ptr.Deref(job.Spec.Completions, 0); isIndexed(&job.Spec) && completions > 0 {
		hostname := fmt.Sprintf("%s-%d", job.Name, completions-1)
		f.At("metadata", "name").Want(len(check.DNSLabel(hostname)) == 0, job.Name, "would give a pod the invalid host name "+hostname)
	}
	if *job.Spec.ManualSelector {
		return
	}
	generated := generatedLabels(job)
	for key, want := range generated {
		spec.At("template", "metadata", "labels").Key(key).Want(job.Spec.Template.Labels[key] == want, job.Spec.Template.Labels, "must be '"+want+"'")
	}
	if selector, err := metav1.LabelSelectorAsSelector(job.Spec.Selector); err == nil {
		spec.At("selector").Want(selector.Matches(labels.Set(generated)), job.Spec.Selector, "`selector` not auto-generated")
	}
}

func validateJobSpec(f check.Field, spec *batchv1.JobSpec) {
	for name, count := range map[string]*int32{
		"parallelism": spec.Parallelism, "completions": spec.Completions, "backoffLimit": spec.BackoffLimit,
		"ttlSecondsAfterFinished": spec.TTLSecondsAfterFinished, "backoffLimitPerIndex": spec.BackoffLimitPerIndex, "maxFailedIndexes": spec.MaxFailedIndexes,
	} {
		f.At(name).AtLeast(count, 0)
	}
	f.At("activeDeadlineSeconds").AtLeast(spec.ActiveDeadlineSeconds, 0)
	f.At("completionMode").OptionalEnum(spec.CompletionMode, batchv1.NonIndexedCompletion, batchv1.IndexedCompletion)
	f.At("podReplacementPolicy").OptionalEnum(spec.PodReplacementPolicy, batchv1.Failed, batchv1.TerminatingOrFailed)
	if spec.ManagedBy != nil {
		f.Add(validation.IsDomainPrefixedPath(f.At("managedBy").Path(), *spec.ManagedBy)...)
		f.At("managedBy").MaxBytes(len(*spec.ManagedBy), 63)
	}
	f.At("scheduling").Forbid(spec.Scheduling != nil, "scheduling pods as a group is not supported")
	validateIndexing(f, spec)

	podspec.ValidateTemplate(f.At("template"), &spec.Template)
	restart := f.At("template", "spec", "restartPolicy")
	if policy := spec.Template.Spec.RestartPolicy; policy == corev1.RestartPolicyAlways {
		restart.Missing(`valid values: "OnFailure", "Never"`)
	} else if spec.PodFailurePolicy != nil {
		restart.Want(policy == corev1.RestartPolicyNever, policy, `only "Never" is supported when podFailurePolicy is specified`)
	}
	if spec.PodFailurePolicy != nil {
		f.At("podReplacementPolicy").OptionalEnum(spec.PodReplacementPolicy, batchv1.Failed)
		rules := f.At("podFailurePolicy", "rules")
		rules.MaxItems(len(spec.PodFailurePolicy.Rules), maxPolicyRules)
		names := sets.New[string]()
		rules.Each(spec.PodFailurePolicy.Rules, func(f check.Field, rule *batchv1.PodFailurePolicyRule) {
			validateFailureRule(f, rule, spec)
			if rule.Name != nil {
				f.At("name").Required(*rule.Name, check.DNSLabel)
				f.At("name").Unique(names, *rule.Name)
			}
		})
	}
}

func validateIndexing(f check.Field, spec *batchv1.JobSpec) {
	if spec.MaxFailedIndexes != nil {
		f.At("backoffLimitPerIndex").Require(spec.BackoffLimitPerIndex != nil)
	}
	if !isIndexed(spec) {
		const detail = "requires indexed completion mode"
		f.At("backoffLimitPerIndex").Want(spec.BackoffLimitPerIndex == nil, spec.BackoffLimitPerIndex, detail)
		f.At("maxFailedIndexes").Want(spec.MaxFailedIndexes == nil, spec.MaxFailedIndexes, detail)
		f.At("successPolicy").Want(spec.SuccessPolicy == nil, spec.SuccessPolicy, detail)
		return
	}
	f.At("parallelism").Between(spec.Parallelism, 0, 100_000)
	if !f.At("completions").Require(spec.Completions != nil) {
		return
	}
	f.At("maxFailedIndexes").Between(spec.MaxFailedIndexes, 0, *spec.Completions)
	if spec.SuccessPolicy == nil {
		return
	}
	f = f.At("successPolicy", "rules")
	f.Require(len(spec.SuccessPolicy.Rules) > 0)
	f.MaxItems(len(spec.SuccessPolicy.Rules), maxPolicyRules)
	f.Each(spec.SuccessPolicy.Rules, func(f check.Field, rule *batchv1.SuccessPolicyRule) {
		f.Require(rule.SucceededCount != nil || rule.SucceededIndexes != nil)
		most := *spec.Completions
		if rule.SucceededIndexes != nil {
			var err error
			if most, err = countIndexes(*rule.SucceededIndexes, *spec.Completions); err != nil {
				f.At("succeededIndexes").Invalid(*rule.SucceededIndexes, err.Error())
				return
			}
		}
		f.At("succeededCount").Between(rule.SucceededCount, 0, most)
	})
}

// countIndexes reads a list such as "1,3-5" whose numbers rise and stay below limit.
func countIndexes(list string, limit int32) (int32, error) {
	var count, next uint64
	for part := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 31)
		last, lastErr := strconv.ParseUint(to, 10, 31)
		switch {
		case firstErr != nil || lastErr != nil:
			return 0, fmt.Errorf("%q is neither an index nor a range", part)
		case first < next || last < first || (isRange && last == first):
			return 0, errors.New("indexes must be in rising order")
		case int64(last) >= int64(limit):
			return 0, fmt.Errorf("index %d is not below completions", last)
		}
		count, next = count+last-first+1, last+1
	}
	return int32(count), nil
}

func validateFailureRule(f check.Field, rule *batchv1.PodFailurePolicyRule, spec *batchv1.JobSpec) {
	f.At("action").RequiredEnum(rule.Action, batchv1.PodFailurePolicyActionCount, batchv1.PodFailurePolicyActionFailIndex,
		batchv1.PodFailurePolicyActionFailJob, batchv1.PodFailurePolicyActionIgnore)
	f.At("action").Want(rule.Action != batchv1.PodFailurePolicyActionFailIndex || spec.BackoffLimitPerIndex != nil, rule.Action, "requires the backoffLimitPerIndex to be set")
	f.Want((rule.OnExitCodes != nil) != (len(rule.OnPodConditions) > 0), "", "must specify exactly one of onExitCodes and onPodConditions")
	f.At("onPodConditions").Each(rule.OnPodConditions, func(f check.Field, pattern *batchv1.PodFailurePolicyOnPodConditionsPattern) {
		f.At("type").Is(string(pattern.Type), check.LabelKey)
		f.At("status").Enum(pattern.Status, corev1.ConditionTrue, corev1.ConditionFalse, corev1.ConditionUnknown)
	})
	codes := rule.OnExitCodes
	if codes == nil {
		return
	}
	f = f.At("onExitCodes")
	f.At("operator").RequiredEnum(codes.Operator, batchv1.PodFailurePolicyOnExitCodesOpIn, batchv1.PodFailurePolicyOnExitCodesOpNotIn)
	if name := codes.ContainerName; name != nil {
		known := slices.ContainsFunc(slices.Collect(podspec.Containers(&spec.Template.Spec)), func(c *corev1.Container) bool { return c.Name == *name })
		f.At("containerName").Want(known, *name, "must be one of the container or initContainer names in the pod template")
	}
	f.At("values").Want(len(codes.Values) > 0 && slices.IsSorted(codes.Values), codes.Values, "must be an ordered list of at least one value")
	for i, code := range codes.Values {
		f.At("values").Index(i).Want(code != 0 || codes.Operator != batchv1.PodFailurePolicyOnExitCodesOpIn, code, "must not be 0 for the In operator")
		if i > 0 && code == codes.Values[i-1] {
			f.At("values").Index(i).Duplicate(code)
		}
	}
}

func validateJobUpdate(f check.Field, job, old *batchv1.Job) {
	f = f.At("spec")
	spec, before := &job.Spec, old.Spec.DeepCopy()
	if elastic := isIndexed(spec) && ptr.Equal(spec.Completions, spec.Parallelism); !elastic {
		f.At("completions").Immutable(spec.Completions, before.Completions)
	}
	// Queueing systems place and size a Job while it is suspended.
	if *before.Suspend && old.Status.Active == 0 {
		from, into := &spec.Template, &before.Template
		into.Labels, into.Annotations = from.Labels, from.Annotations
		into.Spec.NodeSelector, into.Spec.Tolerations = from.Spec.NodeSelector, from.Spec.Tolerations
		into.Spec.Affinity, into.Spec.SchedulingGates = from.Spec.Affinity, from.Spec.SchedulingGates
	}
	f.At("template").Immutable(spec.Template, before.Template)
	f.At("selector").Immutable(spec.Selector, before.Selector)
	f.At("completionMode").Immutable(spec.CompletionMode, before.CompletionMode)
	f.At("podFailurePolicy").Immutable(spec.PodFailurePolicy, before.PodFailurePolicy)
	f.At("successPolicy").Immutable(spec.SuccessPolicy, before.SuccessPolicy)
	f.At("backoffLimitPerIndex").Immutable(spec.BackoffLimitPerIndex, before.BackoffLimitPerIndex)
	f.At("managedBy").Immutable(spec.ManagedBy, before.ManagedBy)
}
