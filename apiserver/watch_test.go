package apiserver_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

func next(t *testing.T, w watch.Interface) string {
	t.Helper()
	event := <-w.ResultChan()
	if obj, isObject := event.Object.(metav1.Object); isObject {
		return fmt.Sprint(event.Type, " ", obj.GetName(), obj.GetAnnotations()[metav1.InitialEventsAnnotationKey])
	}
	return fmt.Sprint(event.Type, " ", event.Object)
}

func streaming(options metav1.ListOptions) metav1.ListOptions {
	options.SendInitialEvents, options.AllowWatchBookmarks, options.ResourceVersionMatch = new(true), true, metav1.ResourceVersionMatchNotOlderThan
	return options
}

func TestEachWayToBeginAWatch(t *testing.T) {
	ns := newNamespace(t)
	configs := admin.CoreV1().ConfigMaps(ns)
	add := func(name string) string {
		return ok(configs.Create(t.Context(), &corev1.ConfigMap{Name: name, Labels: map[string]string{"in": ""}}, create))(t).ResourceVersion
	}
	first, second := add("a"), add("b")
	later := []string{"ADDED c", "MODIFIED c", "DELETED c", "DELETED a"}
	tests := []struct {
		options metav1.ListOptions
		begins  []string
		watch   watch.Interface
	}{
		{options: metav1.ListOptions{}, begins: []string{"ADDED a", "ADDED b"}},
		{options: metav1.ListOptions{ResourceVersion: "0"}, begins: []string{"ADDED a", "ADDED b"}},
		{options: metav1.ListOptions{ResourceVersion: first}, begins: []string{"ADDED b"}},
		{options: metav1.ListOptions{ResourceVersion: second}},
		{options: streaming(metav1.ListOptions{}), begins: []string{"ADDED a", "ADDED b", "BOOKMARK true"}},
		{options: streaming(metav1.ListOptions{ResourceVersion: first}), begins: []string{"ADDED a", "ADDED b", "BOOKMARK true"}},
		{options: metav1.ListOptions{SendInitialEvents: new(false), ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan}},
	}
	for i, test := range tests {
		test.options.LabelSelector = "in"
		tests[i].watch = ok(configs.Watch(t.Context(), test.options))(t)
	}
	add("c")
	patch(t, "/api/v1/namespaces/"+ns+"/configmaps/c", "merge-patch+json", `{"data":{"k":"v"}}`).want(t, http.StatusOK)
	patch(t, "/api/v1/namespaces/"+ns+"/configmaps/c", "merge-patch+json", `{"metadata":{"labels":null}}`).want(t, http.StatusOK)
	must(t, configs.Delete(t.Context(), "c", remove))
	must(t, configs.Delete(t.Context(), "a", remove))
	for _, test := range tests {
		want := slices.Concat(test.begins, later)
		var got []string
		for len(got) < len(want) {
			if event := next(t, test.watch); event != "BOOKMARK " {
				got = append(got, event)
			}
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%v (-want +got):\n%s", &test.options, diff)
		}
	}
	_, err := configs.Watch(t.Context(), streaming(metav1.ListOptions{ResourceVersion: second + "000000"}))
	if !apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) {
		t.Errorf("a list from the future got %v", err)
	}
}

// A mirror is what a client believes: the version of each object by name.
type mirror map[string]string

func mirrorOf(list *corev1.PodList) mirror {
	m := mirror{}
	for _, pod := range list.Items {
		m[pod.Name] = pod.ResourceVersion
	}
	return m
}

