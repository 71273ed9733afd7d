package podspec

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/table"
)

// ValidateSelected checks that the selector in a workload's spec selects the pods of its template.
func ValidateSelected(spec check.Field, selector *metav1.LabelSelector, template *corev1.PodTemplateSpec) {
	spec.At("selector").Require(selector != nil)
	spec.At("selector").Selector(selector)
	if parsed, err := metav1.LabelSelectorAsSelector(selector); err == nil {
		spec.At("template", "metadata", "labels").Want(parsed.Matches(labels.Set(template.Labels)), template.Labels, "`selector` does not match template `labels`")
	}
}

// ValidateLongRunning checks the selector and template of a workload whose pods are meant never to end.
func ValidateLongRunning(spec check.Field, selector *metav1.LabelSelector, template *corev1.PodTemplateSpec) {
	ValidateSelected(spec, selector, template)
	if selector != nil {
		spec.At("selector").Want(len(selector.MatchLabels)+len(selector.MatchExpressions) > 0, selector, "an empty selector would select every pod")
	}
	f := spec.At("template")
	ValidateTemplate(f, template)
	f.At("spec", "restartPolicy").Enum(template.Spec.RestartPolicy, corev1.RestartPolicyAlways)
	f.At("spec", "activeDeadlineSeconds").Forbid(template.Spec.ActiveDeadlineSeconds != nil, "is not supported for pods that are restarted for ever")
}

// ContainersCell is the column with the names of a template's containers.
func ContainersCell(template *corev1.PodTemplateSpec) table.Cell {
	return containerCell("Containers", template, func(c corev1.Container) string { return c.Name })
}

// ImagesCell is the column with the images of a template's containers.
func ImagesCell(template *corev1.PodTemplateSpec) table.Cell {
	return containerCell("Images", template, func(c corev1.Container) string { return c.Image })
}

func containerCell(name string, template *corev1.PodTemplateSpec, value func(corev1.Container) string) table.Cell {
	var values []string
	for _, c := range template.Spec.Containers {
		values = append(values, value(c))
	}
	return table.List(name, values)
}

// WideCells are the columns that -o wide adds for a workload.
func WideCells(template *corev1.PodTemplateSpec, selector *metav1.LabelSelector) table.Row {
	return table.Row{ContainersCell(template).Wide(), ImagesCell(template).Wide(), table.Text("Selector", metav1.FormatLabelSelector(selector)).Wide()}
}
