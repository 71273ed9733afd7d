package apps

import (
	"maps"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var deploymentKind = registry.Kind[*appsv1.Deployment]{
	Resource:   "deployments",
	ShortNames: []string{"deploy"},
	Categories: registry.InAll,
	Generation: true,
	Default: func(d *appsv1.Deployment) {
		spec := &d.Spec
		registry.DefaultPtr(&spec.Replicas, 1)
		registry.DefaultPtr(&spec.RevisionHistoryLimit, defaultHistory)
		registry.DefaultPtr(&spec.ProgressDeadlineSeconds, 600)
		registry.Default(&spec.Strategy.Type, appsv1.RollingUpdateDeploymentStrategyType)
		if spec.Strategy.Type == appsv1.RollingUpdateDeploymentStrategyType {
			registry.DefaultPtr(&spec.Strategy.RollingUpdate, appsv1.RollingUpdateDeployment{})
			registry.DefaultPtr(&spec.Strategy.RollingUpdate.MaxSurge, intstr.FromString("25%"))
			registry.DefaultPtr(&spec.Strategy.RollingUpdate.MaxUnavailable, intstr.FromString("25%"))
		}
		podspec.Default(&spec.Template.Spec)
	},
	// Annotations are copied to ReplicaSets, so a change of them is one that the controller must observe.
	PrepareUpdate: func(d, old *appsv1.Deployment) {
		if !maps.Equal(d.Annotations, old.Annotations) {
			d.Generation = old.Generation + 1
		}
	},
	Validate: validateDeployment,
	ValidateUpdate: func(f check.Field, d, old *appsv1.Deployment) {
		f.At("spec", "selector").Immutable(d.Spec.Selector, old.Spec.Selector)
	},
	ValidateStatus: func(f check.Field, d, _ *appsv1.Deployment) {
		validateCounts(f.At("status"), d.Status.Replicas, d.Status.ReadyReplicas, d.Status.AvailableReplicas)
	},
	Scale: func(d *appsv1.Deployment) registry.Scale {
		return registry.Scale{Desired: d.Spec.Replicas, Current: d.Status.Replicas, Selector: d.Spec.Selector}
	},
	Row: func(d *appsv1.Deployment) table.Row {
		return append(table.Row{
			table.Name(d), table.Textf("Ready", "%d/%d", d.Status.ReadyReplicas, ptr.Deref(d.Spec.Replicas, 0)),
			table.Number("Up-to-date", d.Status.UpdatedReplicas), table.Number("Available", d.Status.AvailableReplicas), table.Age(d),
		}, podspec.WideCells(&d.Spec.Template, d.Spec.Selector)...)
	},
}

func validateDeployment(f check.Field, d *appsv1.Deployment) {
	f = f.At("spec")
	spec := &d.Spec
	podspec.ValidateLongRunning(f, spec.Selector, &spec.Template)
	f.At("replicas").AtLeast(spec.Replicas, 0)
	f.At("minReadySeconds").AtLeast(&spec.MinReadySeconds, 0)
	f.At("revisionHistoryLimit").AtLeast(spec.RevisionHistoryLimit, 0)
	f.At("progressDeadlineSeconds").Want(*spec.ProgressDeadlineSeconds > spec.MinReadySeconds, spec.ProgressDeadlineSeconds, "must be greater than minReadySeconds")
	f.At("scheduling").Forbid(spec.Scheduling != nil, "scheduling pods as a group is not supported")

	f.At("strategy").Enum(spec.Strategy.Type, appsv1.RecreateDeploymentStrategyType, appsv1.RollingUpdateDeploymentStrategyType)
	f = f.At("strategy", "rollingUpdate")
	switch rolling := spec.Strategy.RollingUpdate; spec.Strategy.Type {
	case appsv1.RecreateDeploymentStrategyType:
		f.Forbid(rolling != nil, "may not be specified when strategy `type` is 'Recreate'")
	case appsv1.RollingUpdateDeploymentStrategyType:
		unavailable, surge := f.At("maxUnavailable").Share(rolling.MaxUnavailable), f.At("maxSurge").CountOrPercent(rolling.MaxSurge)
		f.At("maxUnavailable").Want(unavailable != 0 || surge != 0, rolling.MaxUnavailable, "may not be 0 when `maxSurge` is 0")
	}
}
