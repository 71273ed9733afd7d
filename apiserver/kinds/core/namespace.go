package core

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/util/dryrun"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var namespaceKind = registry.Kind[*corev1.Namespace]{
	Resource:      "namespaces",
	ShortNames:    []string{"ns"},
	ClusterScoped: true,
	Name:          apivalidation.ValidateNamespaceName,
	ReturnDeleted: true,
	Default:       defaultNamespace,
	PrepareCreate: func(_ context.Context, ns *corev1.Namespace) {
		// Again, because a generated name and the cleared status came after the defaults.
		defaultNamespace(ns)
		if !slices.Contains(ns.Spec.Finalizers, corev1.FinalizerKubernetes) {
			ns.Spec.Finalizers = append(ns.Spec.Finalizers, corev1.FinalizerKubernetes)
		}
	},
	PrepareUpdate: func(ns, old *corev1.Namespace) { ns.Spec.Finalizers = old.Spec.Finalizers },
	Validate:      validateNamespace,
	ValidateStatus: func(f check.Field, ns, _ *corev1.Namespace) {
		f.At("status", "phase").Want((ns.Status.Phase == corev1.NamespaceTerminating) == (ns.DeletionTimestamp != nil),
			ns.Status.Phase, "must be Terminating exactly when `deletionTimestamp` is set")
	},
	Parts: map[string]registry.Part[*corev1.Namespace]{"finalize": {
		Take:     func(into, from *corev1.Namespace) { into.Spec, into.Finalizers = from.Spec, from.Finalizers },
		Validate: func(f check.Field, ns, _ *corev1.Namespace) { validateNamespace(f, ns) },
		Ignores:  "status",
	}},
	Fields: func(ns *corev1.Namespace) fields.Set { return fields.Set{"status.phase": string(ns.Status.Phase)} },
	Row: func(ns *corev1.Namespace) table.Row {
		return table.Row{table.Name(ns), table.Text("Status", ns.Status.Phase), table.Age(ns)}
	},
	Serve: func(s *registry.Store[*corev1.Namespace]) rest.Storage {
		s.ShouldDeleteDuringUpdate = func(_ context.Context, _ string, obj, _ runtime.Object) bool {
			return len(obj.(*corev1.Namespace).Spec.Finalizers) == 0
		}
		return namespaces{oneByOne: s, store: s}
	},
}

func defaultNamespace(ns *corev1.Namespace) {
	registry.Default(&ns.Status.Phase, corev1.NamespaceActive)
	if ns.Name != "" {
		metav1.SetMetaDataLabel(&ns.ObjectMeta, corev1.LabelMetadataName, ns.Name)
	}
}

func validateNamespace(f check.Field, ns *corev1.Namespace) {
	for _, finalizer := range ns.Spec.Finalizers {
		f.At("spec", "finalizers").Is(string(finalizer), check.Finalizer)
	}
}

// oneByOne is a store without deletecollection, which would bypass a namespace's two-step deletion.
type oneByOne interface {
	rest.Storage
	rest.Scoper
	rest.SingularNameProvider
	rest.ShortNamesProvider
	rest.StorageVersionProvider
	rest.ResetFieldsStrategy
	rest.Getter
	rest.Lister
	rest.Watcher
	rest.CreaterUpdater
}

type namespaces struct {
	oneByOne
	store *registry.Store[*corev1.Namespace]
}

// Delete marks a namespace as terminating. It goes once its controller has emptied and finalized it.
func (n namespaces) Delete(ctx context.Context, name string, admit rest.ValidateObjectFunc, options *metav1.DeleteOptions) (runtime.Object, bool, error) {
	ns, err := n.store.Rewrite(ctx, name, dryrun.IsDryRun(options.DryRun), func(ns *corev1.Namespace) error {
		if p := options.Preconditions; p != nil && ((p.UID != nil && *p.UID != ns.UID) || (p.ResourceVersion != nil && *p.ResourceVersion != ns.ResourceVersion)) {
			return apierrors.NewConflict(corev1.Resource("namespaces"), name, errors.New("the preconditions of the deletion do not hold"))
		}
		if err := admit(ctx, ns); err != nil {
			return err
		}
		registry.DefaultPtr(&ns.DeletionTimestamp, metav1.Now())
		ns.Status.Phase = corev1.NamespaceTerminating
		if policy := options.PropagationPolicy; policy != nil && *policy == metav1.DeletePropagationOrphan && !slices.Contains(ns.Finalizers, metav1.FinalizerOrphanDependents) {
			ns.Finalizers = append(ns.Finalizers, metav1.FinalizerOrphanDependents)
		}
		return nil
	})
	if err != nil || len(ns.Spec.Finalizers) > 0 {
		return ns, false, err
	}
	return n.store.Delete(ctx, name, admit, &metav1.DeleteOptions{DryRun: options.DryRun, Preconditions: &metav1.Preconditions{UID: &ns.UID}})
}
