package controllers_test

import (
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/internal/cluster"
)

const hold = "example.com/hold"

func ownedBy(owners ...client.Object) string {
	var meta metav1.ObjectMeta
	for _, owner := range owners {
		kind := owner.GetObjectKind().GroupVersionKind()
		if kind.Empty() {
			kind = corev1.SchemeGroupVersion.WithKind("ConfigMap")
		}
		ref := metav1.NewControllerRef(owner, kind)
		ref.Controller = nil
		meta.OwnerReferences = append(meta.OwnerReferences, *ref)
	}
	text, _ := yaml.Marshal(map[string]metav1.ObjectMeta{"metadata": meta})
	return string(text)
}

func TestDeletionCascadesOrOrphans(t *testing.T) {
	s := newSpace(t)
	spec := "spec: {replicas: 3, " + selected("web") + "}"
	d := create[*appsv1.Deployment](s, "web", "%s", spec)
	before := s.awaitPods(3)
	s.delete(d, client.PropagationPolicy(metav1.DeletePropagationOrphan))
	awaitGone[*appsv1.Deployment](s, "web")

	d = create[*appsv1.Deployment](s, "web", "%s", spec)
	await(s, "web", "to adopt its pods", rolledOut)
	if after := s.awaitPods(3); !slices.EqualFunc(before, after, func(a, b *corev1.Pod) bool { return a.UID == b.UID }) {
		t.Error("orphaned pods were replaced")
	}
	s.delete(d)
	s.awaitPods(0)
}

func TestForegroundDeletionWaitsForGrandchildren(t *testing.T) {
	s := newSpace(t)
	d := create[*appsv1.Deployment](s, "web", "spec: {replicas: 2, %s}", selected("web"))
	held := s.awaitPods(2)[0].Name
	edit(s, held, func(pod *corev1.Pod) { pod.Finalizers = []string{hold} })
	s.delete(d, client.PropagationPolicy(metav1.DeletePropagationForeground))
	s.awaitPods(0)
	await(s, "web", "to stay", func(*appsv1.Deployment) bool { return true })
	edit(s, held, func(pod *corev1.Pod) { pod.Finalizers = nil })
	awaitGone[*appsv1.Deployment](s, "web")
}

func TestRingOfOwnersIsCollected(t *testing.T) {
	s := newSpace(t)
	a := create[*corev1.ConfigMap](s, "a", "")
	b := create[*corev1.ConfigMap](s, "b", "%s", ownedBy(a))
	c := create[*corev1.ConfigMap](s, "c", "%s", ownedBy(b))
	edit(s, "a", func(a *corev1.ConfigMap) {
		a.OwnerReferences = parse[*corev1.ConfigMap](s, "", "%s", ownedBy(c)).OwnerReferences
	})
	s.delete(a, client.PropagationPolicy(metav1.DeletePropagationForeground))
	for _, name := range []string{"a", "b", "c"} {
		awaitGone[*corev1.ConfigMap](s, name)
	}
}

func TestDependentStaysWhileAnyOwnerMight(t *testing.T) {
	s := newSpace(t)
	doomed, alive := create[*corev1.ConfigMap](s, "doomed", ""), create[*corev1.ConfigMap](s, "alive", "")
	unknown := s.widget("unserved.example.com", "unknown")
	unknown.SetUID("6f1c3a52")
	create[*corev1.Secret](s, "shared", "%s", ownedBy(doomed, alive))
	create[*corev1.Secret](s, "doubtful", "%s", ownedBy(doomed, unknown))
	s.delete(doomed, client.PropagationPolicy(metav1.DeletePropagationForeground))
	awaitGone[*corev1.ConfigMap](s, "doomed")
	for _, name := range []string{"shared", "doubtful"} {
		await(s, name, "to lose one owner", func(secret *corev1.Secret) bool { return len(secret.OwnerReferences) == 1 })
	}
}

func TestAnOwnerIsNotTakenForAnotherKindWithItsUID(t *testing.T) {
	s := newSpace(t)
	marker, namesake, owner := create[*corev1.ConfigMap](s, "marker", ""), create[*corev1.ConfigMap](s, "namesake", ""), create[*corev1.ConfigMap](s, "owner", "")
	unserved := s.widget("unserved.example.com", namesake.Name)
	unserved.SetUID(namesake.UID)
	create[*corev1.Secret](s, "dependent", "%s", ownedBy(owner, unserved))
	// Once this one has gone, the cache of Secrets has the dependent.
	create[*corev1.Secret](s, "marked", "%s", ownedBy(marker))
	s.delete(marker)
	awaitGone[*corev1.Secret](s, "marked")
	s.delete(namesake)
	s.delete(owner)
	await(s, "dependent", "to keep the Widget alone", func(secret *corev1.Secret) bool {
		return len(secret.OwnerReferences) == 1 && secret.OwnerReferences[0].Kind == "Widget"
	})
}

