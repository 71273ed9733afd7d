package namespace

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/cluster"
)

const defaultAccount = "default"

// AddContents adds the controller that keeps the default service account and the cluster's CA in every namespace.
func AddContents(m *control.Manager) {
	f := &furnisher{m: m, ca: m.Config.CAData, accounts: m.MetadataCache(corev1.SchemeGroupVersion.WithKind("ServiceAccount"))}
	if len(f.ca) == 0 && m.Config.CAFile != "" {
		var err error
		f.ca, err = os.ReadFile(m.Config.CAFile)
		m.Check("reading the cluster's CA", err)
	}
	c := control.For(m, "namespace-contents", m.Cache[*corev1.Namespace](), f.reconcile)
	f.accounts.OnChange(func(old, now *metav1.PartialObjectMetadata) {
		if now == nil && old.Name == defaultAccount {
			c.Enqueue(control.Key{Name: old.Namespace})
		}
	})
	m.MetadataCache(corev1.SchemeGroupVersion.WithKind("ConfigMap")).OnChange(func(old, _ *metav1.PartialObjectMetadata) {
		if old != nil && old.Name == cluster.RootCAConfigMap {
			c.Enqueue(control.Key{Name: old.Namespace})
		}
	})
}

type furnisher struct {
	m        *control.Manager
	ca       []byte
	accounts control.Store[*metav1.PartialObjectMetadata]
}

func (f *furnisher) reconcile(ctx context.Context, ns *corev1.Namespace) (time.Duration, error) {
	if ns.DeletionTimestamp != nil {
		return 0, nil
	}
	var err error
	if f.accounts.Get(ns.Name, defaultAccount) == nil {
		err = f.m.Create(ctx, &corev1.ServiceAccount{Namespace: ns.Name, Name: defaultAccount})
	}
	return 0, errors.Join(err, f.publishCA(ctx, ns.Name))
}

// publishCA reads from the server, since the cache holds no ConfigMap's data.
func (f *furnisher) publishCA(ctx context.Context, namespace string) error {
	data := map[string]string{corev1.ServiceAccountRootCAKey: string(f.ca)}
	published := &corev1.ConfigMap{Namespace: namespace, Name: cluster.RootCAConfigMap}
	err := f.m.Live.Get(ctx, control.KeyOf(published), published)
	switch {
	case apierrors.IsNotFound(err):
		published.Data = data
		err = f.m.Create(ctx, published)
	case err == nil && !maps.Equal(published.Data, data):
		published.Data = data
		err = f.m.Update(ctx, published)
	}
	if err != nil {
		return fmt.Errorf("publishing the cluster's CA: %w", err)
	}
	return nil
}
