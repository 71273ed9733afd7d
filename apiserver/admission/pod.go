package admission

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/storage/names"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
)

const (
	defaultAccount    = "default"
	tokenMountPath    = "/var/run/secrets/kubernetes.io/serviceaccount"
	tokenVolumePrefix = "kube-api-access-"
)

func (r rules) addServiceAccount(ctx context.Context, pod *corev1.Pod) error {
	spec := &pod.Spec
	registry.Default(&spec.ServiceAccountName, defaultAccount)
	spec.DeprecatedServiceAccount = spec.ServiceAccountName

	// A pod often follows its namespace at once, before the controller has made the default account.
	var account *corev1.ServiceAccount
	pending := func(err error) bool { return apierrors.IsNotFound(err) && spec.ServiceAccountName == defaultAccount }
	err := retry.OnError(wait.Backoff{Duration: 5 * time.Millisecond, Factor: 1.5, Steps: 14}, pending, func() (err error) {
		account, err = registry.Get[*corev1.ServiceAccount](ctx, r.registry, pod.Namespace, spec.ServiceAccountName)
		return err
	})
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("error looking up service account %s/%s: serviceaccount %q not found", pod.Namespace, spec.ServiceAccountName, spec.ServiceAccountName)
	} else if err != nil {
		return err
	}
	if len(spec.ImagePullSecrets) == 0 {
		spec.ImagePullSecrets = slices.Clone(account.ImagePullSecrets)
	}
	if ptr.Deref(spec.AutomountServiceAccountToken, ptr.Deref(account.AutomountServiceAccountToken, true)) {
		mountToken(spec)
	}
	return nil
}

func mountToken(spec *corev1.PodSpec) {
	name := names.SimpleNameGenerator.GenerateName(tokenVolumePrefix)
	existing := slices.IndexFunc(spec.Volumes, func(v corev1.Volume) bool { return strings.HasPrefix(v.Name, tokenVolumePrefix) })
	if existing >= 0 {
		name = spec.Volumes[existing].Name
	}
	mounted := false
	for c := range podspec.Containers(spec) {
		if !slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == tokenMountPath }) {
			c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: tokenMountPath, ReadOnly: true})
			mounted = true
		}
	}
	if !mounted || existing >= 0 {
		return
	}
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: name, Projected: &corev1.ProjectedVolumeSource{
		DefaultMode: new(corev1.ProjectedVolumeSourceDefaultMode),
		Sources: []corev1.VolumeProjection{
			// Tools recognize the injected volume by this odd lifetime.
			{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Path: corev1.ServiceAccountTokenKey, ExpirationSeconds: new(int64(3607))}},
			{ConfigMap: &corev1.ConfigMapProjection{
				Name:  cluster.RootCAConfigMap,
				Items: []corev1.KeyToPath{{Key: corev1.ServiceAccountRootCAKey, Path: corev1.ServiceAccountRootCAKey}},
			}},
			{DownwardAPI: &corev1.DownwardAPIProjection{Items: []corev1.DownwardAPIVolumeFile{{
				Path: corev1.ServiceAccountNamespaceKey, FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.namespace"},
			}}}},
		},
	}})
}

func (r rules) resolvePriority(ctx context.Context, pod *corev1.Pod) error {
	spec := &pod.Spec
	class, err := r.priorityClass(ctx, spec.PriorityClassName)
	if err != nil {
		return err
	}
	if ptr.Deref(spec.Priority, class.Value) != class.Value || ptr.Deref(spec.PreemptionPolicy, *class.PreemptionPolicy) != *class.PreemptionPolicy {
		return errors.New("priority and preemptionPolicy come from the PriorityClass, and must not be set to anything else")
	}
	spec.PriorityClassName, spec.Priority, spec.PreemptionPolicy = class.Name, new(class.Value), new(*class.PreemptionPolicy)
	return nil
}

// priorityClass returns the named class, or else the global default, or else one of priority zero.
func (r rules) priorityClass(ctx context.Context, name string) (*schedulingv1.PriorityClass, error) {
	classes, err := registry.List[*schedulingv1.PriorityClass](ctx, r.registry, "")
	if err != nil {
		return nil, err
	}
	for _, class := range classes {
		if class.Name == name || (name == "" && class.GlobalDefault) {
			return class, nil
		}
	}
	if name != "" {
		return nil, fmt.Errorf("no PriorityClass with name %s was found", name)
	}
	return &schedulingv1.PriorityClass{PreemptionPolicy: new(corev1.PreemptLowerPriority)}, nil
}

func (r rules) checkGlobalDefault(ctx context.Context, class, _ *schedulingv1.PriorityClass) error {
	if !class.GlobalDefault {
		return nil
	}
	current, err := r.priorityClass(ctx, "")
	if err == nil && current.GlobalDefault && current.Name != class.Name {
		return fmt.Errorf("PriorityClass %s is already marked as default. Only one default can exist", current.Name)
	}
	return err
}

// tolerateShortOutages keeps a pod on a node that is in trouble for five minutes, unless it says otherwise.
func tolerateShortOutages(_ context.Context, pod, _ *corev1.Pod) error {
	for _, taint := range []string{corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable} {
		if !slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool {
			return (t.Key == taint || t.Key == "") && (t.Effect == corev1.TaintEffectNoExecute || t.Effect == "")
		}) {
			pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{
				Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(300)),
			})
		}
	}
	return nil
}

func (r rules) applyRuntimeClass(ctx context.Context, pod *corev1.Pod) error {
	spec, class := &pod.Spec, &nodev1.RuntimeClass{}
	if name := spec.RuntimeClassName; name != nil {
		var err error
		if class, err = registry.Get[*nodev1.RuntimeClass](ctx, r.registry, "", *name); apierrors.IsNotFound(err) {
			return fmt.Errorf("pod rejected: RuntimeClass %q not found", *name)
		} else if err != nil {
			return err
		}
	}
	overhead := ptr.Deref(class.Overhead, nodev1.Overhead{}).PodFixed
	if len(spec.Overhead) > 0 && !equality.Semantic.DeepEqual(spec.Overhead, overhead) {
		return errors.New("pod rejected: overhead comes from the RuntimeClass, and must not be set to anything else")
	}
	spec.Overhead = overhead
	if class.Scheduling == nil {
		return nil
	}
	if labels.Conflicts(class.Scheduling.NodeSelector, spec.NodeSelector) {
		return fmt.Errorf("pod rejected: its nodeSelector conflicts with that of RuntimeClass %q", class.Name)
	}
	spec.NodeSelector = labels.Merge(class.Scheduling.NodeSelector, spec.NodeSelector)
	for _, t := range class.Scheduling.Tolerations {
		if !slices.ContainsFunc(spec.Tolerations, func(own corev1.Toleration) bool { return own.MatchToleration(&t) }) {
			spec.Tolerations = append(spec.Tolerations, t)
		}
	}
	return nil
}
