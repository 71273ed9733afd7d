package controllers_test

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/wherrytest"
)

const (
	sharedNodes = 3
	patience    = 20 * time.Second
)

// shared is the cluster of every test that needs no more than a namespace.
var shared *wherrytest.Cluster

func TestMain(m *testing.M) {
	flag.Parse()
	log := logr.Discard()
	if testing.Verbose() {
		log = funcr.New(func(_, args string) { fmt.Println(args) }, funcr.Options{})
	}
	var err error
	shared, err = wherrytest.New(context.Background(), wherrytest.WithNodes(sharedNodes), wherrytest.WithLogger(log))
	if err != nil {
		panic(err)
	}
	code := m.Run()
	if err := shared.Stop(); err != nil {
		panic(err)
	}
	os.Exit(code)
}

// A space is one test's namespace.
type space struct {
	*testing.T
	api  client.WithWatch
	name string
}

func newSpace(t *testing.T) space {
	t.Parallel()
	return newSpaceIn(t, shared.Config)
}

func newSpaceIn(t *testing.T, config *rest.Config) space {
	config = rest.CopyConfig(config)
	config.WarningHandlerWithContext = rest.NoWarnings{}
	api, err := client.NewWithWatch(config, client.Options{Log: funcr.New(func(string, string) {}, funcr.Options{})})
	if err != nil {
		t.Fatal(err)
	}
	s, ns := space{T: t, api: api}, &corev1.Namespace{GenerateName: "test-"}
	s.must(api.Create(t.Context(), ns))
	s.name = ns.Name
	await(s, "default", "to exist", func(*corev1.ServiceAccount) bool { return true })
	return s
}

func (s space) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func empty[T client.Object]() T { return reflect.New(reflect.TypeFor[T]().Elem()).Interface().(T) }

// parse reads YAML that needs no apiVersion, kind or namespace.
func parse[T client.Object](s space, name, format string, args ...any) T {
	s.Helper()
	obj := empty[T]()
	s.must(yaml.UnmarshalStrict(fmt.Appendf(nil, format, args...), obj))
	obj.SetName(name)
	if namespaced, _ := s.api.IsObjectNamespaced(obj); namespaced {
		obj.SetNamespace(s.name)
	}
	return obj
}

func create[T client.Object](s space, name, format string, args ...any) T {
	s.Helper()
	obj := parse[T](s, name, format, args...)
	s.must(s.api.Create(s.Context(), obj))
	return obj
}

func get[T client.Object](s space, name string) (T, error) {
	obj := empty[T]()
	return obj, s.api.Get(s.Context(), client.ObjectKey{Namespace: s.name, Name: name}, obj)
}

func list[T client.Object](s space, opts ...client.ListOption) (items []T) {
	s.Helper()
	kind, err := s.api.GroupVersionKindFor(empty[T]())
	s.must(err)
	var all unstructured.UnstructuredList
	all.SetGroupVersionKind(kind)
	s.must(s.api.List(s.Context(), &all, append(opts, client.InNamespace(s.name))...))
	for _, item := range all.Items {
		obj := empty[T]()
		s.must(runtime.DefaultUnstructuredConverter.FromUnstructured(item.Object, obj))
		items = append(items, obj)
	}
	return items
}

func edit[T client.Object](s space, name string, change func(T)) {
	s.Helper()
	rewrite(s, name, change, func(obj T) error { return s.api.Update(s.Context(), obj) })
}

func editStatus[T client.Object](s space, name string, change func(T)) {
	s.Helper()
	rewrite(s, name, change, func(obj T) error { return s.api.Status().Update(s.Context(), obj) })
}

func rewrite[T client.Object](s space, name string, change func(T), write func(T) error) {
	s.Helper()
	attempts := retry.DefaultRetry
	attempts.Steps = 100
	s.must(retry.RetryOnConflict(attempts, func() error {
		obj, err := get[T](s, name)
		if err != nil {
			return err
		}
		change(obj)
		return write(obj)
	}))
}

func (s space) delete(obj client.Object, opts ...client.DeleteOption) {
	s.Helper()
	s.must(s.api.Delete(s.Context(), obj, opts...))
}

// eventually waits until a check has no complaint.
func (s space) eventually(check func() string) {
	s.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
		if complaint := check(); complaint == "" {
			return
		} else if time.Now().After(deadline) {
			s.Fatal(complaint)
		}
	}
}

func await[T client.Object](s space, name, what string, holds func(T) bool) (obj T) {
	s.Helper()
	s.eventually(func() string {
		var err error
		if obj, err = get[T](s, name); err == nil && holds(obj) {
			return ""
		}
		obj.SetManagedFields(nil)
		shown, _ := yaml.Marshal(obj)
		return fmt.Sprintf("waited for %s %s (error: %v):\n%s", name, what, err, shown)
	})
	return obj
}

func awaitGone[T client.Object](s space, name string) {
	s.Helper()
	s.eventually(func() string {
		if obj, err := get[T](s, name); !apierrors.IsNotFound(err) {
			return fmt.Sprintf("%T %s is still there, with the finalizers %v (error: %v)", obj, name, obj.GetFinalizers(), err)
		}
		return ""
	})
}

func awaitEqual[T any](s space, want T, got func() T) {
	s.Helper()
	s.eventually(func() string { return cmp.Diff(want, got(), cmpopts.EquateEmpty()) })
}

// awaitPods waits for a namespace to have n pods that are ready, and no others that have not ended.
func (s space) awaitPods(n int) (live []*corev1.Pod) {
	s.Helper()
	awaitEqual(s, [2]int{n, n}, func() [2]int {
		live = pods.Filter(list[*corev1.Pod](s), func(pod *corev1.Pod) bool { return !podinfo.Ended(pod) })
		return [2]int{len(live), int(pods.Count(live, pods.Availability{}.Has))}
	})
	return live
}

// watchPods calls a check with the namespace's pods after each change, until the test ends.
func (s space) watchPods(check func(all []*corev1.Pod)) {
	var present corev1.PodList
	s.must(s.api.List(s.Context(), &present, client.InNamespace(s.name)))
	watch, err := s.api.Watch(s.Context(), &corev1.PodList{}, &client.ListOptions{Namespace: s.name, Raw: &metav1.ListOptions{ResourceVersion: present.ResourceVersion}})
	s.must(err)
	known, done := map[string]*corev1.Pod{}, make(chan struct{})
	for _, pod := range present.Items {
		known[pod.Name] = &pod
	}
	s.Cleanup(func() { watch.Stop(); <-done })
	go func() {
		defer close(done)
		for event := range watch.ResultChan() {
			if pod, ok := event.Object.(*corev1.Pod); ok && event.Type != "BOOKMARK" {
				if known[pod.Name] = pod; event.Type == "DELETED" {
					delete(known, pod.Name)
				}
				check(slices.Collect(maps.Values(known)))
			}
		}
	}()
}

// selected returns the selector and template of a workload, as members of a YAML flow mapping.
func selected(image string) string {
	return "selector: {matchLabels: {app: web}}, " + template(image, "")
}

func template(image, more string) string {
	return fmt.Sprintf("template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: %s}], %s}}", image, more)
}

const plainPod = "spec: {containers: [{name: main, image: web}]}"
