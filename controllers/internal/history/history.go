// Package history names the versions of a pod template, and keeps them as ControllerRevisions in the form
// that `kubectl rollout history` and `undo` read.
package history

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
)

// Hash returns a short name for a template. Only new versions are named by it: old ones are recognised by
// their content, so a change in this function or in the API's encoding restarts no pod.
func Hash(template *corev1.PodTemplateSpec, collisions *int32) string {
	h := fnv.New32a()
	_ = json.NewEncoder(h).Encode(template) // API types always encode.
	_, _ = fmt.Fprint(h, ptr.Deref(collisions, 0))
	return rand.SafeEncodeString(strconv.FormatUint(uint64(h.Sum32()), 10))
}

// Name joins an owner's name and a hash within a limit.
func Name(owner, hash string, limit int) string {
	return strings.TrimRight(owner[:min(len(owner), limit-len(hash)-1)], ".") + "-" + hash
}

// Spec is what a history needs to know of its owner.
type Spec struct {
	Selector   *metav1.LabelSelector
	Template   *corev1.PodTemplateSpec
	Collisions *int32
}

// A Keeper keeps the histories of one kind of owner.
type Keeper[O control.Object] struct {
	m      *control.Manager
	kind   schema.GroupVersionKind
	spec   func(O) Spec
	store  control.Store[*appsv1.ControllerRevision]
	family *control.Family[O, *appsv1.ControllerRevision]
}

// NewKeeper also wakes the owners' controller when their revisions change.
func NewKeeper[O control.Object](m *control.Manager, c *control.Controller[control.Key], kind schema.GroupVersionKind, spec func(O) Spec) *Keeper[O] {
	store := m.Cache[*appsv1.ControllerRevision]()
	family := control.NewFamily(c, m.Cache[O](), store, func(owner O) *metav1.LabelSelector { return spec(owner).Selector })
	return &Keeper[O]{m, kind, spec, store, family}
}

// A History is the revisions of one owner.
type History struct {
	// Latest holds the owner's present template. Older has the rest, oldest first.
	Latest *appsv1.ControllerRevision
	Older  []*appsv1.ControllerRevision
	// Collisions belongs in the owner's status.
	Collisions *int32
}

// Record makes the owner's present template its latest revision.
func (k *Keeper[O]) Record(ctx context.Context, owner O) (History, error) {
	spec := k.spec(owner)
	all, err := k.family.Claim(ctx, owner)
	if err != nil {
		return History{}, err
	}
	slices.SortFunc(all, func(a, b *appsv1.ControllerRevision) int {
		return cmp.Or(cmp.Compare(a.Revision, b.Revision), control.OldestFirst(a, b))
	})
	next := int64(1)
	if len(all) > 0 {
		next = all[len(all)-1].Revision + 1
	}
	for i, revision := range slices.Backward(all) {
		if template, err := Template(revision); err != nil || !equality.Semantic.DeepEqual(template, spec.Template) {
			continue
		}
		if i < len(all)-1 { // A rollback.
			err = k.m.Change(ctx, revision, func(r *appsv1.ControllerRevision) { r.Revision = next })
		}
		return History{revision, slices.Delete(all, i, i+1), spec.Collisions}, err
	}
	latest, err := k.newRevision(owner, spec, next)
	for err == nil && k.store.Get(latest.Namespace, latest.Name) != nil {
		spec.Collisions = new(ptr.Deref(spec.Collisions, 0) + 1)
		latest, err = k.newRevision(owner, spec, next)
	}
	if err == nil {
		err = k.m.Create(ctx, latest)
	}
	return History{latest, all, spec.Collisions}, err
}

func (k *Keeper[O]) newRevision(owner O, spec Spec, number int64) (*appsv1.ControllerRevision, error) {
	template, err := runtime.DefaultUnstructuredConverter.ToUnstructured(spec.Template)
	if err != nil {
		return nil, err
	}
	template["$patch"] = "replace"
	patch, err := json.Marshal(map[string]any{"spec": map[string]any{"template": template}})
	hash := Hash(spec.Template, spec.Collisions)
	revision := &appsv1.ControllerRevision{
		// A StatefulSet's pods carry this name as a label.
		Namespace: owner.GetNamespace(), Name: Name(owner.GetName(), hash, content.LabelValueMaxLength),
		Labels: maps.Clone(spec.Template.Labels), Annotations: maps.Clone(owner.GetAnnotations()),
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(owner, k.kind)},
		Data:            runtime.RawExtension{Raw: patch}, Revision: number,
	}
	delete(revision.Annotations, corev1.LastAppliedConfigAnnotation)
	metav1.SetMetaDataLabel(&revision.ObjectMeta, appsv1.ControllerRevisionHashLabelKey, hash)
	return revision, err
}

// Prune deletes the oldest revisions beyond a limit. Those in use, by name or by hash, stay and do not count.
func (k *Keeper[O]) Prune(ctx context.Context, h History, limit *int32, inUse sets.Set[string]) error {
	unused := slices.DeleteFunc(slices.Clone(h.Older), func(r *appsv1.ControllerRevision) bool {
		return inUse.HasAny(r.Name, r.Labels[appsv1.ControllerRevisionHashLabelKey])
	})
	keep := ptr.Deref(limit, -1)
	if keep < 0 || len(unused) <= int(keep) {
		return nil
	}
	return control.Each(unused[:len(unused)-int(keep)], func(r *appsv1.ControllerRevision) error { return k.m.Delete(ctx, r) })
}

// Template returns the template that a revision holds.
func Template(revision *appsv1.ControllerRevision) (*corev1.PodTemplateSpec, error) {
	var patch struct {
		Spec struct{ Template corev1.PodTemplateSpec }
	}
	if err := json.Unmarshal(revision.Data.Raw, &patch); err != nil {
		return nil, fmt.Errorf("reading ControllerRevision %s: %w", revision.Name, err)
	}
	return &patch.Spec.Template, nil
}