func TestADependentIsCollectedAfterItsOwnersKindHasGone(t *testing.T) {
	s := newSpace(t)
	definition, widget := s.defineWidgets(func(client.Object) {})
	held := create[*corev1.Secret](s, "held", "%s", ownedBy(widget))
	// Once this one has gone, the Widgets are watched and the cache of Secrets has the other.
	root, marker := create[*corev1.ConfigMap](s, "root", ""), s.widget(widget.GroupVersionKind().Group, "marker")
	marker.SetOwnerReferences(parse[*corev1.ConfigMap](s, "", "%s", ownedBy(root)).OwnerReferences)
	s.must(s.api.Create(t.Context(), marker))
	create[*corev1.Secret](s, "marked", "%s", ownedBy(marker))
	s.delete(root)
	awaitGone[*corev1.Secret](s, "marked")

	create[*admissionv1.ValidatingAdmissionPolicy](s, s.name, `spec: {validations: [{expression: "false"}], matchConstraints: {
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %s}},
  resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [secrets]}]}}`, s.name)
	refusal := create[*admissionv1.ValidatingAdmissionPolicyBinding](s, s.name, "spec: {policyName: %s, validationActions: [Deny]}", s.name)
	awaitEqual(s, true, func() bool { return apierrors.IsInvalid(s.api.Delete(t.Context(), held, client.DryRunAll)) })
	s.delete(definition)
	awaitEqual(s, true, func() bool {
		return apierrors.IsNotFound(s.api.Get(t.Context(), client.ObjectKeyFromObject(definition), definition))
	})
	s.delete(refusal)
	awaitGone[*corev1.Secret](s, "held")
}

func (s space) widget(group, name string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": group + "/v1", "kind": "Widget", "metadata": map[string]any{"namespace": s.name, "name": name},
	}}
}

// defineWidgets adds a custom kind in a group of the test's own, and creates one of it.
func (s space) defineWidgets(change func(client.Object)) (definition, widget *unstructured.Unstructured) {
	group := s.name + ".example.com"
	definition, widget = &unstructured.Unstructured{}, s.widget(group, "first")
	s.must(yaml.Unmarshal([]byte(`
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.`+group+`}
spec:
  group: `+group+`
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]`), definition))
	s.must(s.api.Create(s.Context(), definition))
	change(widget)
	s.eventually(func() string { return complaint(s.api.Create(s.Context(), widget)) })
	return definition, widget
}

func TestCustomKindsOwnAndAreOwned(t *testing.T) {
	s := newSpace(t)
	root := create[*corev1.ConfigMap](s, "root", "")
	definition, widget := s.defineWidgets(func(w client.Object) {
		w.SetOwnerReferences(parse[*corev1.ConfigMap](s, "", "%s", ownedBy(root)).OwnerReferences)
	})
	second := s.widget(widget.GroupVersionKind().Group, "second")
	s.must(s.api.Create(t.Context(), second))
	create[*corev1.Secret](s, "of-first", "%s", ownedBy(widget))
	create[*corev1.Secret](s, "of-second", "%s", ownedBy(second))
	s.delete(root)
	awaitGone[*corev1.Secret](s, "of-first")
	await(s, "of-second", "to stay", func(*corev1.Secret) bool { return true })
	s.delete(definition)
	awaitGone[*corev1.Secret](s, "of-second")
}

func TestNamespaceDeletionRemovesPodsFirstAndSaysWhatRemains(t *testing.T) {
	s := newSpace(t)
	_, widget := s.defineWidgets(func(w client.Object) { w.SetFinalizers([]string{hold}) })
	create[*corev1.Pod](s, "held", "metadata: {finalizers: [%s]}\n%s", hold, plainPod)
	create[*corev1.ConfigMap](s, "settings", "")
	s.delete(parse[*corev1.Namespace](s, s.name, ""))
	remains := func(what string) func(*corev1.Namespace) bool {
		return func(ns *corev1.Namespace) bool {
			return slices.ContainsFunc(ns.Status.Conditions, func(c corev1.NamespaceCondition) bool { return strings.Contains(c.Message, what) })
		}
	}
	await(s, s.name, "to name the pod", remains("pods has 1"))
	await(s, "settings", "to outlive the pod", func(*corev1.ConfigMap) bool { return true })

	edit(s, "held", func(pod *corev1.Pod) { pod.Finalizers = nil })
	await(s, s.name, "to name the widget", remains("widgets."))
	awaitGone[*corev1.ConfigMap](s, "settings")
	s.must(s.api.Patch(t.Context(), widget, client.RawPatch("application/merge-patch+json", []byte(`{"metadata":{"finalizers":null}}`))))
	awaitGone[*corev1.Namespace](s, s.name)
}

func TestStandardContentsAreRestored(t *testing.T) {
	s := newSpace(t)
	hasCA := func(c *corev1.ConfigMap) bool { return strings.Contains(c.Data["ca.crt"], "CERTIFICATE") }
	await(s, cluster.RootCAConfigMap, "to hold the CA", hasCA)
	edit(s, cluster.RootCAConfigMap, func(c *corev1.ConfigMap) { c.Data = nil })
	await(s, cluster.RootCAConfigMap, "to hold the CA again", hasCA)
	s.delete(parse[*corev1.ServiceAccount](s, "default", ""))
	await(s, "default", "to come back", func(*corev1.ServiceAccount) bool { return true })
}

func TestAggregatedRoleFollowsItsParts(t *testing.T) {
	s := newSpace(t)
	create[*rbacv1.ClusterRole](s, s.name, "aggregationRule: {clusterRoleSelectors: [{matchLabels: {into: %s}}]}", s.name)
	part := create[*rbacv1.ClusterRole](s, s.name+"-part", "{metadata: {labels: {into: %s}}, rules: [{apiGroups: [''], resources: [pods], verbs: [get]}]}", s.name)
	await(s, s.name, "to gain the rule", func(role *rbacv1.ClusterRole) bool { return len(role.Rules) == 1 })
	s.delete(part)
	await(s, s.name, "to lose the rule", func(role *rbacv1.ClusterRole) bool { return len(role.Rules) == 0 })
}
