package core

import (
	"maps"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var podTemplateKind = registry.Kind[*corev1.PodTemplate]{
	Resource:      "podtemplates",
	Generation:    true,
	ReturnDeleted: true,
	Default:       func(t *corev1.PodTemplate) { podspec.Default(&t.Template.Spec) },
	Validate:      func(f check.Field, t *corev1.PodTemplate) { podspec.ValidateTemplate(f.At("template"), &t.Template) },
	Row: func(t *corev1.PodTemplate) table.Row {
		podLabels := metav1.FormatLabelSelector(&metav1.LabelSelector{MatchLabels: t.Template.Labels})
		return table.Row{table.Name(t), podspec.ContainersCell(&t.Template), podspec.ImagesCell(&t.Template), table.Text("Pod Labels", podLabels)}
	},
}

var replicationControllerKind = registry.Kind[*corev1.ReplicationController]{
	Resource:        "replicationcontrollers",
	ShortNames:      []string{"rc"},
	Categories:      registry.InAll,
	Generation:      true,
	OrphanByDefault: true,
	Default: func(rc *corev1.ReplicationController) {
		registry.DefaultPtr(&rc.Spec.Replicas, 1)
		template := rc.Spec.Template
		if template == nil {
			return
		}
		podspec.Default(&template.Spec)
		if len(rc.Spec.Selector) == 0 {
			rc.Spec.Selector = maps.Clone(template.Labels)
		}
		if len(rc.Labels) == 0 {
			rc.Labels = maps.Clone(template.Labels)
		}
	},
	Validate: func(f check.Field, rc *corev1.ReplicationController) {
		f = f.At("spec")
		f.At("replicas").AtLeast(rc.Spec.Replicas, 0)
		f.At("minReadySeconds").AtLeast(&rc.Spec.MinReadySeconds, 0)
		if f.At("template").Require(rc.Spec.Template != nil) {
			podspec.ValidateLongRunning(f, selectorOf(rc), rc.Spec.Template)
		}
	},
	Scale: func(rc *corev1.ReplicationController) registry.Scale {
		return registry.Scale{Desired: rc.Spec.Replicas, Current: rc.Status.Replicas, Selector: selectorOf(rc)}
	},
	Fields: func(rc *corev1.ReplicationController) fields.Set {
		return fields.Set{"status.replicas": strconv.Itoa(int(rc.Status.Replicas))}
	},
	Row: func(rc *corev1.ReplicationController) table.Row {
		template := ptr.Deref(rc.Spec.Template, corev1.PodTemplateSpec{})
		return append(table.Row{
			table.Name(rc), table.Number("Desired", ptr.Deref(rc.Spec.Replicas, 0)), table.Number("Current", rc.Status.Replicas),
			table.Number("Ready", rc.Status.ReadyReplicas), table.Age(rc),
		}, podspec.WideCells(&template, selectorOf(rc))...)
	},
}

func selectorOf(rc *corev1.ReplicationController) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: rc.Spec.Selector}
}
