package core

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/sets"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var nodeKind = registry.Kind[*corev1.Node]{
	Resource:       "nodes",
	ShortNames:     []string{"no"},
	ClusterScoped:  true,
	StatusOnCreate: true,
	Default: func(node *corev1.Node) {
		spec := &node.Spec
		if len(spec.PodCIDRs) > 0 {
			registry.Default(&spec.PodCIDR, spec.PodCIDRs[0])
		}
		if spec.PodCIDR != "" && (len(spec.PodCIDRs) == 0 || spec.PodCIDRs[0] != spec.PodCIDR) {
			spec.PodCIDRs = []string{spec.PodCIDR}
		}
		if node.Status.Allocatable == nil {
			node.Status.Allocatable = node.Status.Capacity.DeepCopy()
		}
	},
	// No pod goes to a node before it is ready. One that registers as ready need not wait for a controller.
	PrepareCreate: func(_ context.Context, node *corev1.Node) {
		notReady := corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}
		if readiness(node) != "Ready" && !slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&notReady) }) {
			node.Spec.Taints = append(node.Spec.Taints, notReady)
		}
	},
	Validate: func(f check.Field, node *corev1.Node) {
		f.At("spec", "podCIDRs").Each(node.Spec.PodCIDRs, func(f check.Field, cidr *string) { f.CIDR(*cidr) })
		seen := sets.New[string]()
		// Kubernetes reports taints under metadata.
		f.At("metadata", "taints").Each(node.Spec.Taints, func(f check.Field, taint *corev1.Taint) {
			f.At("key").Is(taint.Key, check.LabelKey)
			f.At("value").Is(taint.Value, check.LabelValue)
			podspec.ValidateTaintEffect(f.At("effect"), taint.Effect)
			f.Unique(seen, taint.Key+":"+string(taint.Effect))
		})
		validateNodeStatus(f, node, nil)
	},
	ValidateUpdate: func(f check.Field, node, old *corev1.Node) {
		f.At("spec", "podCIDRs").Forbid(old.Spec.PodCIDR != "" && !slices.Equal(node.Spec.PodCIDRs, old.Spec.PodCIDRs), "may not change once set")
		f.At("spec", "providerID").Forbid(old.Spec.ProviderID != "" && node.Spec.ProviderID != old.Spec.ProviderID, "may not change once set")
	},
	ValidateStatus: validateNodeStatus,
	Fields: func(node *corev1.Node) fields.Set {
		return fields.Set{"spec.unschedulable": strconv.FormatBool(node.Spec.Unschedulable)}
	},
	Row: nodeRow,
}

func validateNodeStatus(f check.Field, node, _ *corev1.Node) {
	podspec.ValidateResourceList(f.At("status", "capacity"), node.Status.Capacity, check.LabelKey)
	podspec.ValidateResourceList(f.At("status", "allocatable"), node.Status.Allocatable, check.LabelKey)
}

func readiness(node *corev1.Node) string {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue {
			return "Ready"
		} else if condition.Type == corev1.NodeReady {
			return "NotReady"
		}
	}
	return "Unknown"
}

func nodeRow(node *corev1.Node) table.Row {
	status := readiness(node)
	if node.Spec.Unschedulable {
		status += ",SchedulingDisabled"
	}
	roles := sets.New(node.Labels["kubernetes.io/role"])
	for key := range node.Labels {
		if role, ok := strings.CutPrefix(key, "node-role.kubernetes.io/"); ok {
			roles.Insert(role)
		}
	}
	addresses := map[corev1.NodeAddressType]string{}
	for _, address := range slices.Backward(node.Status.Addresses) {
		addresses[address.Type] = address.Address
	}
	info := node.Status.NodeInfo
	return table.Row{
		table.Name(node), table.Text("Status", status), table.List("Roles", sets.List(roles.Delete(""))), table.Age(node),
		table.Text("Version", info.KubeletVersion),
		table.OrNone("Internal-IP", addresses[corev1.NodeInternalIP]).Wide(),
		table.OrNone("External-IP", addresses[corev1.NodeExternalIP]).Wide(),
		table.Text("OS-Image", cmp.Or(info.OSImage, "<unknown>")).Wide(),
		table.Text("Kernel-Version", cmp.Or(info.KernelVersion, "<unknown>")).Wide(),
		table.Text("Container-Runtime", cmp.Or(info.ContainerRuntimeVersion, "<unknown>")).Wide(),
	}
}
