// Operator is what the end-to-end tests run as a pod to use every way of extending the API: a controller
// with leader election, admission and conversion webhooks, and an aggregated API.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"

	"golang.org/x/net/websocket"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

func main() {
	ctrl.SetLogger(klog.Background())
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func newGreeting() *unstructured.Unstructured {
	greeting := &unstructured.Unstructured{}
	greeting.SetGroupVersionKind(schema.GroupVersionKind{Group: "operator.example", Version: "v1", Kind: "Greeting"})
	return greeting
}

func run() error {
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		LeaderElection: true, LeaderElectionID: "operator",
		Cache:         cache.Options{DefaultNamespaces: map[string]cache.Config{os.Getenv("NAMESPACE"): {}}},
		WebhookServer: webhook.NewServer(webhook.Options{CertDir: "/tls"}),
	})
	if err != nil {
		return err
	}
	server := manager.GetWebhookServer()
	server.Register("/validate", &admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, r admission.Request) admission.Response {
		return admission.ValidationResponse(r.Name != "rude", "greetings are polite")
	})})
	server.Register("/convert", http.HandlerFunc(convert))
	server.Register("/apis/aggregated.example/v1", answer(func(*http.Request) runtime.Object {
		return &metav1.APIResourceList{GroupVersion: "aggregated.example/v1", APIResources: []metav1.APIResource{{Name: "callers", Kind: "Status", Verbs: []string{"get"}}}}
	}))
	server.Register("/apis/aggregated.example/v1/callers/me", answer(func(r *http.Request) runtime.Object {
		return &metav1.Status{Message: r.Header.Get("X-Remote-User")}
	}))
	server.Register("/apis/metrics.k8s.io/v1beta1", answer(func(*http.Request) runtime.Object {
		return &metav1.APIResourceList{GroupVersion: "metrics.k8s.io/v1beta1", APIResources: []metav1.APIResource{{Name: "replacements", Kind: "Status", Verbs: []string{"get"}}}}
	}))
	server.Register("/openapi/v3/apis/aggregated.example/v1", answer(func(*http.Request) runtime.Object { return &metav1.Status{Message: "its own schema"} }))
	server.Register("/echo", websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }))

	// Each Greeting gets a ConfigMap that it owns.
	if err := ctrl.NewControllerManagedBy(manager).For(newGreeting()).Owns(&corev1.ConfigMap{}).Complete(
		reconcile.Func(func(ctx context.Context, r ctrl.Request) (ctrl.Result, error) {
			greeting := newGreeting()
			if err := manager.GetClient().Get(ctx, r.NamespacedName, greeting); err != nil {
				return ctrl.Result{}, client.IgnoreNotFound(err)
			}
			owned := &corev1.ConfigMap{Namespace: r.Namespace, Name: r.Name}
			_, err := ctrl.CreateOrUpdate(ctx, manager.GetClient(), owned, func() error { return ctrl.SetControllerReference(greeting, owned, manager.GetScheme()) })
			return ctrl.Result{}, err
		})); err != nil {
		return err
	}
	return manager.Start(ctrl.SetupSignalHandler())
}

func answer(with func(*http.Request) runtime.Object) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(with(r))
	})
}

// convert renames the one field that differs between the versions.
func convert(w http.ResponseWriter, r *http.Request) {
	var review apiextensionsv1.ConversionReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	fields := map[string]string{"operator.example/v1": "text", "operator.example/v2": "words"}
	review.Response = &apiextensionsv1.ConversionResponse{UID: review.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
	for _, raw := range review.Request.Objects {
		obj := &unstructured.Unstructured{}
		if err := obj.UnmarshalJSON(raw.Raw); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		obj.Object[fields[review.Request.DesiredAPIVersion]] = obj.Object[fields[obj.GetAPIVersion()]]
		obj.SetAPIVersion(review.Request.DesiredAPIVersion)
		review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, runtime.RawExtension{Object: obj})
	}
	answer(func(*http.Request) runtime.Object { return &review }).ServeHTTP(w, r)
}
