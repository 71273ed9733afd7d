// Package compat compares Wherry's API with upstream's. The tests with the build tag upstream ask a real
// upstream cluster; the others go by the answers that it gave, which are recorded in testdata.
package compat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
)

// Kinds are unknown until a file is read, so objects are unstructured here.
type object = unstructured.Unstructured

const seedNamespace = "seeds"

// A cluster is one side of the comparison.
type cluster struct {
	kubernetes.Interface
	dynamic dynamic.Interface
	mapper  meta.RESTMapper
}

func connect(config *rest.Config) *cluster {
	config.WarningHandler = rest.NoWarnings{}
	client := kubernetes.NewForConfigOrDie(config)
	return &cluster{client, dynamic.NewForConfigOrDie(config), restmapper.NewDeferredDiscoveryRESTMapper(memory.NewMemCacheClient(client.Discovery()))}
}

func (c *cluster) resource(obj *object) (dynamic.ResourceInterface, error) {
	gvk := obj.GroupVersionKind()
	mapping, err := c.mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
	if err != nil {
		return nil, err
	}
	if mapping.Scope.Name() == meta.RESTScopeNameRoot {
		return c.dynamic.Resource(mapping.Resource), nil
	}
	return c.dynamic.Resource(mapping.Resource).Namespace(cmp.Or(obj.GetNamespace(), seedNamespace)), nil
}

// ensureNamespace returns once pods can be created in the namespace.
func (c *cluster) ensureNamespace(t *testing.T, name string) {
	t.Helper()
	_, err := c.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{Name: name}, metav1.CreateOptions{})
	if apierrors.IsInvalid(err) {
		return
	}
	if err != nil && !apierrors.IsAlreadyExists(err) {
		t.Fatal(err)
	}
	if err := wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
		_, err := c.CoreV1().ServiceAccounts(name).Get(ctx, "default", metav1.GetOptions{})
		return err == nil, nil
	}); err != nil {
		t.Fatalf("waiting for the default service account of %s: %v", name, err)
	}
}

// An outcome is what a server made of a request.
type outcome struct {
	stored *object
	err    error
}

var dryRun = []string{metav1.DryRunAll}

func (c *cluster) tryCreate(ctx context.Context, obj *object) outcome {
	resource, err := c.resource(obj)
	if err != nil {
		return outcome{err: err}
	}
	stored, err := resource.Create(ctx, obj, metav1.CreateOptions{DryRun: dryRun, FieldValidation: metav1.FieldValidationStrict})
	return outcome{stored, err}
}

// tryUpdate sends the change from seed to obj as a merge patch, so that what the server has added stays.
func (c *cluster) tryUpdate(ctx context.Context, seed, obj *object) outcome {
	resource, err := c.resource(seed)
	if err != nil {
		return outcome{err: err}
	}
	before, _ := seed.MarshalJSON()
	after, _ := obj.MarshalJSON()
	patch, err := jsonpatch.CreateMergePatch(before, after)
	if err != nil {
		return outcome{err: err}
	}
	stored, err := resource.Patch(ctx, seed.GetName(), types.MergePatchType, patch, metav1.PatchOptions{DryRun: dryRun})
	return outcome{stored, err}
}

// verdict is "accepted", or the reason for a refusal.
func (o outcome) verdict() string {
	switch {
	case o.err == nil:
		return "accepted"
	case meta.IsNoMatchError(o.err):
		return "NoSuchKind"
	}
	return string(cmp.Or(apierrors.ReasonForError(o.err), "Unknown"))
}

// readObjects returns the documents of a file that are objects, up to the first that is not YAML.
func readObjects(path string) ([]*object, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var objects []*object
	for decoder := yaml.NewYAMLOrJSONDecoder(file, 4096); ; {
		var raw runtime.RawExtension
		if err := decoder.Decode(&raw); errors.Is(err, io.EOF) {
			return objects, nil
		} else if err != nil {
			return objects, fmt.Errorf("%s: %w", path, err)
		}
		if obj := new(object); obj.UnmarshalJSON(raw.Raw) == nil && !strings.HasSuffix(obj.GetKind(), "List") {
			objects = append(objects, obj)
		}
	}
}
