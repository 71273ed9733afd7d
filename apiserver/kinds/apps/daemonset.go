package apps

import (
	"context"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var daemonSetKind = registry.Kind[*appsv1.DaemonSet]{
	Resource:   "daemonsets",
	ShortNames: []string{"ds"},
	Categories: registry.InAll,
	Generation: true,
	Default: func(ds *appsv1.DaemonSet) {
		strategy := &ds.Spec.UpdateStrategy
		registry.DefaultPtr(&ds.Spec.RevisionHistoryLimit, defaultHistory)
		registry.Default(&strategy.Type, appsv1.RollingUpdateDaemonSetStrategyType)
		if strategy.Type == appsv1.RollingUpdateDaemonSetStrategyType {
			registry.DefaultPtr(&strategy.RollingUpdate, appsv1.RollingUpdateDaemonSet{})
			registry.DefaultPtr(&strategy.RollingUpdate.MaxUnavailable, intstr.FromInt32(1))
			registry.DefaultPtr(&strategy.RollingUpdate.MaxSurge, intstr.FromInt32(0))
		}
		podspec.Default(&ds.Spec.Template.Spec)
	},
	PrepareCreate: func(_ context.Context, ds *appsv1.DaemonSet) {
		setTemplateGeneration(ds, max(templateGeneration(ds), 1))
	},
	PrepareUpdate: func(ds, old *appsv1.DaemonSet) {
		generation := templateGeneration(old)
		if !equality.Semantic.DeepEqual(ds.Spec.Template, old.Spec.Template) {
			generation++
		}
		setTemplateGeneration(ds, generation)
	},
	Validate: validateDaemonSet,
	ValidateUpdate: func(f check.Field, ds, old *appsv1.DaemonSet) {
		f.At("spec", "selector").Immutable(ds.Spec.Selector, old.Spec.Selector)
	},
	Row: func(ds *appsv1.DaemonSet) table.Row {
		s := ds.Status
		return append(table.Row{
			table.Name(ds), table.Number("Desired", s.DesiredNumberScheduled), table.Number("Current", s.CurrentNumberScheduled),
			table.Number("Ready", s.NumberReady), table.Number("Up-to-date", s.UpdatedNumberScheduled), table.Number("Available", s.NumberAvailable),
			table.Text("Node Selector", labels.FormatLabels(ds.Spec.Template.Spec.NodeSelector)), table.Age(ds),
		}, podspec.WideCells(&ds.Spec.Template, ds.Spec.Selector)...)
	},
}

// templateGeneration counts the changes of a DaemonSet's template. It is zero if the annotation is not a number.
func templateGeneration(ds *appsv1.DaemonSet) int {
	generation, _ := strconv.Atoi(ds.Annotations[appsv1.DeprecatedTemplateGeneration])
	return generation
}

func setTemplateGeneration(ds *appsv1.DaemonSet, generation int) {
	metav1.SetMetaDataAnnotation(&ds.ObjectMeta, appsv1.DeprecatedTemplateGeneration, strconv.Itoa(generation))
}

func validateDaemonSet(f check.Field, ds *appsv1.DaemonSet) {
	f = f.At("spec")
	podspec.ValidateLongRunning(f, ds.Spec.Selector, &ds.Spec.Template)
	f.At("minReadySeconds").AtLeast(&ds.Spec.MinReadySeconds, 0)
	f.At("revisionHistoryLimit").AtLeast(ds.Spec.RevisionHistoryLimit, 0)

	strategy := ds.Spec.UpdateStrategy
	f.At("updateStrategy").Enum(strategy.Type, appsv1.OnDeleteDaemonSetStrategyType, appsv1.RollingUpdateDaemonSetStrategyType)
	if strategy.Type != appsv1.RollingUpdateDaemonSetStrategyType {
		return
	}
	f = f.At("updateStrategy", "rollingUpdate")
	unavailable, surge := f.At("maxUnavailable").Share(strategy.RollingUpdate.MaxUnavailable), f.At("maxSurge").Share(strategy.RollingUpdate.MaxSurge)
	f.At("maxSurge").Want(unavailable == 0 || surge == 0, strategy.RollingUpdate.MaxSurge, "may not be set when maxUnavailable is non-zero")
	if unavailable == 0 && surge == 0 {
		f.At("maxUnavailable").Missing("cannot be 0 when maxSurge is 0")
	}
}
