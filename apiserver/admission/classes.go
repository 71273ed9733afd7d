package admission

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	volumehelper "k8s.io/component-helpers/storage/volume"

	"wherry.dev/wherry/apiserver/kinds/storage"
	"wherry.dev/wherry/apiserver/registry"
)

// defaultClass returns the name of the newest class that is marked as the default, or nil. So a class
// that a user marks takes over from a built-in one.
func defaultClass[T registry.Object](ctx context.Context, r *registry.Registry, marked func(T) bool) (*string, error) {
	classes, err := registry.List[T](ctx, r, "")
	var name *string
	var newest metav1.Time
	for _, class := range classes {
		if created := class.GetCreationTimestamp(); marked(class) && newest.Before(&created) {
			name, newest = new(class.GetName()), created
		}
	}
	return name, err
}

func (r rules) defaultStorageClass(ctx context.Context, claim *corev1.PersistentVolumeClaim) (err error) {
	if !volumehelper.PersistentVolumeClaimHasClass(claim) {
		claim.Spec.StorageClassName, err = defaultClass(ctx, r.registry, storage.IsDefault)
	}
	return err
}

func (r rules) defaultIngressClass(ctx context.Context, ingress *networkingv1.Ingress) (err error) {
	if ingress.Spec.IngressClassName == nil && !metav1.HasAnnotation(ingress.ObjectMeta, "kubernetes.io/ingress.class") {
		ingress.Spec.IngressClassName, err = defaultClass(ctx, r.registry, func(class *networkingv1.IngressClass) bool {
			return class.Annotations[networkingv1.AnnotationIsDefaultIngressClass] == "true"
		})
	}
	return err
}

func (r rules) checkExpansion(ctx context.Context, claim, old *corev1.PersistentVolumeClaim) error {
	if old == nil || claim.Spec.Resources.Requests.Storage().Cmp(*old.Spec.Resources.Requests.Storage()) <= 0 {
		return nil
	}
	if name := volumehelper.GetPersistentVolumeClaimClass(claim); name != "" {
		class, err := registry.Get[*storagev1.StorageClass](ctx, r.registry, "", name)
		if err == nil && class.AllowVolumeExpansion != nil && *class.AllowVolumeExpansion {
			return nil
		}
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return errors.New("a claim can grow only if its StorageClass has allowVolumeExpansion")
}
