package volume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	volumehelper "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/cluster"
)

const (
	builtInClass      = "local"
	keepParameter     = "keepDeletedFor"
	defaultAnnotation = "storageclass.kubernetes.io/is-default-class"
)

func isBuiltIn(v *volume) bool {
	return v.Annotations[volumehelper.AnnDynamicallyProvisioned] == cluster.LocalProvisioner
}

// defaultClass returns the newest class that is marked as the default, or nil.
func (r *reconciler) defaultClass() *storagev1.StorageClass {
	marked := slices.DeleteFunc(r.classes.All(), func(class *storagev1.StorageClass) bool {
		return class.Annotations[defaultAnnotation] != "true" && class.Annotations["storageclass.beta.kubernetes.io/is-default-class"] != "true"
	})
	if len(marked) == 0 {
		return nil
	}
	return slices.MaxFunc(marked, control.OldestFirst)
}

// createDefaultClass runs once at each start, and leaves alone whatever an administrator has set up.
func (r *reconciler) createDefaultClass(ctx context.Context, _ struct{}) error {
	if r.classes.Get("", builtInClass) != nil || r.defaultClass() != nil {
		return nil
	}
	return client.IgnoreAlreadyExists(r.m.Create(ctx, &storagev1.StorageClass{
		Name: builtInClass, Annotations: map[string]string{defaultAnnotation: "true"},
		Provisioner: cluster.LocalProvisioner, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer), AllowVolumeExpansion: new(true),
	}))
}

func (r *reconciler) provision(ctx context.Context, c *claim, class *storagev1.StorageClass) error {
	switch class.Provisioner {
	case volumehelper.NotSupportedProvisioner:
		r.events.Event(c, corev1.EventTypeNormal, "FailedBinding", "no persistent volumes available for this claim, and its storage class provisions none")
		return nil
	case cluster.LocalProvisioner:
		v, err := newFolderVolume(c, class, r.nodes.Get("", c.Annotations[volumehelper.AnnSelectedNode]))
		if err != nil {
			r.events.Eventf(c, corev1.EventTypeWarning, "ProvisioningFailed", "Cannot make a folder volume: %v", err)
			return nil
		}
		if err := r.m.Create(ctx, v); err != nil {
			r.events.Eventf(c, corev1.EventTypeWarning, "ProvisioningFailed", "Cannot create the volume: %v", err)
			return fmt.Errorf("creating volume %s: %w", v.Name, err)
		}
		r.events.Eventf(c, corev1.EventTypeNormal, "ProvisioningSucceeded", "Successfully provisioned volume %s", v.Name)
		return nil
	}
	r.events.Eventf(c, corev1.EventTypeNormal, "ExternalProvisioning",
		"Waiting for the external provisioner %q to create a hostPath, local or NFS volume. CSI drivers are not supported.", class.Provisioner)
	return r.m.Change(ctx, c, func(c *claim) {
		metav1.SetMetaDataAnnotation(&c.ObjectMeta, volumehelper.AnnStorageProvisioner, class.Provisioner)
		metav1.SetMetaDataAnnotation(&c.ObjectMeta, volumehelper.AnnBetaStorageProvisioner, class.Provisioner)
	})
}

// newFolderVolume returns the volume for a claim, or what the user must change first.
func newFolderVolume(c *claim, class *storagev1.StorageClass, node *corev1.Node) (*volume, error) {
	keep, err := keepDeletedFor(class)
	switch {
	case err != nil:
		return nil, err
	case len(class.MountOptions) > 0:
		return nil, errors.New("the StorageClass has mountOptions, which a folder cannot honour")
	case ptr.Deref(class.VolumeBindingMode, "") != storagev1.VolumeBindingWaitForFirstConsumer:
		return nil, errors.New("the StorageClass needs volumeBindingMode: WaitForFirstConsumer")
	case ptr.Deref(c.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock:
		return nil, errors.New("spec.volumeMode Block is not supported")
	case c.Spec.DataSourceRef != nil || c.Spec.Selector != nil || ptr.Deref(c.Spec.VolumeAttributesClassName, "") != "":
		return nil, errors.New("spec.dataSource, spec.selector and spec.volumeAttributesClassName are not supported")
	case node == nil:
		return nil, fmt.Errorf("node %q does not exist", c.Annotations[volumehelper.AnnSelectedNode])
	case !path.IsAbs(node.Annotations[cluster.VolumesDirAnnotation]) || node.Labels[corev1.LabelHostname] == "":
		return nil, fmt.Errorf("node %s lacks the annotation %s or the label %s: restart its agent", node.Name, cluster.VolumesDirAnnotation, corev1.LabelHostname)
	}
	name := "pvc-" + string(c.UID)
	return &volume{
		Name: name, Labels: map[string]string{cluster.VolumeNodeLabel: cluster.VolumeNode(node.Name)},
		Annotations: map[string]string{volumehelper.AnnDynamicallyProvisioned: cluster.LocalProvisioner, cluster.KeepDeletedAnnotation: keep.String()},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:    corev1.ResourceList{corev1.ResourceStorage: *c.Spec.Resources.Requests.Storage()},
			AccessModes: slices.Clone(c.Spec.AccessModes), StorageClassName: class.Name,
			ClaimRef: &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: c.Namespace, Name: c.Name, UID: c.UID},

			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				Local: &corev1.LocalVolumeSource{Path: path.Join(node.Annotations[cluster.VolumesDirAnnotation], name)},
			},
			NodeAffinity: cluster.VolumeAffinity(node.Labels[corev1.LabelHostname]),
		},
	}, nil
}

func keepDeletedFor(class *storagev1.StorageClass) (keep time.Duration, err error) {
	keep = cluster.DefaultKeepDeleted
	for _, name := range slices.Sorted(maps.Keys(class.Parameters)) {
		if name != keepParameter {
			return 0, fmt.Errorf("the StorageClass has the parameter %q, but the only one is %s", name, keepParameter)
		}
		if keep, err = time.ParseDuration(class.Parameters[name]); err != nil || keep < 0 {
			return 0, fmt.Errorf("the StorageClass's %s must be a duration such as 72h, not %q", keepParameter, class.Parameters[name])
		}
	}
	return keep, nil
}
