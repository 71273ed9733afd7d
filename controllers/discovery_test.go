package controllers_test

import (
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	discoveryclient "k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/wherrytest"
)

func TestUnavailableAPIHoldsUpOnlyNamespacesAndSaysSoOnce(t *testing.T) {
	t.Parallel()
	var complaints atomic.Int32
	config := wherrytest.Start(t, wherrytest.WithLogger(funcr.New(func(_, line string) {
		if strings.Contains(line, "Cannot reconcile") && strings.Contains(line, "down.example.com") && strings.Contains(line, `"namespace"`) {
			complaints.Add(1)
		}
	}, funcr.Options{})))
	s := newSpaceIn(t, config)

	// The widget's going shows that its kind has been discovered.
	root := create[*corev1.ConfigMap](s, "root", "")
	definition, widget := s.defineWidgets(func(w client.Object) {
		w.SetOwnerReferences(parse[*corev1.ConfigMap](s, "", "%s", ownedBy(root)).OwnerReferences)
	})
	s.delete(root)
	awaitEqual(s, true, func() bool { return s.api.Get(t.Context(), client.ObjectKeyFromObject(widget), widget) != nil })

	down := &unstructured.Unstructured{}
	s.must(yaml.Unmarshal([]byte(`
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.down.example.com}
spec: {group: down.example.com, version: v1, groupPriorityMinimum: 100, versionPriority: 1, service: {namespace: default, name: none}}`), down))
	s.must(s.api.Create(t.Context(), down))
	discovery := discoveryclient.NewDiscoveryClientForConfigOrDie(config)
	awaitEqual(s, true, func() bool {
		_, err := discovery.ServerPreferredResources()
		return discoveryclient.IsGroupDiscoveryFailedError(err)
	})

	// Orphaning lists every known kind, so it would hang on one that is gone and not forgotten.
	s.delete(definition)
	awaitEqual(s, true, func() bool { return s.api.Get(t.Context(), client.ObjectKeyFromObject(definition), definition) != nil })
	s.delete(create[*corev1.ConfigMap](s, "owner", ""), client.PropagationPolicy(metav1.DeletePropagationOrphan))
	awaitGone[*corev1.ConfigMap](s, "owner")

	s.delete(parse[*corev1.Namespace](s, s.name, ""))
	await(s, s.name, "to name the API", func(ns *corev1.Namespace) bool {
		return slices.ContainsFunc(ns.Status.Conditions, func(c corev1.NamespaceCondition) bool { return strings.Contains(c.Message, "down.example.com") })
	})
	awaitGone[*corev1.ServiceAccount](s, "default")
	s.delete(down)
	awaitGone[*corev1.Namespace](s, s.name)
	if n := complaints.Load(); n != 1 {
		t.Errorf("the fault took %d lines of the log, want 1", n)
	}
}
