package store

import (
	"context"
	"fmt"
	goruntime "runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/client-go/kubernetes/scheme"
)

const patience = 20 * time.Second

// A rig is the storage of pods on an etcd of its own.
type rig struct {
	*testing.T
	client *clientv3.Client
	feed   *feed
	pods   storage.Interface
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// newRig leaves the feed to be started, and lets a test come between it and etcd.
func newRig(t *testing.T, between func(clientv3.Watcher) clientv3.Watcher) *rig {
	r, config := &rig{T: t}, embed.NewConfig()
	config.Dir, config.ListenPeerUrls, config.ListenClientUrls = t.TempDir(), nil, nil
	config.TickMs, config.ElectionMs, config.ZapLoggerBuilder = 10, 50, embed.NewZapLoggerBuilder(zap.NewNop())
	etcd, err := embed.StartEtcd(config)
	r.must(err)
	t.Cleanup(etcd.Close)
	<-etcd.Server.ReadyNotify()
	r.client = v3client.New(etcd.Server)
	t.Cleanup(func() { _ = r.client.Close() })
	if between != nil {
		r.client.Watcher = between(r.client.Watcher)
	}
	backend, err := NewBackend(r.client, "", []EncryptionKey{{Name: "key", Secret: make([]byte, 32)}})
	r.must(err)
	codec := runtime.NewCodec(scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion), scheme.Codecs.UniversalDeserializer())
	options, err := backend.BuiltIn(codec, nil, nil).GetRESTOptions(corev1.Resource("pods"), nil)
	r.must(err)
	pods, destroy, err := options.Decorator(options.StorageConfig, "/core/pods", nil, nil,
		func() runtime.Object { return &corev1.Pod{} }, func() runtime.Object { return &corev1.PodList{} }, nil,
		storage.IndexerFuncs{"spec.nodeName": func(obj runtime.Object) string { return obj.(*corev1.Pod).Spec.NodeName }}, nil)
	r.must(err)
	t.Cleanup(destroy)
	r.feed, r.pods = backend.feed, pods
	return r
}

func (r *rig) startFeed() (stop func()) {
	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	running.Go(func() { r.feed.run(ctx) })
	stop = func() { cancel(); running.Wait() }
	r.Cleanup(stop)
	<-r.feed.started
	return stop
}

// add stores a pod, and returns its version.
func (r *rig) add(name, node string) string {
	r.Helper()
	pod := &corev1.Pod{Namespace: "ns", Name: name, Spec: corev1.PodSpec{NodeName: node}}
	r.must(r.pods.Create(r.Context(), "/core/pods/ns/"+name, pod, pod, 0))
	return pod.ResourceVersion
}

func (r *rig) compact(version string) {
	r.Helper()
	revision, err := strconv.ParseInt(version, 10, 64)
	r.must(err)
	_, err = r.client.Compact(r.Context(), revision)
	r.must(err)
}

// onNode selects the pods of a node, or all if it has no name.
func onNode(node, version string) storage.ListOptions {
	selection := storage.SelectionPredicate{
		Label: labels.Everything(), Field: fields.Everything(), AllowWatchBookmarks: true,
		GetAttrs: func(obj runtime.Object) (labels.Set, fields.Set, error) {
			return nil, fields.Set{"spec.nodeName": obj.(*corev1.Pod).Spec.NodeName}, nil
		},
	}
	if node != "" {
		selection.Field = fields.OneTermEqualSelector("spec.nodeName", node)
	}
	return storage.ListOptions{ResourceVersion: version, Recursive: true, Predicate: selection}
}

func (r *rig) watch(node, version string) watch.Interface {
	r.Helper()
	w, err := r.pods.Watch(r.Context(), "/core/pods", onNode(node, version))
	r.must(err)
	r.Cleanup(w.Stop)
	return w
}

func (r *rig) wantListed(node string, want ...string) {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	var list corev1.PodList
	r.must(r.pods.GetList(ctx, "/core/pods", onNode(node, ""), &list))
	var got []string
	for _, pod := range list.Items {
		got = append(got, pod.Name)
	}
	if !slices.Equal(got, want) {
		r.Fatalf("%s has the pods %q, want %q", node, got, want)
	}
}

func (r *rig) wantEvents(w watch.Interface, want ...string) {
	r.Helper()
	for _, wanted := range want {
		got := "nothing"
		select {
		case event := <-w.ResultChan():
			switch obj := event.Object.(type) {
			case nil:
				got = "the end"
			case *metav1.Status:
				got = fmt.Sprint(obj.Code)
			case runtime.CacheableObject:
				got = fmt.Sprint(event.Type, " ", obj.GetObject().(*corev1.Pod).Name)
			case *corev1.Pod:
				got = fmt.Sprint(event.Type, " ", obj.ResourceVersion)
			}
		case <-time.After(patience):
		}
		if got != wanted {
			r.Fatalf("got %s, want %s", got, wanted)
		}
	}
}