// follow applies a watch's events until the pod "last" is marked as the end. It objects to any that is out of place.
func (m mirror) follow(w watch.Interface, version string) error {
	defer w.Stop()
	for event := range w.ResultChan() {
		pod, isPod := event.Object.(*corev1.Pod)
		if !isPod {
			return fmt.Errorf("got %v", event.Object)
		}
		if event.Type == watch.Bookmark {
			version = pod.ResourceVersion
			continue
		}
		// Initial events have no order, and the version is empty until they end.
		if order, _ := resourceversion.CompareResourceVersion(pod.ResourceVersion, version); version != "" && order <= 0 {
			return fmt.Errorf("version %s came after %s", pod.ResourceVersion, version)
		} else if version != "" {
			version = pod.ResourceVersion
		}
		if _, known := m[pod.Name]; known == (event.Type == watch.Added) {
			return fmt.Errorf("%s was %s at %s, and known: %v", pod.Name, event.Type, pod.ResourceVersion, known)
		}
		if m[pod.Name] = pod.ResourceVersion; event.Type == watch.Deleted {
			delete(m, pod.Name)
		}
		if pod.Annotations["end"] != "" {
			return nil
		}
	}
	return fmt.Errorf("the watch ended at %s", version)
}

// stir creates, binds, labels or deletes a pod. Whatever it draws may be refused, for a pod that is missing or has a node.
func stir(ctx context.Context, pods corev1client.PodInterface, random *rand.Rand, nodes []string) {
	pod := newPod(fmt.Sprint("pod-", random.IntN(8)))
	pod.Spec.SchedulerName = "none"
	switch node := nodes[random.IntN(len(nodes))]; random.IntN(5) {
	case 0, 1:
		_, _ = pods.Create(ctx, pod, create)
		_ = pods.Bind(ctx, &corev1.Binding{ObjectMeta: named(pod.Name), Target: corev1.ObjectReference{Name: node}}, create)
	case 2, 3:
		_, _ = pods.Patch(ctx, pod.Name, types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"labels":{"n":"%d"}}}`, random.IntN(2)), metav1.PatchOptions{})
	default:
		_ = pods.Delete(ctx, pod.Name, *metav1.NewDeleteOptions(0))
	}
}

func TestWatchesThatBeginAmidWritesMissAndRepeatNothing(t *testing.T) {
	ns := newNamespace(t)
	pods, nodes := admin.CoreV1().Pods(ns), []string{ns + "-a", ns + "-b"}
	last := newPod("last")
	last.Labels, last.Spec.NodeName = map[string]string{"n": "1"}, nodes[0]
	ok(pods.Create(t.Context(), last, create))(t)
	selections := []metav1.ListOptions{
		{}, {LabelSelector: "n=1"}, {FieldSelector: "spec.nodeName=" + nodes[0]}, {FieldSelector: "spec.nodeName=" + nodes[0], LabelSelector: "n=1"},
	}
	var writers, watchers sync.WaitGroup
	for seed := range uint64(3) {
		writers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 150 {
				stir(t.Context(), pods, random, nodes)
			}
		})
	}
	mirrors := make([]mirror, 48)
	for i := range mirrors {
		options := selections[i%len(selections)]
		list := ok(pods.List(t.Context(), options))(t)
		// A list by node comes from an index, unless it is of an exact version.
		exact := options
		exact.ResourceVersion, exact.ResourceVersionMatch = list.ResourceVersion, metav1.ResourceVersionMatchExact
		if diff := cmp.Diff(ok(pods.List(t.Context(), exact))(t), list); diff != "" {
			t.Errorf("listing %v (-exact +present):\n%s", &options, diff)
		}
		if mirrors[i] = (mirror{}); i%3 == 0 {
			options = streaming(options)
		} else {
			mirrors[i], options.ResourceVersion = mirrorOf(list), list.ResourceVersion
		}
		w := ok(pods.Watch(t.Context(), options))(t)
		watchers.Go(func() {
			if err := mirrors[i].follow(w, options.ResourceVersion); err != nil {
				t.Errorf("watching %v: %v", &options, err)
			}
		})
	}
	writers.Wait()
	patch(t, "/api/v1/namespaces/"+ns+"/pods/last", "merge-patch+json", `{"metadata":{"annotations":{"end":"yes"}}}`).want(t, http.StatusOK)
	watchers.Wait()
	for i, got := range mirrors {
		if want := mirrorOf(ok(pods.List(t.Context(), selections[i%len(selections)]))(t)); !maps.Equal(got, want) || len(want) == 0 {
			t.Errorf("watch %d ended with %v, want %v", i, got, want)
		}
	}
}

func TestPodsOfANodeComeInPages(t *testing.T) {
	ns := newNamespace(t)
	pods := admin.CoreV1().Pods(ns)
	for _, name := range []string{"a", "b", "c"} {
		pod := newPod(name)
		pod.Spec.NodeName = ns
		ok(pods.Create(t.Context(), pod, create))(t)
	}
	var pages []string
	for options := (metav1.ListOptions{FieldSelector: "spec.nodeName=" + ns, Limit: 2}); len(pages) == 0 || options.Continue != ""; {
		list := ok(pods.List(t.Context(), options))(t)
		pages, options.Continue = append(pages, strings.Join(slices.Sorted(maps.Keys(mirrorOf(list))), " ")), list.Continue
	}
	if want := []string{"a b", "c"}; !slices.Equal(pages, want) {
		t.Errorf("got the pages %q, want %q", pages, want)
	}
}

func TestShardsSplitListsAndWatches(t *testing.T) {
	const count = 40
	ns := newNamespace(t)
	pods := admin.CoreV1().Pods(ns)
	before := ok(pods.List(t.Context(), metav1.ListOptions{}))(t).ResourceVersion
	for i := range count {
		pod := newPod(fmt.Sprintf("pod-%02d", i))
		pod.Spec.NodeName = ns
		ok(pods.Create(t.Context(), pod, create))(t)
	}
	for _, byNode := range []string{"", "spec.nodeName=" + ns} {
		listed := 0
		for _, span := range []string{"'0x0000000000000000', '0x8000000000000000'", "'0x8000000000000000', '0x10000000000000000'"} {
			options := metav1.ListOptions{FieldSelector: byNode, ShardSelector: "shardRange(object.metadata.uid, " + span + ")"}
			list := ok(pods.List(t.Context(), options))(t)
			if listed += len(list.Items); list.ShardInfo == nil {
				t.Errorf("a list with %+v does not say that it is a shard", options)
			}
			options.ResourceVersion = before
			w := ok(pods.Watch(t.Context(), options))(t)
			for _, pod := range list.Items {
				if got := next(t, w); got != "ADDED "+pod.Name {
					t.Fatalf("a watch with %+v brought %s where the list has %s", options, got, pod.Name)
				}
			}
			w.Stop()
		}
		if listed != count {
			t.Errorf("with the fields %q, the shards hold %d pods, want %d", byNode, listed, count)
		}
	}
}

func TestEachViewOfAKindGetsItsOwnVersionInATable(t *testing.T) {
	ns := newNamespace(t)
	streams := map[string]io.ReadCloser{}
	for version, path := range map[string]string{"v1": "/api/v1", "events.k8s.io/v1": "/apis/events.k8s.io/v1"} {
		streams[version] = ok(admin.CoreV1().RESTClient().Get().AbsPath(path, "namespaces", ns, "events").Param("watch", "1").Param("includeObject", "Object").
			SetHeader("Accept", "application/json;as=Table;g=meta.k8s.io;v=v1").Stream(t.Context()))(t)
		defer streams[version].Close()
	}
	ok(admin.CoreV1().Events(ns).Create(t.Context(), &corev1.Event{ObjectMeta: named("seen"), InvolvedObject: corev1.ObjectReference{Namespace: ns}}, create))(t)
	for version, stream := range streams {
		var event struct {
			Object struct {
				Rows []struct{ Object metav1.TypeMeta }
			}
		}
		must(t, json.NewDecoder(stream).Decode(&event))
		if rows := event.Object.Rows; len(rows) != 1 || rows[0].Object.APIVersion != version {
			t.Errorf("a watch of %s got %+v", version, rows)
		}
	}
}

func TestAWatchOfACustomResourceResumesAcrossAChangeOfItsDefinition(t *testing.T) {
	const group = "watched.example"
	ns := newNamespace(t)
	path := defineWidgets(t, group, ns)
	add := func(name string) {
		post(t, path, fmt.Sprintf("{apiVersion: %s/v1, kind: Widget, metadata: {name: %s}}", group, name)).want(t, http.StatusCreated)
	}
	begin := func(version, from string) watch.Interface {
		widgets := dynamic.NewForConfigOrDie(cluster.Config).Resource(schema.GroupVersionResource{Group: group, Version: version, Resource: "widgets"})
		return ok(widgets.Namespace(ns).Watch(t.Context(), metav1.ListOptions{ResourceVersion: from}))(t)
	}
	old := begin("v1", "")
	add("a")
	seen := (<-old.ResultChan()).Object.(metav1.Object).GetResourceVersion()
	patch(t, crds+"/widgets."+group, "json-patch+json", `[{"op": "add", "path": "/spec/versions/-",
		"value": {"name": "v2", "served": true, "storage": false, "schema": {"openAPIV3Schema": {"type": "object"}}}}]`).want(t, http.StatusOK)
	for range old.ResultChan() {
	}
	add("b")
	resumed := map[string]watch.Interface{"v1": begin("v1", seen), "v2": begin("v2", seen)}
	for _, name := range []string{"b", "c"} {
		if name == "c" {
			add(name)
		}
		for version, w := range resumed {
			event := <-w.ResultChan()
			if got, isWidget := event.Object.(*unstructured.Unstructured); !isWidget || got.GetName() != name || got.GetAPIVersion() != group+"/"+version {
				t.Errorf("a watch of %s got %v, want %s", version, event, name)
			}
		}
	}
}

func TestOnlyNodesAreSentNoManagedFields(t *testing.T) {
	ns := newNamespace(t)
	add := func(name string) {
		post(t, "/api/v1/namespaces/"+ns+"/services", "{metadata: {name: "+name+"}, spec: {clusterIP: None}}").want(t, http.StatusCreated)
	}
	add("before")
	node := clientFor(t, "system:node:a", "system:nodes")
	nodes := ok(node.CoreV1().Services(ns).Watch(t.Context(), metav1.ListOptions{}))(t)
	admins := ok(admin.CoreV1().Services(ns).Watch(t.Context(), metav1.ListOptions{}))(t)
	add("after")
	for _, name := range []string{"before", "after"} {
		lean, whole := (<-nodes.ResultChan()).Object.(*corev1.Service), (<-admins.ResultChan()).Object.(*corev1.Service)
		if whole.Name != name || len(whole.ManagedFields) == 0 {
			t.Errorf("in place of %s, an administrator got %v", name, whole)
		}
		whole.ManagedFields = nil
		if diff := cmp.Diff(whole, lean); diff != "" {
			t.Errorf("a node got (-want +got):\n%s", diff)
		}
	}
}

func TestANodesWatchOutlastsTheFiltersUntilItsTimeIsUp(t *testing.T) {
	node := ok(cluster.ConfigFor("system:node:a", "system:nodes"))(t)
	send(t, node, http.MethodGet, "/api/v1/services?watch=1&resourceVersion=x", "").want(t, http.StatusBadRequest)
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() {
		send(t, node, http.MethodGet, "/api/v1/namespaces/default/services?watch=1&timeoutSeconds=2", "").want(t, http.StatusOK, `"name":"kubernetes"`)
	})
	eventually(t, "a watch is served with no filter beneath it", func() bool {
		return slices.ContainsFunc(strings.Split(fetch(t, "/debug/pprof/goroutine?debug=1").body, "\n\n"), func(stack string) bool {
			return strings.Contains(stack, "WatchServer") && !strings.Contains(stack, "/filters.")
		})
	})
}
