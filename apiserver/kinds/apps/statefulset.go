package apps

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var statefulSetKind = registry.Kind[*appsv1.StatefulSet]{
	Resource:   "statefulsets",
	ShortNames: []string{"sts"},
	Categories: registry.InAll,
	// The name becomes part of host names.
	Name:       apivalidation.NameIsDNSLabel,
	Generation: true,
	Default:    defaultStatefulSet,
	Validate:   validateStatefulSet,
	ValidateUpdate: func(f check.Field, set, old *appsv1.StatefulSet) {
		f.At("spec").Forbid(!equality.Semantic.DeepEqual(identity(set), identity(old)),
			"updates to statefulset spec for fields other than 'replicas', 'ordinals', 'template', 'updateStrategy', "+
				"'revisionHistoryLimit', 'persistentVolumeClaimRetentionPolicy' and 'minReadySeconds' are forbidden")
	},
	ValidateStatus: func(f check.Field, set, _ *appsv1.StatefulSet) {
		validateCounts(f.At("status"), set.Status.Replicas, set.Status.ReadyReplicas, set.Status.AvailableReplicas)
	},
	Scale: func(set *appsv1.StatefulSet) registry.Scale {
		return registry.Scale{Desired: set.Spec.Replicas, Current: set.Status.Replicas, Selector: set.Spec.Selector}
	},
	Row: func(set *appsv1.StatefulSet) table.Row {
		return table.Row{
			table.Name(set), table.Textf("Ready", "%d/%d", set.Status.ReadyReplicas, ptr.Deref(set.Spec.Replicas, 0)), table.Age(set),
			podspec.ContainersCell(&set.Spec.Template).Wide(), podspec.ImagesCell(&set.Spec.Template).Wide(),
		}
	},
}

// identity is the part of a spec that gives pods their names and storage, and cannot change.
func identity(set *appsv1.StatefulSet) appsv1.StatefulSetSpec {
	return appsv1.StatefulSetSpec{
		Selector: set.Spec.Selector, ServiceName: set.Spec.ServiceName,
		VolumeClaimTemplates: set.Spec.VolumeClaimTemplates, PodManagementPolicy: set.Spec.PodManagementPolicy,
	}
}

func defaultStatefulSet(set *appsv1.StatefulSet) {
	spec := &set.Spec
	registry.DefaultPtr(&spec.Replicas, 1)
	registry.DefaultPtr(&spec.RevisionHistoryLimit, defaultHistory)
	registry.Default(&spec.PodManagementPolicy, appsv1.OrderedReadyPodManagement)
	if spec.UpdateStrategy.Type == "" {
		spec.UpdateStrategy.Type = appsv1.RollingUpdateStatefulSetStrategyType
		registry.DefaultPtr(&spec.UpdateStrategy.RollingUpdate, appsv1.RollingUpdateStatefulSetStrategy{})
	}
	if rolling := spec.UpdateStrategy.RollingUpdate; rolling != nil {
		registry.DefaultPtr(&rolling.Partition, 0)
	}
	registry.DefaultPtr(&spec.PersistentVolumeClaimRetentionPolicy, appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy{})
	registry.Default(&spec.PersistentVolumeClaimRetentionPolicy.WhenDeleted, appsv1.RetainPersistentVolumeClaimRetentionPolicyType)
	registry.Default(&spec.PersistentVolumeClaimRetentionPolicy.WhenScaled, appsv1.RetainPersistentVolumeClaimRetentionPolicyType)
	podspec.Default(&spec.Template.Spec)
	for i := range spec.VolumeClaimTemplates {
		claim := &spec.VolumeClaimTemplates[i]
		claim.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"}
		registry.Default(&claim.Status.Phase, corev1.ClaimPending)
		podspec.DefaultClaim(&claim.Spec)
	}
}

func validateStatefulSet(f check.Field, set *appsv1.StatefulSet) {
	f = f.At("spec")
	spec := &set.Spec
	podspec.ValidateLongRunning(f, spec.Selector, withClaimVolumes(set))
	f.At("volumeClaimTemplates").Each(spec.VolumeClaimTemplates, func(f check.Field, claim *corev1.PersistentVolumeClaim) {
		podspec.ValidateClaim(f.At("spec"), &claim.Spec)
	})
	f.At("serviceName").Optional(spec.ServiceName, check.DNSLabel)
	f.At("replicas").AtLeast(spec.Replicas, 0)
	f.At("minReadySeconds").AtLeast(&spec.MinReadySeconds, 0)
	if spec.Ordinals != nil {
		f.At("ordinals", "start").AtLeast(&spec.Ordinals.Start, 0)
	}
	f.At("podManagementPolicy").Enum(spec.PodManagementPolicy, appsv1.OrderedReadyPodManagement, appsv1.ParallelPodManagement)
	retention := spec.PersistentVolumeClaimRetentionPolicy
	for name, policy := range map[string]appsv1.PersistentVolumeClaimRetentionPolicyType{"whenDeleted": retention.WhenDeleted, "whenScaled": retention.WhenScaled} {
		f.At("persistentVolumeClaimRetentionPolicy", name).Enum(policy, appsv1.RetainPersistentVolumeClaimRetentionPolicyType, appsv1.DeletePersistentVolumeClaimRetentionPolicyType)
	}

	f.At("updateStrategy").Enum(spec.UpdateStrategy.Type, appsv1.OnDeleteStatefulSetStrategyType, appsv1.RollingUpdateStatefulSetStrategyType)
	if rolling := spec.UpdateStrategy.RollingUpdate; rolling != nil {
		f = f.At("updateStrategy", "rollingUpdate")
		f.Want(spec.UpdateStrategy.Type != appsv1.OnDeleteStatefulSetStrategyType, rolling, "only allowed for updateStrategy 'RollingUpdate'")
		f.At("partition").AtLeast(rolling.Partition, 0)
		f.At("maxUnavailable").Want(f.At("maxUnavailable").Share(rolling.MaxUnavailable) != 0 || rolling.MaxUnavailable == nil, rolling.MaxUnavailable, "cannot be 0")
	}
}

// withClaimVolumes returns the template as its pods will have it, with a volume for each claim.
func withClaimVolumes(set *appsv1.StatefulSet) *corev1.PodTemplateSpec {
	template := set.Spec.Template.DeepCopy()
	for _, claim := range set.Spec.VolumeClaimTemplates {
		volumes := slices.DeleteFunc(template.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == claim.Name })
		template.Spec.Volumes = append(volumes, corev1.Volume{
			Name: claim.Name, PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
		})
	}
	return template
}
