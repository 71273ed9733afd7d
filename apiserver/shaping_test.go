package apiserver_test

import (
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAdmissionShapesAPod(t *testing.T) {
	ns := newNamespace(t)
	in := "/api/v1/namespaces/" + ns
	post(t, in+"/serviceaccounts", "{metadata: {name: robot}, imagePullSecrets: [{name: pull}]}").want(t, http.StatusCreated)
	post(t, in+"/limitranges", "{metadata: {name: a}, spec: {limits: [{type: Container, default: {cpu: 300m}, max: {cpu: 1}}]}}").want(t, http.StatusCreated)
	post(t, "/apis/scheduling.k8s.io/v1/priorityclasses", "{metadata: {name: "+ns+"}, value: 7}").want(t, http.StatusCreated)
	post(t, "/apis/node.k8s.io/v1/runtimeclasses", "{metadata: {name: "+ns+"}, handler: runc, overhead: {podFixed: {memory: 5Mi}}, scheduling: {nodeSelector: {a: b}}}").want(t, http.StatusCreated)
	pod := func(spec, container string) answer {
		return post(t, in+"/pods?dryRun=All", "{metadata: {name: a}, spec: {containers: [{name: a, image: a, "+container+"}], "+spec+"}}")
	}

	pod("serviceAccountName: robot, priorityClassName: "+ns+", runtimeClassName: "+ns, "").want(t, http.StatusCreated,
		`"imagePullSecrets":[{"name":"pull"}]`, `"mountPath":"/var/run/secrets/kubernetes.io/serviceaccount"`, `"priority":7`,
		`"overhead":{"memory":"5Mi"}`, `"nodeSelector":{"a":"b"}`, `"limits":{"cpu":"300m"},"requests":{"cpu":"300m"}`, `"tolerationSeconds":300`)
	pod("automountServiceAccountToken: false", "").want(t, http.StatusCreated, `"spec":{"containers"`)
	pod("", "resources: {limits: {cpu: 2}}").want(t, http.StatusForbidden, "maximum cpu usage per Container is 1")
	pod("serviceAccountName: nobody", "").want(t, http.StatusForbidden, `serviceaccount \"nobody\" not found`)
	pod("priorityClassName: none", "").want(t, http.StatusForbidden, "no PriorityClass")
	pod("runtimeClassName: none", "").want(t, http.StatusForbidden, `RuntimeClass \"none\" not found`)
}

func TestTheDefaultIngressClassIsFilledIn(t *testing.T) {
	ns := newNamespace(t)
	post(t, "/apis/networking.k8s.io/v1/ingressclasses", `{metadata: {name: usual, annotations: {ingressclass.kubernetes.io/is-default-class: "true"}}, spec: {controller: example.com/a}}`).want(t, http.StatusCreated)
	post(t, "/apis/networking.k8s.io/v1/namespaces/"+ns+"/ingresses", "{metadata: {name: a}, spec: {rules: [{host: a.example}]}}").want(t, http.StatusCreated, `"ingressClassName":"usual"`)
}

func TestPodSecurityGoesByNamespaceLabel(t *testing.T) {
	ns := newNamespace(t)
	pod := newPod("a")
	pod.Spec.HostPID = true
	ok(admin.CoreV1().Pods(ns).Create(t.Context(), pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}))(t)
	patch(t, "/api/v1/namespaces/"+ns, "merge-patch+json", `{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"baseline"}}}`).want(t, http.StatusOK)
	refused(t, errOf(admin.CoreV1().Pods(ns).Create(t.Context(), pod, create)), metav1.StatusReasonForbidden, "hostPID")

	ok(admin.CoreV1().Pods(ns).Create(t.Context(), newPod("b"), create))(t)
	patch(t, "/api/v1/namespaces/"+ns+"/pods/b/ephemeralcontainers", "merge-patch+json",
		`{"spec":{"ephemeralContainers":[{"name":"debug","image":"a","securityContext":{"privileged":true}}]}}`).want(t, http.StatusForbidden, "privileged")
}

func TestAPodIsBoundOnce(t *testing.T) {
	pods := admin.CoreV1().Pods(newNamespace(t))
	ok(pods.Create(t.Context(), newPod("a"), create))(t)
	binding := &corev1.Binding{ObjectMeta: named("a"), Target: corev1.ObjectReference{Name: "one"}}
	must(t, pods.Bind(t.Context(), binding, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}))
	must(t, pods.Bind(t.Context(), binding, create))
	refused(t, pods.Bind(t.Context(), binding, create), metav1.StatusReasonConflict, `already assigned to node "one"`)
}

func TestEvictionHonoursTheBudget(t *testing.T) {
	ns := newNamespace(t)
	for _, name := range []string{"a", "b"} {
		ok(admin.CoreV1().Pods(ns).Create(t.Context(), newPod(name), create))(t)
		patch(t, "/api/v1/namespaces/"+ns+"/pods/"+name+"/status", "merge-patch+json", `{"status":{"phase":"Running","conditions":[{"type":"Ready","status":"True"}]}}`).want(t, http.StatusOK)
	}
	post(t, "/apis/policy/v1/namespaces/"+ns+"/poddisruptionbudgets", "{metadata: {name: a}, spec: {minAvailable: 1, selector: {}}}").want(t, http.StatusCreated)
	eventually(t, "the budget allows one", func() bool {
		return ok(admin.PolicyV1().PodDisruptionBudgets(ns).Get(t.Context(), "a", get))(t).Status.DisruptionsAllowed == 1
	})
	must(t, admin.CoreV1().Pods(ns).EvictV1(t.Context(), &policyv1.Eviction{ObjectMeta: named("a")}))
	refused(t, admin.CoreV1().Pods(ns).EvictV1(t.Context(), &policyv1.Eviction{ObjectMeta: named("b")}), metav1.StatusReasonTooManyRequests, "disruption budget")
}
