package apiserver_test

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestANodeReachesOnlyWhatItsPodsNeed(t *testing.T) {
	ns := newNamespace(t)
	node := ok(cluster.ConfigFor("system:node:"+ns, "system:nodes"))(t)
	in := "/api/v1/namespaces/" + ns
	self := func(metadata, spec string) string {
		return fmt.Sprintf("{metadata: {name: %s, %s}, spec: {%s}}", ns, metadata, spec)
	}
	send(t, node, http.MethodPost, "/api/v1/nodes", self("", "podCIDR: 192.0.2.0/24")).want(t, http.StatusForbidden)
	send(t, node, http.MethodPost, "/api/v1/nodes", self("annotations: {wherry.dev/node-key: mine}", "")).want(t, http.StatusForbidden, "node-key")
	send(t, node, http.MethodPost, "/api/v1/nodes", self("labels: {kubernetes.io/os: linux}", "unschedulable: true, taints: [{key: mine, effect: NoSchedule}]")).want(t, http.StatusCreated)
	post(t, "/api/v1/nodes", "{metadata: {name: other-"+ns+"}, spec: {unschedulable: true}}").want(t, http.StatusCreated)

	uids := map[string]string{}
	for name, host := range map[string]string{"mine": ns, "theirs": "other-" + ns} {
		post(t, in+"/secrets", "metadata: {name: "+name+"}").want(t, http.StatusCreated)
		pod := newPod(name)
		pod.Spec.NodeName = host
		pod.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
		pod.Spec.Containers[0].EnvFrom = []corev1.EnvFromSource{{SecretRef: &corev1.SecretEnvSource{Name: name}}}
		uids[name] = string(ok(admin.CoreV1().Pods(ns).Create(t.Context(), pod, create))(t).UID)
	}
	event := func(name, host string) string {
		return fmt.Sprintf("{metadata: {name: %s}, involvedObject: {namespace: %s}, source: {host: %s}}", name, ns, host)
	}
	post(t, in+"/events", event("theirs", "other")).want(t, http.StatusCreated)
	token := func(pod, more string) string {
		return fmt.Sprintf("spec: {boundObjectRef: {apiVersion: v1, kind: Pod, name: %s, uid: %s}, %s}", pod, uids[pod], more)
	}
	const leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"

	for _, tc := range []struct {
		method, path, body string
		allowed            bool
	}{
		{"GET", in + "/secrets/mine", "", true},
		{"GET", in + "/secrets?fieldSelector=metadata.name=mine", "", true},
		{"GET", in + "/secrets/theirs", "", false},
		{"GET", in + "/secrets", "", false},
		{"GET", "/api/v1/secrets?fieldSelector=metadata.name=mine", "", false},
		{"PATCH", in + "/secrets/mine", "{}", false},
		{"GET", "/api/v1/pods?fieldSelector=spec.nodeName=" + ns, "", true},
		{"GET", "/api/v1/pods?fieldSelector=spec.nodeName!=" + ns, "", false},
		{"GET", "/api/v1/pods", "", false},
		{"GET", in + "/pods/theirs", "", false},
		{"POST", in + "/pods", "{metadata: {name: new}}", false},
		{"PATCH", in + "/pods/mine", `{"metadata":{"labels":{"a":"b"}}}`, false},
		{"PATCH", in + "/pods/mine/status", `{"status":{"message":"a"}}`, true},
		{"PATCH", in + "/pods/mine/status", `{"metadata":{"labels":{"app":"database"}}}`, false},
		{"PATCH", in + "/pods/theirs/status", `{"status":{"message":"a"}}`, false},
		{"POST", in + "/serviceaccounts/default/token", token("mine", ""), true},
		{"POST", in + "/serviceaccounts/default/token", token("mine", "audiences: [vault]"), false},
		{"POST", in + "/serviceaccounts/default/token", token("theirs", ""), false},
		{"POST", in + "/serviceaccounts/default/token", "{}", false},
		{"PATCH", "/api/v1/nodes/" + ns, `{"metadata":{"labels":{"disk":"ssd"}}}`, true},
		{"PATCH", "/api/v1/nodes/" + ns, `{"metadata":{"labels":{"node-restriction.kubernetes.io/trusted":""}}}`, false},
		{"PATCH", "/api/v1/nodes/" + ns + "/status", `{"metadata":{"labels":{"node-role.kubernetes.io/control-plane":""}}}`, false},
		{"PATCH", "/api/v1/nodes/" + ns, `{"spec":{"taints":null}}`, false},
		{"PATCH", "/api/v1/nodes/" + ns, `{"spec":{"unschedulable":false}}`, false},
		{"PATCH", "/api/v1/nodes/" + ns + "/status", `{"metadata":{"annotations":{"wherry.dev/node-key":"mine"}}}`, false},
		{"DELETE", "/api/v1/nodes/" + ns, "", false},
		{"PATCH", "/api/v1/nodes/other-" + ns + "/status", "{}", false},
		{"POST", "/api/v1/nodes", "metadata: {name: third}", false},
		{"POST", leases, "metadata: {name: " + ns + "}", true},
		{"POST", leases, "metadata: {name: other-" + ns + "}", false},
		{"POST", in + "/events", event("mine", ns), true},
		{"PATCH", in + "/events/mine", `{"count":2}`, true},
		{"POST", in + "/events", event("forged", "other"), false},
		{"PATCH", in + "/events/theirs", "{}", false},
		{"PATCH", in + "/events/theirs", `{"source":{"host":"` + ns + `"}}`, false},
		{"PATCH", "/apis/events.k8s.io/v1/namespaces/" + ns + "/events/theirs", "{}", false},
		{"DELETE", in + "/pods/theirs", "", false},
		{"DELETE", in + "/pods/mine?gracePeriodSeconds=0", "", true},
	} {
		contentType := "application/yaml"
		if tc.method == http.MethodPatch {
			contentType = "application/merge-patch+json"
		}
		got := send(t, node, tc.method, tc.path, tc.body, "Content-Type", contentType)
		if (tc.allowed && got.code >= 300) || (!tc.allowed && got.code != http.StatusForbidden) {
			t.Errorf("%s %s %s: got %d, want allowed=%t: %.300s", tc.method, tc.path, tc.body, got.code, tc.allowed, got.body)
		}
	}
	eventually(t, "the Secret goes with the pod", func() bool { return send(t, node, http.MethodGet, in+"/secrets/mine", "").code == http.StatusForbidden })
}