func TestOnlyAWatchThatLacksCompactedChangesIsTooOld(t *testing.T) {
	r := newRig(t, nil)
	r.startFeed()
	first := r.add("a", "quiet")
	r.add("b", "busy")
	last := r.add("c", "busy")
	r.wantListed("busy", "b", "c")
	r.compact(last)
	r.wantEvents(r.watch("", first), "410", "the end")
	r.wantEvents(r.watch("busy", first), "410", "the end")
	quiet, current := r.watch("quiet", first), r.watch("", last)
	r.add("d", "quiet")
	r.wantEvents(quiet, "ADDED d")
	r.wantEvents(current, "ADDED d")
}

// Clients take a 429 as a reason to try again in silence.
func TestAWatchSaysWhenAnObjectCannotBeRead(t *testing.T) {
	r := newRig(t, nil)
	r.startFeed()
	before := r.add("a", "node")
	open := r.watch("", before)
	_, err := r.client.Put(t.Context(), "/registry/core/pods/ns/b", "no pod")
	r.must(err)
	r.wantEvents(open, "500", "the end")
	r.wantEvents(r.watch("", before), "500", "the end")
	r.wantEvents(r.watch("", ""), "ADDED "+before, "500", "the end")
}

// heldWatches opens no watch until its channel is closed.
type heldWatches struct {
	clientv3.Watcher
	released chan struct{}
}

func (h heldWatches) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	select {
	case <-h.released:
	case <-ctx.Done():
	}
	return h.Watcher.Watch(ctx, key, opts...)
}

func TestAFeedBehindACompactionEndsItsWatchesAndStartsAgain(t *testing.T) {
	released := make(chan struct{})
	r := newRig(t, func(w clientv3.Watcher) clientv3.Watcher { return heldWatches{w, released} })
	first := r.add("a", "node")
	r.startFeed()
	open := r.watch("node", first)
	r.must(r.pods.Delete(t.Context(), "/core/pods/ns/a", &corev1.Pod{}, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{}))
	last := r.add("b", "node")
	r.compact(last)
	close(released)

	r.wantEvents(open, "the end")
	r.wantEvents(r.watch("node", first), "410")
	r.wantListed("node", "b")
	fresh := r.watch("node", last)
	r.add("c", "node")
	r.wantEvents(fresh, "ADDED c")
}

func TestABookmarkFollowsAllThatItCoversAndComesOnce(t *testing.T) {
	r := newRig(t, nil)
	r.startFeed()
	first := r.add("a", "other")
	unasked := onNode("node", first)
	unasked.Predicate.AllowWatchBookmarks = false
	plain, err := r.pods.Watch(t.Context(), "/core/pods", unasked)
	r.must(err)
	marked := r.watch("node", first)
	r.add("b", "node")
	last := r.add("c", "other")
	r.wantListed("other", "a", "c")
	for turn := range uint(2 * bookmarkTurns) {
		r.feed.bookmark(turn % bookmarkTurns)
	}
	r.add("d", "node")
	r.wantEvents(marked, "ADDED b", "BOOKMARK "+last, "ADDED d")
	r.wantEvents(plain, "ADDED b", "ADDED d")
}

func TestAListDoesNotWaitForAFeedThatHasStopped(t *testing.T) {
	r := newRig(t, nil)
	r.startFeed()()
	r.add("a", "node")
	r.wantListed("node", "a")
}

func TestReplaysThatAreGivenUpLeaveNoStreamOpen(t *testing.T) {
	r := newRig(t, nil)
	r.startFeed()
	first := r.add("a", "node")
	r.add("b", "node")
	r.wantListed("node", "a", "b")
	before := goruntime.NumGoroutine()
	const watches = 100
	for range watches {
		w := r.watch("", first)
		w.Stop()
		for range w.ResultChan() {
		}
	}
	// A stream has several goroutines.
	if wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, patience, true, func(context.Context) (bool, error) {
		return goruntime.NumGoroutine() < before+watches/10, nil
	}) != nil {
		t.Errorf("%d goroutines became %d", before, goruntime.NumGoroutine())
	}
}

// oldEtcd must not be asked for progress.
type oldEtcd struct {
	clientv3.Watcher
	t *testing.T
}

func (o oldEtcd) RequestProgress(context.Context) error {
	o.t.Error("etcd was asked for progress")
	return nil
}

func TestWatchesAndListsDoWithoutReportsOfProgress(t *testing.T) {
	r := newRig(t, func(w clientv3.Watcher) clientv3.Watcher { return oldEtcd{w, t} })
	r.feed.trustsProgress = func() bool { return false }
	anotherTenantWrites := func() {
		_, err := r.client.Put(t.Context(), "theirs", "")
		r.must(err)
	}
	first := r.add("a", "node")
	r.add("b", "node")
	anotherTenantWrites()
	r.startFeed()
	seat := flowcontrol.NewInitializationSignal()
	w, err := r.pods.Watch(flowcontrol.WithInitializationSignal(t.Context(), seat), "/core/pods", onNode("node", first))
	r.must(err)
	r.wantEvents(w, "ADDED b")
	seat.Wait()
	r.add("c", "node")
	r.wantEvents(w, "ADDED c")
	r.add("d", "node")
	r.wantEvents(w, "ADDED d")
	anotherTenantWrites()
	r.wantListed("node", "a", "b", "c", "d")
}
