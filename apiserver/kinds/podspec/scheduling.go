package podspec

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"wherry.dev/wherry/apiserver/check"
)

func validateScheduling(f check.Field, spec *corev1.PodSpec) {
	f.At("nodeName").Optional(spec.NodeName, check.Subdomain)
	f.At("nodeSelector").Labels(spec.NodeSelector)
	f.At("priorityClassName").Optional(spec.PriorityClassName, check.Subdomain)
	f.At("preemptionPolicy").OptionalEnum(spec.PreemptionPolicy, corev1.PreemptLowerPriority, corev1.PreemptNever)
	f.At("tolerations").Each(spec.Tolerations, ValidateToleration)
	validateSpread(f.At("topologySpreadConstraints"), spec.TopologySpreadConstraints)
	gates := sets.New[string]()
	f.At("schedulingGates").Each(spec.SchedulingGates, func(f check.Field, gate *corev1.PodSchedulingGate) {
		f.Is(gate.Name, check.LabelKey)
		f.Unique(gates, gate.Name)
	})
	if spec.Affinity == nil {
		return
	}
	f = f.At("affinity")
	f.At("nodeAffinity").IfSet(spec.Affinity.NodeAffinity, validateNodeAffinity)
	f.At("podAffinity").IfSet(spec.Affinity.PodAffinity, validatePodAffinity)
	f.At("podAntiAffinity").IfSet((*corev1.PodAffinity)(spec.Affinity.PodAntiAffinity), validatePodAffinity)
}

// ValidateTaintEffect checks the effect of a taint or a toleration.
func ValidateTaintEffect(f check.Field, effect corev1.TaintEffect) {
	f.RequiredEnum(effect, corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute)
}

// ValidateToleration checks one toleration.
func ValidateToleration(f check.Field, t *corev1.Toleration) {
	f.At("key").Optional(t.Key, check.LabelKey)
	operator := f.At("operator")
	operator.Want(t.Key != "" || t.Operator == corev1.TolerationOpExists, t.Operator, "operator must be Exists when `key` is empty")
	switch t.Operator {
	case corev1.TolerationOpEqual, "":
		operator.Is(t.Value, check.LabelValue)
	case corev1.TolerationOpExists:
		operator.Want(t.Value == "", t.Value, "value must be empty when `operator` is 'Exists'")
	default:
		operator.Enum(t.Operator, corev1.TolerationOpEqual, corev1.TolerationOpExists)
	}
	if t.Effect != "" {
		ValidateTaintEffect(f.At("effect"), t.Effect)
	}
	f.At("effect").Want(t.TolerationSeconds == nil || t.Effect == corev1.TaintEffectNoExecute, t.Effect, "effect must be 'NoExecute' when `tolerationSeconds` is set")
}

const (
	requiredTerms  = "requiredDuringSchedulingIgnoredDuringExecution"
	preferredTerms = "preferredDuringSchedulingIgnoredDuringExecution"
)

func validateNodeAffinity(f check.Field, affinity *corev1.NodeAffinity) {
	f.At(requiredTerms).IfSet(affinity.RequiredDuringSchedulingIgnoredDuringExecution, ValidateNodeSelector)
	f.At(preferredTerms).Each(affinity.PreferredDuringSchedulingIgnoredDuringExecution, func(f check.Field, term *corev1.PreferredSchedulingTerm) {
		f.At("weight").Between(&term.Weight, 1, 100)
		validateNodeTerm(f.At("preference"), &term.Preference)
	})
}

// ValidateNodeSelector checks the terms by which a pod or a volume chooses nodes.
func ValidateNodeSelector(f check.Field, selector *corev1.NodeSelector) {
	f.At("nodeSelectorTerms").Require(len(selector.NodeSelectorTerms) > 0)
	f.At("nodeSelectorTerms").Each(selector.NodeSelectorTerms, func(f check.Field, term *corev1.NodeSelectorTerm) {
		validateNodeTerm(f, term)
		f.At("matchExpressions").Each(term.MatchExpressions, func(f check.Field, r *corev1.NodeSelectorRequirement) { f.At("values").All(r.Values, check.LabelValue) })
	})
}

func validateNodeTerm(f check.Field, term *corev1.NodeSelectorTerm) {
	f.At("matchExpressions").Each(term.MatchExpressions, func(f check.Field, r *corev1.NodeSelectorRequirement) {
		f.At("key").Is(r.Key, check.LabelKey)
		switch r.Operator {
		case corev1.NodeSelectorOpIn, corev1.NodeSelectorOpNotIn:
			f.At("values").Require(len(r.Values) > 0)
		case corev1.NodeSelectorOpExists, corev1.NodeSelectorOpDoesNotExist:
			f.At("values").Forbid(len(r.Values) > 0, "may not be specified when `operator` is 'Exists' or 'DoesNotExist'")
		case corev1.NodeSelectorOpGt, corev1.NodeSelectorOpLt:
			f.At("values").Require(len(r.Values) == 1)
		default:
			f.At("operator").Invalid(r.Operator, "not a valid selector operator")
		}
	})
	f.At("matchFields").Each(term.MatchFields, func(f check.Field, r *corev1.NodeSelectorRequirement) {
		f.At("key").Want(r.Key == metav1.ObjectNameField, r.Key, "not a valid field selector key")
		if f.At("operator").Want(r.Operator == corev1.NodeSelectorOpIn || r.Operator == corev1.NodeSelectorOpNotIn, r.Operator, "not a valid selector operator") {
			f.At("values").Require(len(r.Values) == 1)
		}
		f.At("values").All(r.Values, check.Subdomain)
	})
}