func TestTheServerTalksOnlyToAnAgentWithItsNodesCertificate(t *testing.T) {
	ns := newNamespace(t)
	impostor := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the impostor got a request") }))
	defer impostor.Close()
	post(t, "/api/v1/nodes", fmt.Sprintf("{metadata: {name: %s}, status: {addresses: [{type: InternalIP, address: 127.0.0.1}], daemonEndpoints: {kubeletEndpoint: {Port: %d}}}}",
		ns, impostor.Listener.Addr().(*net.TCPAddr).Port)).want(t, http.StatusCreated)
	fetch(t, "/api/v1/nodes/"+ns+"/proxy/pods").want(t, http.StatusServiceUnavailable, "certificate")
	fetch(t, "/api/v1/nodes/"+ns+":22/proxy/").want(t, http.StatusBadRequest, "only the agent's port")
}

func TestProxiesDialOnlyPods(t *testing.T) {
	in := "/api/v1/namespaces/" + newNamespace(t)
	own := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a service of the host got a request") }))
	defer own.Close()
	post(t, in+"/pods", "{metadata: {name: a}, spec: {schedulerName: nobody, containers: [{name: a, image: a}]}}").want(t, http.StatusCreated)
	patch(t, in+"/pods/a/status", "merge-patch+json", `{"status":{"podIP":"127.0.0.1"}}`).want(t, http.StatusOK)
	fetch(t, fmt.Sprintf("%s/pods/a:%d/proxy/", in, own.Listener.Addr().(*net.TCPAddr).Port)).want(t, http.StatusBadRequest, "no address that can be proxied to")

	post(t, in+"/services", "{metadata: {name: a}, spec: {type: ExternalName, externalName: localhost}}").want(t, http.StatusCreated)
	fetch(t, fmt.Sprintf("%s/services/a:%d/proxy/", in, own.Listener.Addr().(*net.TCPAddr).Port)).want(t, http.StatusServiceUnavailable, "no endpoints")
	post(t, in+"/endpoints", "{metadata: {name: a}, subsets: [{addresses: [{ip: 127.0.0.1}]}]}").want(t, http.StatusUnprocessableEntity, "loopback")
}
