package wherrytest

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	apiextensionsclient "k8s.io/apiextensions-api/pkg/client/clientset/clientset/typed/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/yaml"
)

// WithCRDs installs the CustomResourceDefinitions in some files, or in the YAML and JSON files of some folders, such as
// config/crd/bases. They are served when the start returns. A path that holds none is an error.
func WithCRDs(paths ...string) Option { return func(s *settings) { s.crds = append(s.crds, paths...) } }

// readAll returns the objects of one kind at a path, and passes over all others.
func readAll[T any](path, kind string) ([]*T, error) {
	files := []string{path}
	if entries, err := os.ReadDir(path); err == nil {
		files = nil
		for _, entry := range entries {
			if slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(entry.Name())) {
				files = append(files, filepath.Join(path, entry.Name()))
			}
		}
	}
	var objects []*T
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		for documents := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(bytes.TrimPrefix(text, []byte("\ufeff"))))); err == nil; {
			var document []byte
			var head metav1.TypeMeta
			if document, err = documents.Read(); err == nil {
				err = yaml.Unmarshal(document, &head)
			}
			if err == nil && head.Kind == kind {
				objects = append(objects, new(T))
				err = yaml.UnmarshalStrict(document, objects[len(objects)-1])
			}
			if err != nil && !errors.Is(err, io.EOF) {
				return nil, fmt.Errorf("reading %s: %w", file, err)
			}
		}
	}
	return objects, nil
}

type writer[T any] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

// put replaces what an earlier start on the same data folder has installed.
func put[T metav1.Object](ctx context.Context, client writer[T], obj T) error {
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		old, err := client.Get(ctx, obj.GetName(), metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			_, err = client.Create(ctx, obj, metav1.CreateOptions{})
		} else if err == nil {
			obj.SetResourceVersion(old.GetResourceVersion())
			_, err = client.Update(ctx, obj, metav1.UpdateOptions{})
		}
		return err
	})
}

// await gives a part of the server time to notice a write.
func await(ctx context.Context, noticed wait.ConditionWithContextFunc) error {
	return wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, time.Minute, true, noticed)
}

func (c *Cluster) installCRDs(ctx context.Context, s settings) error {
	client, err := apiextensionsclient.NewForConfig(c.Config)
	if err != nil {
		return err
	}
	var all []*apiextensionsv1.CustomResourceDefinition
	for _, path := range s.crds {
		crds, err := readAll[apiextensionsv1.CustomResourceDefinition](path, "CustomResourceDefinition")
		if err != nil || len(crds) == 0 {
			return cmp.Or(err, fmt.Errorf("%s holds no CustomResourceDefinition", path))
		}
		all = append(all, crds...)
	}
	for _, crd := range all {
		if conversion := crd.Spec.Conversion; conversion != nil && conversion.Webhook != nil && s.webhookServer != nil {
			s.webhookServer.takeOverConversion(conversion.Webhook)
		}
		if err := put(ctx, client.CustomResourceDefinitions(), crd); err != nil {
			return fmt.Errorf("installing %s: %w", crd.Name, err)
		}
	}
	catalog := discovery.NewDiscoveryClient(client.RESTClient())
	for _, crd := range all {
		if err := await(ctx, func(context.Context) (bool, error) { return isDiscovered(catalog, crd), nil }); err != nil {
			return fmt.Errorf("waiting for %s to be served; does another have one of its names? %w", crd.Name, err)
		}
	}
	return nil
}

// isDiscovered asks in both forms of discovery, since clients use either.
func isDiscovered(catalog *discovery.DiscoveryClient, crd *apiextensionsv1.CustomResourceDefinition) bool {
	_, aggregated, _ := catalog.ServerGroupsAndResources()
	for _, version := range crd.Spec.Versions {
		name := crd.Spec.Group + "/" + version.Name
		hasIt := func(list *metav1.APIResourceList) bool {
			return list.GroupVersion == name && slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == crd.Spec.Names.Plural })
		}
		if single, err := catalog.ServerResourcesForGroupVersion(name); version.Served && (err != nil || !hasIt(single) || !slices.ContainsFunc(aggregated, hasIt)) {
			return false
		}
	}
	return true
}
