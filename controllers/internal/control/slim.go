package control

import (
	"reflect"
	"sync"
	"weak"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A slimmer makes objects smaller on their way into the cache.
type slimmer struct {
	mu sync.Mutex
	// latest has the last object of each type, until the next collection.
	latest map[reflect.Type]weak.Pointer[reflect.Value]
}

func newSlimmer() *slimmer { return &slimmer{latest: map[reflect.Type]weak.Pointer[reflect.Value]{}} }

// slim drops what no controller reads, and shares what an object has in common with the one before it. That is often
// a sibling, so that replicas take little more than their names. An update without managed fields leaves the stored ones alone.
func (s *slimmer) slim(item any) (any, error) {
	// This annotation repeats the whole object, a Secret's data included.
	if obj, ok := item.(*metav1.PartialObjectMetadata); ok && metav1.HasAnnotation(obj.ObjectMeta, corev1.LastAppliedConfigAnnotation) {
		delete(obj.Annotations, corev1.LastAppliedConfigAnnotation)
	}
	// The library may pass an object twice. By the second time it has parts that others read, and no managed fields.
	if obj, ok := item.(metav1.Object); ok && obj.GetManagedFields() != nil {
		obj.SetManagedFields(nil)
		fresh := reflect.ValueOf(obj).Elem()
		s.mu.Lock()
		defer s.mu.Unlock()
		if model := s.latest[fresh.Type()].Value(); model != nil {
			share(fresh, *model)
		}
		s.latest[fresh.Type()] = weak.Make(&fresh)
	}
	return item, nil
}

// share replaces each part of fresh that is equal in model with the model's own, and reports whether that was all of it.
func share(fresh, model reflect.Value) (equal bool) {
	switch kind := fresh.Kind(); {
	case !fresh.CanSet():
		return fresh.Comparable() && fresh.Equal(model)
	case kind == reflect.Struct:
		equal = true
		for i := range fresh.NumField() {
			equal = share(fresh.Field(i), model.Field(i)) && equal
		}
		return equal
	case kind == reflect.Pointer && !fresh.IsNil() && !model.IsNil():
		equal = share(fresh.Elem(), model.Elem())
	case kind == reflect.Slice && fresh.Type().Elem().Kind() != reflect.Uint8:
		equal = fresh.Len() == model.Len() && fresh.IsNil() == model.IsNil()
		for i := range min(fresh.Len(), model.Len()) {
			equal = share(fresh.Index(i), model.Index(i)) && equal
		}
	case kind == reflect.String:
		equal = fresh.String() == model.String()
	case fresh.IsZero():
		return model.IsZero()
	default:
		equal = reflect.DeepEqual(fresh.Interface(), model.Interface())
	}
	if equal {
		fresh.Set(model)
	}
	return equal
}
