// Package store keeps API objects in etcd. All resources share one client; what Wherry adds to the
// apiserver library's storage is watches that share one feed, unique claims, and errors fit for clients.
package store

import (
	"context"
	"fmt"
	"path"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	etcdkube "go.etcd.io/etcd/client/v3/kubernetes"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/identity"
	"k8s.io/client-go/tools/cache"
)

// The layout of keys is part of the data format: /registry/GROUP/RESOURCE/[NAMESPACE/]NAME, with "core"
// for the legacy group. Custom resources have a root of their own, so that a definition which takes
// the name of a built-in resource can never reach its objects.
const (
	builtInRoot = "/registry"
	customRoot  = "/custom"
)

// MaxObjectBytes is the size of the largest object that can be stored.
const MaxObjectBytes = 1536 << 10

// A Backend makes the storage of each resource.
type Backend struct {
	client    *clientv3.Client
	secrets   value.Transformer
	feed      *feed
	compactor *compactor
	disk      disk
}

// NewBackend returns a backend that encrypts Secrets with the first of keys, and reads them with any.
// dir is the folder of the store, if that is on this host.
func NewBackend(client *clientv3.Client, dir string, keys []EncryptionKey) (*Backend, error) {
	secrets, err := newEncryption(keys)
	if err != nil {
		return nil, fmt.Errorf("preparing the encryption of Secrets: %w", err)
	}
	return &Backend{client: guarded(client, disk(dir)), secrets: secrets, feed: newFeed(client), compactor: &compactor{kv: client.KV}, disk: disk(dir)}, nil
}

// Check fails unless this server is in touch with most of the store's members, and its own is not stuck on the disk.
func (b *Backend) Check(ctx context.Context) error {
	_, err := currentRevision(clientv3.WithRequireLeader(ctx), b.client)
	return err
}

// Run feeds watches and compacts the store's history until ctx ends.
func (b *Backend) Run(ctx context.Context) {
	var compacting sync.WaitGroup
	defer compacting.Wait()
	compacting.Go(func() { b.compactor.run(ctx) })
	b.feed.run(ctx)
}

// BuiltIn returns the storage options of built-in resources that codec encodes in the given version.
// claims may be nil.
func (b *Backend) BuiltIn(codec runtime.Codec, version runtime.GroupVersioner, claims ClaimFunc) generic.RESTOptionsGetter {
	return optionsGetter{backend: b, root: builtInRoot, codec: codec, version: version, claims: claims}
}

// Custom returns the storage options of custom resources, which are stored as JSON.
func (b *Backend) Custom() generic.RESTOptionsGetter {
	return optionsGetter{backend: b, root: customRoot, codec: unstructured.UnstructuredJSONScheme}
}

// Key is where etcd holds a cluster-scoped, built-in object. For other built-in resources, it is the folder of a namespace.
func Key(resource schema.GroupResource, name string) string {
	return path.Join(builtInRoot, resourcePrefix(resource), name)
}

// HoldsAny reports whether a namespace has an object of a built-in resource.
func (b *Backend) HoldsAny(ctx context.Context, resource schema.GroupResource, namespace string) (bool, error) {
	response, err := b.client.Get(ctx, Key(resource, namespace)+"/", clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return false, translate(ctx, err)
	}
	return response.Count > 0, nil
}

func resourcePrefix(resource schema.GroupResource) string {
	if resource.Group == corev1.GroupName {
		return "core/" + resource.Resource
	}
	return resource.Group + "/" + resource.Resource
}

type optionsGetter struct {
	backend *Backend
	root    string
	codec   runtime.Codec
	version runtime.GroupVersioner
	claims  ClaimFunc
}

func (g optionsGetter) GetRESTOptions(resource schema.GroupResource, _ runtime.Object) (generic.RESTOptions, error) {
	config := storagebackend.NewDefaultConfig(g.root, g.codec)
	config.EncodeVersioner = g.version
	return generic.RESTOptions{
		StorageConfig:           config.ForResource(resource),
		Decorator:               g.newStorage,
		ResourcePrefix:          resourcePrefix(resource),
		EnableGarbageCollection: true,
		// Concurrent deletions share a write to disk.
		DeleteCollectionWorkers: 8,
	}, nil
}

func (g optionsGetter) newStorage(
	config *storagebackend.ConfigForResource, prefix string, _ generic.CacheKeyFunc, nameOf storage.ReverseKeyFunc,
	newFunc, newListFunc func() runtime.Object, _ storage.AttrFunc, indexed storage.IndexerFuncs, _ *cache.Indexers,
) (storage.Interface, factory.DestroyFunc, error) {
	client := &etcdkube.Client{Client: g.backend.client}
	client.Kubernetes = client
	if g.claims != nil {
		client.Kubernetes = claimingClient{Client: client, codec: config.Codec, claimsOf: g.claims}
	}
	transformer := identity.NewEncryptCheckTransformer()
	if config.GroupResource == corev1.Resource("secrets") {
		transformer = g.backend.secrets
	}
	versioner := storage.APIObjectVersioner{}
	raw, err := etcd3.New(client, g.backend.compactor, config.Codec, newFunc, newListFunc, nameOf, g.root, prefix,
		config.GroupResource, transformer, config.LeaseManagerConfig, etcd3.NewDefaultDecoder(config.Codec, versioner), versioner)
	if err != nil {
		return nil, nil, err
	}
	t := &topic{
		Interface: raw, feed: g.backend.feed, root: g.root, prefix: path.Join(g.root, prefix) + "/",
		codec: config.Codec, transformer: transformer, newObject: newFunc, subscriptions: map[route]sets.Set[*subscription]{},
	}
	for field, value := range indexed { // A kind has at most one.
		t.indexedField, t.indexedValue = field, value
	}
	t.feed.add(t)
	return translated{t, g.backend.disk}, sync.OnceFunc(func() {
		t.feed.remove(t)
		raw.Close()
	}), nil
}
