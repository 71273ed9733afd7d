package compose

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/cmd/wherry/why"
	"wherry.dev/wherry/internal/cluster"
)

const (
	// A wait looks again after a twentieth of the time that it has taken, within these bounds.
	firstLook, slowestLook = 50 * time.Millisecond, time.Second
	// explainEvery is how often a long wait says what holds it up, if that has changed.
	explainEvery = 5 * time.Second
)

func workloadKinds() []client.ObjectList {
	return []client.ObjectList{&appsv1.DeploymentList{}, &batchv1.JobList{}}
}

func supportKinds() []client.ObjectList {
	return []client.ObjectList{&corev1.ServiceList{}, &networkingv1.NetworkPolicyList{}, &corev1.ConfigMapList{}, &corev1.SecretList{}}
}

// existing returns the stored object of obj's kind and name, or nil.
func (r *run) existing(ctx context.Context, obj client.Object) (client.Object, error) {
	have := reflect.New(reflect.TypeOf(obj).Elem()).Interface().(client.Object)
	if err := r.api.Get(ctx, client.ObjectKeyFromObject(obj), have); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return have, nil
}

// put creates or replaces an object, and leaves the stored one in obj. Server-side apply would not do: it cannot
// hold two ports of the host that lead to one of the container.
func (r *run) put(ctx context.Context, obj client.Object) error {
	labels, annotations := obj.GetLabels(), obj.GetAnnotations()
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		have, err := r.existing(ctx, obj)
		if err != nil {
			return err
		} else if have == nil {
			return r.api.Create(ctx, obj)
		}
		delete(have.GetAnnotations(), cluster.AliasesAnnotation)
		obj.SetLabels(overlay(have.GetLabels(), labels))
		obj.SetAnnotations(overlay(have.GetAnnotations(), annotations))
		obj.SetFinalizers(have.GetFinalizers())
		obj.SetResourceVersion(have.GetResourceVersion())
		return r.api.Update(ctx, obj)
	})
}

func overlay(below, above map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, below)
	maps.Copy(merged, above)
	return merged
}

// remove deletes the project's objects of some kinds that meet a condition, and waits until they are gone.
func (r *run) remove(ctx context.Context, unwanted func(client.Object) bool, kinds []client.ObjectList) error {
	var doomed []client.Object
	for _, list := range kinds {
		if err := r.api.List(ctx, list, client.InNamespace(r.Namespace), client.MatchingLabels{ProjectLabel: r.name}); err != nil {
			return err
		}
		if err := meta.EachListItem(list, func(item runtime.Object) error {
			if obj := item.(client.Object); unwanted(obj) {
				doomed = append(doomed, obj)
			}
			return nil
		}); err != nil {
			return err
		}
	}
	if err := r.delete(ctx, doomed...); err != nil {
		return err
	}
	for _, obj := range doomed {
		r.say(sourceOf(obj), "removed %s", nameOf(obj))
	}
	return nil
}

// delete returns once the objects' pods have stopped too.
func (r *run) delete(ctx context.Context, objects ...client.Object) error {
	for _, obj := range objects {
		err := r.api.Delete(ctx, obj, client.PropagationPolicy(metav1.DeletePropagationForeground), client.Preconditions{UID: new(obj.GetUID())})
		if client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	for _, obj := range objects {
		if err := r.await(ctx, obj, func() (bool, error) {
			have, err := r.existing(ctx, obj)
			return have == nil || have.GetUID() != obj.GetUID(), err
		}); err != nil {
			return fmt.Errorf("removing %s: %w", nameOf(obj), err)
		}
	}
	return nil
}

// await waits for a condition, and meanwhile says what is wrong with its subject.
func (r *run) await(ctx context.Context, subject client.Object, met func() (bool, error)) error {
	began := time.Now()
	var told []string
	for explained := began; ; {
		if done, err := met(); done || err != nil {
			return err
		}
		if time.Since(began) > r.Timeout {
			return r.withCause(ctx, subject, fmt.Errorf("still waiting after %s (--timeout)", r.Timeout))
		}
		if time.Since(explained) > explainEvery {
			explained = time.Now()
			for _, f := range r.explain(ctx, subject) {
				if !slices.Contains(told, f.Cause) {
					told = append(told, f.Cause)
					r.say(strings.TrimPrefix(sourceOf(subject), "services."), "waiting: %s", f.Cause)
				}
			}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(min(max(time.Since(began)/20, firstLook), slowestLook)):
		}
	}
}

// explain finds nothing if it cannot ask. It is only ever an addition to another message.
func (r *run) explain(ctx context.Context, obj client.Object) []why.Finding {
	kind, name, _ := strings.Cut(nameOf(obj), "/")
	report, _ := r.why.One(ctx, r.Namespace, kind, name)
	return report.Findings
}

func (r *run) withCause(ctx context.Context, obj client.Object, err error) error {
	for _, f := range r.explain(ctx, obj) {
		err = errors.Join(err, errors.New(strings.TrimSpace(f.String())))
	}
	return err
}
