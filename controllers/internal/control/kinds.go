package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// A Kind is something that the API serves, at its preferred version.
type Kind struct {
	schema.GroupVersionKind
	Resource   schema.GroupVersionResource
	Namespaced bool
	Verbs      []string
}

// Stored reports whether objects of the kind last, which reviews and metrics do not.
func (k Kind) Stored() bool {
	return slices.Contains(k.Verbs, "list") && slices.Contains(k.Verbs, "delete")
}

// IsEvent reports whether this is one of the two kinds of Event, which are many and expire by themselves.
func (k Kind) IsEvent() bool {
	return k.Kind == "Event" && (k.Group == "" || k.Group == "events.k8s.io")
}

// Kinds is what discovery last said.
type Kinds struct {
	Mapper    meta.ResettableRESTMapper
	Discovery discovery.CachedDiscoveryInterface

	known     atomic.Pointer[map[schema.GroupKind]Kind]
	recovered []func()

	refreshing sync.Mutex
	incomplete bool
}

func newKinds(config *rest.Config, httpClient *http.Client) (*Kinds, error) {
	live, err := discovery.NewDiscoveryClientForConfigAndClient(config, httpClient)
	if err != nil {
		return nil, err
	}
	cached := memory.NewMemCacheClient(live)
	k := &Kinds{Discovery: cached, Mapper: restmapper.NewDeferredDiscoveryRESTMapper(cached)}
	k.known.Store(&map[schema.GroupKind]Kind{})
	return k, nil
}

// Get returns a kind, if the API is known to serve it.
func (k *Kinds) Get(kind schema.GroupKind) (Kind, bool) {
	found, ok := (*k.known.Load())[kind]
	return found, ok
}

// All returns the known kinds, in no order.
func (k *Kinds) All() []Kind { return slices.Collect(maps.Values(*k.known.Load())) }

// OnRecovery calls a function, which must not block, when discovery is complete again after an error.
func (k *Kinds) OnRecovery(recovered func()) { k.recovered = append(k.recovered, recovered) }

// Refresh asks the API again. The kinds of a group that does not answer are not forgotten.
func (k *Kinds) Refresh() error {
	k.refreshing.Lock()
	defer k.refreshing.Unlock()
	k.Mapper.Reset()
	lists, err := k.Discovery.ServerPreferredResources()
	known := map[schema.GroupKind]Kind{}
	if err != nil {
		known, err = maps.Clone(*k.known.Load()), fmt.Errorf("discovering kinds: %w", err)
	}
	if failed, isPartial := discovery.GroupDiscoveryFailedErrorGroups(err); isPartial {
		maps.DeleteFunc(known, func(_ schema.GroupKind, kind Kind) bool { return failed[kind.GroupVersion()] == nil })
	}
	for _, list := range lists {
		version, parseErr := schema.ParseGroupVersion(list.GroupVersion)
		if parseErr != nil {
			err = errors.Join(err, parseErr)
			continue
		}
		for _, r := range list.APIResources {
			if !strings.Contains(r.Name, "/") {
				kind := version.WithKind(r.Kind)
				known[kind.GroupKind()] = Kind{kind, version.WithResource(r.Name), r.Namespaced, r.Verbs}
			}
		}
	}
	k.known.Store(&known)
	if k.incomplete && err == nil {
		for _, recovered := range k.recovered {
			recovered()
		}
	}
	k.incomplete = err != nil
	return err
}

// CheckDefinitions fails if the last Refresh missed a custom kind. Discovery shows one a moment after it is
// served, and after a restart, and does not say that anything is missing.
func (m *Manager) CheckDefinitions(ctx context.Context) error {
	version := apiextensionsv1.SchemeGroupVersion
	all, err := m.Metadata.Resource(version.WithResource("customresourcedefinitions")).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("listing custom kinds: %w", err)
	}
	known := sets.New[string]()
	for _, kind := range m.Kinds.All() {
		known.Insert(kind.Resource.GroupResource().String())
	}
	for _, item := range all.Items {
		if known.Has(item.Name) || item.DeletionTimestamp != nil {
			continue
		}
		var crd apiextensionsv1.CustomResourceDefinition
		request := m.Kinds.Discovery.RESTClient().Get().AbsPath("/apis", version.String()).Resource("customresourcedefinitions").Name(item.Name)
		if err := Decode(ctx, request, &crd); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("reading the custom kind %s: %w", item.Name, err)
		}
		if apihelpers.IsCRDConditionTrue(&crd, apiextensionsv1.Established) &&
			slices.ContainsFunc(crd.Spec.Versions, func(v apiextensionsv1.CustomResourceDefinitionVersion) bool { return v.Served }) {
			return fmt.Errorf("discovery does not list %s yet", item.Name)
		}
	}
	return nil
}

// Decode sends a request and reads its answer as JSON, whatever kind that claims to be.
func Decode(ctx context.Context, r *rest.Request, into any) error {
	result := r.SetHeader("Accept", "application/json").Do(ctx)
	body, err := result.Raw()
	if err != nil {
		return result.Error()
	}
	return json.Unmarshal(body, into)
}

// discoveryLag holds the pauses between looks at discovery after a change, which it shows a little late.
var discoveryLag = []time.Duration{100 * time.Millisecond, time.Second, 6 * time.Second}

// followKinds keeps a metadata informer on each kind that no controller declared.
func (m *Manager) followKinds() {
	var looks atomic.Int32
	c := New(m, "discovery", 1, func(ctx context.Context, _ struct{}) (time.Duration, error) {
		var again time.Duration
		if look := int(looks.Add(1)) - 1; look < len(discoveryLag) {
			again = discoveryLag[look]
		}
		return again, errors.Join(m.Kinds.Refresh(), m.matchWatches(ctx))
	})
	c.Enqueue(struct{}{})
	m.OnAnyChange(func(kind schema.GroupKind, _, _ client.Object) {
		if kind.Group == "apiextensions.k8s.io" || kind.Group == "apiregistration.k8s.io" {
			looks.Store(0)
			c.EnqueueAfter(struct{}{}, 20*time.Millisecond) // Definitions come in bursts.
		}
	})
}

func (m *Manager) matchWatches(ctx context.Context) (err error) {
	for _, w := range m.allWatched() {
		if kind, served := m.Kinds.Get(w.kind.GroupKind()); !w.declared && (!served || kind.GroupVersionKind != w.kind) {
			m.mu.Lock()
			delete(m.watched, w.kind.GroupKind())
			m.mu.Unlock()
			err = errors.Join(err, m.cache.RemoveInformer(ctx, metadataOf(w.kind)))
		}
	}
	for _, kind := range m.Kinds.All() {
		if kind.Stored() && !kind.IsEvent() && slices.Contains(kind.Verbs, "watch") && m.lookup(kind.GroupKind()) == nil {
			_, watchErr := m.watch(ctx, kind.GroupVersionKind, metadataOf(kind.GroupVersionKind), false)
			err = errors.Join(err, watchErr)
		}
	}
	return err
}
