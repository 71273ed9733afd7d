// Package scheduling declares the kinds of the scheduling.k8s.io API group.
package scheduling

import (
	"context"
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

const highestUserPriority = 1_000_000_000

// SystemClasses are the priorities above those that users may define.
var SystemClasses = map[string]int32{"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}

// Install declares the group.
func Install(r *registry.Registry) {
	registry.Add(r.AddVersion(schedulingv1.SchemeGroupVersion, schedulingv1.AddToScheme), priorityClassKind)
}

var priorityClassKind = registry.Kind[*schedulingv1.PriorityClass]{
	Resource:      "priorityclasses",
	ShortNames:    []string{"pc"},
	ClusterScoped: true,
	PrepareCreate: func(_ context.Context, class *schedulingv1.PriorityClass) { class.Generation = 1 },
	Default: func(class *schedulingv1.PriorityClass) {
		registry.DefaultPtr(&class.PreemptionPolicy, corev1.PreemptLowerPriority)
	},
	Validate: func(f check.Field, class *schedulingv1.PriorityClass) {
		f.At("preemptionPolicy").OptionalEnum(class.PreemptionPolicy, corev1.PreemptLowerPriority, corev1.PreemptNever)
		if strings.HasPrefix(class.Name, "system-") {
			value, known := SystemClasses[class.Name]
			f.At("metadata", "name").Forbid(!known || value != class.Value || class.GlobalDefault, "names with the prefix 'system-' are reserved")
		} else {
			f.At("value").Forbid(class.Value > highestUserPriority, "maximum allowed value of a user defined priority is 1000000000")
		}
	},
	ValidateUpdate: func(f check.Field, class, old *schedulingv1.PriorityClass) {
		f.At("value").Forbid(class.Value != old.Value, "may not be changed in an update")
		f.At("preemptionPolicy").Immutable(class.PreemptionPolicy, old.PreemptionPolicy)
	},
	AllowDelete: func(class *schedulingv1.PriorityClass) error {
		if _, system := SystemClasses[class.Name]; system {
			return errors.New("this is a system priority class and cannot be deleted")
		}
		return nil
	},
	Row: func(class *schedulingv1.PriorityClass) table.Row {
		return table.Row{
			table.Name(class), table.Number("Value", class.Value), table.Bool("Global-Default", class.GlobalDefault), table.Age(class),
			table.Text("PreemptionPolicy", ptr.Deref(class.PreemptionPolicy, "")),
		}
	},
}
