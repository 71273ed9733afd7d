package wherrytest_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"wherry.dev/wherry/wherrytest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	if err := wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return holds(), nil }); err != nil {
		t.Fatalf("waiting until %s: %v", what, err)
	}
}

// A tripwire is a log sink that keeps the stack of its first use while it is armed.
type tripwire struct {
	armed atomic.Bool
	stack atomic.Pointer[string]
}

func (w *tripwire) trip() *tripwire {
	if w.armed.Load() {
		w.stack.CompareAndSwap(nil, new(string(debug.Stack())))
	}
	return w
}

func (w *tripwire) Init(logr.RuntimeInfo)          {}
func (w *tripwire) Enabled(int) bool               { return w.trip() == nil }
func (w *tripwire) Info(int, string, ...any)       { w.trip() }
func (w *tripwire) Error(error, string, ...any)    { w.trip() }
func (w *tripwire) WithValues(...any) logr.LogSink { return w.trip() }
func (w *tripwire) WithName(string) logr.LogSink   { return w.trip() }

var rootLog, klogSink tripwire

func TestMain(m *testing.M) {
	ctrllog.SetLogger(logr.New(&rootLog))
	klog.SetLoggerWithOptions(logr.New(&klogSink), klog.ContextualLogger(true))
	m.Run()
}

// Any use of controller-runtime's root logger prints a stack trace in a process that has not set it within 30 s.
func TestClustersComeAndGoWithoutGlobalLoggers(t *testing.T) {
	rootLog.armed.Store(true)
	for round := range 2 {
		t.Run(fmt.Sprint("round ", round), func(t *testing.T) {
			first, second := wherrytest.Start(t, wherrytest.WithNodes(2), wherrytest.WithCRDs("testdata")), wherrytest.Start(t)
			exercise(t, kubernetes.NewForConfigOrDie(first))
			if nodes, err := kubernetes.NewForConfigOrDie(second).CoreV1().Nodes().List(t.Context(), metav1.ListOptions{}); err != nil || len(nodes.Items) > 0 {
				t.Errorf("a cluster beside it has the nodes %v: %v", nodes, err)
			}
		})
	}
	if rootLog.armed.Store(false); rootLog.stack.Load() != nil {
		t.Errorf("controller-runtime's root logger was used:\n%s", *rootLog.stack.Load())
	}
	if klog.Background().GetSink() != &klogSink {
		t.Error("klog's logger was replaced")
	}
}

func exercise(t *testing.T, c kubernetes.Interface) {
	ctx, labels := t.Context(), map[string]string{"app": "web"}
	_, err := c.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{Name: "shop"}, metav1.CreateOptions{})
	must(t, err)
	deployments := c.AppsV1().Deployments("shop")
	_, err = deployments.Create(ctx, &appsv1.Deployment{Name: "web", Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(3)), Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "a", Image: "a"}}}},
	}}, metav1.CreateOptions{})
	must(t, err)
	eventually(t, "the pods are ready", func() bool {
		d, err := deployments.Get(ctx, "web", metav1.GetOptions{})
		return err == nil && d.Status.ReadyReplicas == 3
	})
	must(t, deployments.Delete(ctx, "web", metav1.DeleteOptions{}))
	eventually(t, "the pods are collected", func() bool {
		pods, err := c.CoreV1().Pods("shop").List(ctx, metav1.ListOptions{})
		return err == nil && len(pods.Items) == 0
	})
	must(t, c.CoreV1().Namespaces().Delete(ctx, "shop", metav1.DeleteOptions{}))
	eventually(t, "the namespace is gone", func() bool {
		_, err := c.CoreV1().Namespaces().Get(ctx, "shop", metav1.GetOptions{})
		return apierrors.IsNotFound(err)
	})
}

func custom(version, kind, name string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "example.com/" + version, "kind": kind, "metadata": map[string]any{"name": name, "namespace": "default"},
	}}
}

func convertShips(w http.ResponseWriter, r *http.Request) {
	var review apiextensionsv1.ConversionReview
	_ = json.NewDecoder(r.Body).Decode(&review)
	review.Response = &apiextensionsv1.ConversionResponse{UID: review.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
	for _, raw := range review.Request.Objects {
		var ship unstructured.Unstructured
		_ = ship.UnmarshalJSON(raw.Raw)
		ship.SetAPIVersion(review.Request.DesiredAPIVersion)
		raw.Raw, _ = ship.MarshalJSON()
		review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, raw)
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(review)
}

func TestCRDsAndWebhooksAreInForceAtOnce(t *testing.T) {
	var local wherrytest.WebhookServer
	config := wherrytest.Start(t, wherrytest.WithCRDs("testdata"), wherrytest.WithWebhooks(&local, "testdata/webhooks.yaml"))
	c, err := client.New(config, client.Options{})
	must(t, err)
	if err := c.Create(t.Context(), custom("v1", "Boat", "early")); err == nil || !strings.Contains(err.Error(), "paint.example.com") {
		t.Errorf("before the webhooks are served: %v", err)
	}

	server := webhook.NewServer(webhook.Options{Host: local.Host, Port: local.Port, CertDir: local.CertDir})
	server.Register("/convert", http.HandlerFunc(convertShips))
	server.Register("/paint", &admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, r admission.Request) admission.Response {
		return admission.PatchResponseFromRaw(r.Object.Raw, bytes.Replace(r.Object.Raw, []byte("{"), []byte(`{"colour":"black",`), 1))
	})})
	server.Register("/survey", &admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, r admission.Request) admission.Response {
		return admission.ValidationResponse(r.Name != "sieve", "it leaks")
	})})
	stopped := make(chan error)
	go func() { stopped <- server.Start(t.Context()) }()
	t.Cleanup(func() { must(t, <-stopped) })
	eventually(t, "the webhooks are served", func() bool { return server.StartedChecker()(nil) == nil })

	boat := custom("v1", "Boat", "wherry")
	if must(t, c.Create(t.Context(), boat)); boat.Object["colour"] != "black" {
		t.Errorf("the boat was not changed: %v", boat)
	}
	if err := c.Create(t.Context(), custom("v1", "Boat", "sieve")); err == nil || !strings.Contains(err.Error(), "it leaks") {
		t.Errorf("a bad boat gave %v", err)
	}
	must(t, c.Create(t.Context(), custom("v2", "Ship", "a")))
	must(t, c.Get(t.Context(), client.ObjectKey{Name: "a"}, custom("v1", "Ship", "a")))
}

func TestManifestsAreReadAsSavedAndJudgedStrictly(t *testing.T) {
	clean, err := os.ReadFile("testdata/crd.yaml")
	must(t, err)
	data := t.TempDir()
	for text, want := range map[string]string{
		"\ufeff" + strings.ReplaceAll(string(clean), "\n", "\r\n"): "",
		"# only a comment\n" + string(clean):                       "",
		strings.Replace(string(clean), "scope", "scpoe", 1):        "scpoe",
		"# nothing\n": "holds no CustomResourceDefinition",
	} {
		file := filepath.Join(t.TempDir(), "crd.yaml")
		must(t, os.WriteFile(file, []byte(text), 0o600))
		c, err := wherrytest.New(t.Context(), wherrytest.WithCRDs(file), wherrytest.WithoutControllers(), wherrytest.WithDataDir(data))
		if err == nil {
			must(t, c.Stop())
		}
		if (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%.30q: got %v, want %q", text, err, want)
		}
	}
}