func validatePodAffinity(f check.Field, affinity *corev1.PodAffinity) {
	f.At(requiredTerms).Each(affinity.RequiredDuringSchedulingIgnoredDuringExecution, validatePodTerm)
	f.At(preferredTerms).Each(affinity.PreferredDuringSchedulingIgnoredDuringExecution, func(f check.Field, term *corev1.WeightedPodAffinityTerm) {
		f.At("weight").Between(&term.Weight, 1, 100)
		validatePodTerm(f.At("podAffinityTerm"), &term.PodAffinityTerm)
	})
}

func validatePodTerm(f check.Field, term *corev1.PodAffinityTerm) {
	f.At("labelSelector").Selector(term.LabelSelector)
	f.At("namespaceSelector").Selector(term.NamespaceSelector)
	for _, namespace := range term.Namespaces {
		f.At("namespace").Is(namespace, check.DNSLabel)
	}
	f.At("topologyKey").Required(term.TopologyKey, check.LabelKey)
	validateLabelKeys(f.At("matchLabelKeys"), term.MatchLabelKeys, term.LabelSelector)
	validateLabelKeys(f.At("mismatchLabelKeys"), term.MismatchLabelKeys, term.LabelSelector)
}

func validateLabelKeys(f check.Field, keys []string, selector *metav1.LabelSelector) {
	f.Forbid(len(keys) > 0 && selector == nil, "must not be specified when labelSelector is not set")
	f.All(keys, check.LabelKey)
	f.Distinct(keys)
}

func validateSpread(f check.Field, constraints []corev1.TopologySpreadConstraint) {
	seen := sets.New[string]()
	f.Each(constraints, func(f check.Field, c *corev1.TopologySpreadConstraint) {
		f.At("maxSkew").AtLeast(&c.MaxSkew, 1)
		f.At("topologyKey").Require(c.TopologyKey != "")
		f.At("whenUnsatisfiable").Enum(c.WhenUnsatisfiable, corev1.DoNotSchedule, corev1.ScheduleAnyway)
		f.At("{topologyKey, whenUnsatisfiable}").Unique(seen, fmt.Sprintf("{%s, %s}", c.TopologyKey, c.WhenUnsatisfiable))
		f.At("minDomains").AtLeast(c.MinDomains, 1)
		f.At("minDomains").Want(c.MinDomains == nil || c.WhenUnsatisfiable == corev1.DoNotSchedule, c.MinDomains, "can only be used with whenUnsatisfiable=DoNotSchedule")
		f.At("nodeAffinityPolicy").OptionalEnum(c.NodeAffinityPolicy, corev1.NodeInclusionPolicyHonor, corev1.NodeInclusionPolicyIgnore)
		f.At("nodeTaintsPolicy").OptionalEnum(c.NodeTaintsPolicy, corev1.NodeInclusionPolicyHonor, corev1.NodeInclusionPolicyIgnore)
		f.At("labelSelector").Selector(c.LabelSelector)
		validateLabelKeys(f.At("matchLabelKeys"), c.MatchLabelKeys, c.LabelSelector)
	})
}

// ResolveLabelKeys writes the values that a new pod has for matchLabelKeys and mismatchLabelKeys into
// the selectors beside them, so that a later change of its labels does not change their meaning.
func ResolveLabelKeys(pod *corev1.Pod) {
	resolve := func(selector *metav1.LabelSelector, keys []string, operator metav1.LabelSelectorOperator) {
		for _, key := range keys {
			if value, ok := pod.Labels[key]; ok && selector != nil {
				selector.MatchExpressions = append(selector.MatchExpressions, metav1.LabelSelectorRequirement{Key: key, Operator: operator, Values: []string{value}})
			}
		}
	}
	for _, c := range pod.Spec.TopologySpreadConstraints {
		resolve(c.LabelSelector, c.MatchLabelKeys, metav1.LabelSelectorOpIn)
	}
	if pod.Spec.Affinity == nil {
		return
	}
	resolveTerm := func(term corev1.PodAffinityTerm) {
		resolve(term.LabelSelector, term.MatchLabelKeys, metav1.LabelSelectorOpIn)
		resolve(term.LabelSelector, term.MismatchLabelKeys, metav1.LabelSelectorOpNotIn)
	}
	for _, affinity := range []*corev1.PodAffinity{pod.Spec.Affinity.PodAffinity, (*corev1.PodAffinity)(pod.Spec.Affinity.PodAntiAffinity)} {
		if affinity == nil {
			continue
		}
		for _, term := range affinity.RequiredDuringSchedulingIgnoredDuringExecution {
			resolveTerm(term)
		}
		for _, weighted := range affinity.PreferredDuringSchedulingIgnoredDuringExecution {
			resolveTerm(weighted.PodAffinityTerm)
		}
	}
}
