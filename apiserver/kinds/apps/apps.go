// Package apps declares the kinds of the apps API group.
package apps

import (
	"strings"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

const defaultHistory = 10

// Install declares the group.
func Install(r *registry.Registry) {
	v := r.AddVersion(appsv1.SchemeGroupVersion, appsv1.AddToScheme)
	registry.Add(v, deploymentKind)
	registry.Add(v, replicaSetKind)
	registry.Add(v, statefulSetKind)
	registry.Add(v, daemonSetKind)
	registry.Add(v, revisionKind)
}

var replicaSetKind = registry.Kind[*appsv1.ReplicaSet]{
	Resource:   "replicasets",
	ShortNames: []string{"rs"},
	Categories: registry.InAll,
	Generation: true,
	Default: func(rs *appsv1.ReplicaSet) {
		registry.DefaultPtr(&rs.Spec.Replicas, 1)
		podspec.Default(&rs.Spec.Template.Spec)
	},
	Validate: func(f check.Field, rs *appsv1.ReplicaSet) {
		f = f.At("spec")
		f.At("replicas").AtLeast(rs.Spec.Replicas, 0)
		f.At("minReadySeconds").AtLeast(&rs.Spec.MinReadySeconds, 0)
		podspec.ValidateLongRunning(f, rs.Spec.Selector, &rs.Spec.Template)
	},
	ValidateUpdate: func(f check.Field, rs, old *appsv1.ReplicaSet) {
		f.At("spec", "selector").Immutable(rs.Spec.Selector, old.Spec.Selector)
	},
	ValidateStatus: func(f check.Field, rs, _ *appsv1.ReplicaSet) {
		validateCounts(f.At("status"), rs.Status.Replicas, rs.Status.ReadyReplicas, rs.Status.AvailableReplicas)
	},
	Scale: func(rs *appsv1.ReplicaSet) registry.Scale {
		return registry.Scale{Desired: rs.Spec.Replicas, Current: rs.Status.Replicas, Selector: rs.Spec.Selector}
	},
	Row: func(rs *appsv1.ReplicaSet) table.Row {
		return append(table.Row{
			table.Name(rs), table.Number("Desired", ptr.Deref(rs.Spec.Replicas, 0)), table.Number("Current", rs.Status.Replicas),
			table.Number("Ready", rs.Status.ReadyReplicas), table.Age(rs),
		}, podspec.WideCells(&rs.Spec.Template, rs.Spec.Selector)...)
	},
}

var revisionKind = registry.Kind[*appsv1.ControllerRevision]{
	Resource: "controllerrevisions",
	Validate: func(f check.Field, revision *appsv1.ControllerRevision) {
		f.At("data").Require(len(revision.Data.Raw) > 0)
		f.At("revision").AtLeast(&revision.Revision, 0)
	},
	ValidateUpdate: func(f check.Field, revision, old *appsv1.ControllerRevision) {
		// By content, since a patch encodes anew what it does not touch.
		f.At("data").Want(jsonpatch.Equal(revision.Data.Raw, old.Data.Raw), "", "field is immutable")
	},
	Row: func(revision *appsv1.ControllerRevision) table.Row {
		var controller string
		if owner := metav1.GetControllerOf(revision); owner != nil {
			group, _, _ := strings.Cut(owner.APIVersion, "/")
			controller = strings.ToLower(owner.Kind) + "." + group + "/" + owner.Name
		}
		return table.Row{table.Name(revision), table.OrNone("Controller", controller), table.Number("Revision", revision.Revision), table.Age(revision)}
	},
}

func validateCounts(f check.Field, replicas, ready, available int32) {
	f.At("replicas").AtLeast(&replicas, 0)
	f.At("readyReplicas").Between(&ready, 0, replicas)
	f.At("availableReplicas").Between(&available, 0, ready)
}
