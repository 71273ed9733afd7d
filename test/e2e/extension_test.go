package e2e

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/net/websocket"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/internal/pki"
)

const operatorPod = `
{apiVersion: v1, kind: Secret, metadata: {name: tls}, type: kubernetes.io/tls, data: {tls.crt: CERT, tls.key: KEY}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: operator}
rules: [{apiGroups: ["", coordination.k8s.io, operator.example], resources: [configmaps, events, leases, greetings], verbs: ["*"]}]
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: operator}, roleRef: {kind: Role, name: operator}, subjects: [{kind: ServiceAccount, name: default}]}
---
{apiVersion: v1, kind: Service, metadata: {name: operator}, spec: {selector: {app: operator}, ports: [{port: 443, targetPort: 9443}]}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: greetings.operator.example}
spec:
  group: operator.example
  scope: Namespaced
  names: {plural: greetings, kind: Greeting}
  conversion:
    strategy: Webhook
    webhook: {conversionReviewVersions: [v1], clientConfig: {caBundle: ROOT, service: {namespace: HOME, name: operator, path: /convert}}}
  versions:
  - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, properties: {text: {type: string}}}}}
  - {name: v2, served: true, storage: false, schema: {openAPIV3Schema: {type: object, properties: {words: {type: string}}}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: operator}
webhooks:
- name: greetings.operator.example
  admissionReviewVersions: [v1]
  sideEffects: None
  rules: [{operations: [CREATE], apiGroups: [operator.example], apiVersions: [v1], resources: [greetings]}]
  clientConfig: {caBundle: ROOT, service: {namespace: HOME, name: operator, path: /validate}}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.aggregated.example}
spec: {group: aggregated.example, version: v1, groupPriorityMinimum: 100, versionPriority: 1, caBundle: ROOT, service: {namespace: HOME, name: operator}}
---
apiVersion: v1
kind: Pod
metadata: {name: operator, labels: {app: operator}}
spec:
  volumes: [{name: tls, secret: {secretName: tls}}]
  containers:
  - name: operator
    image: operator:test
    env: [{name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}]
    volumeMounts: [{name: tls, mountPath: /tls}]
    readinessProbe: {tcpSocket: {port: 9443}, periodSeconds: 1}
`

// It has a cluster of its own because an aggregated API that is down holds up the deletion of namespaces.
func TestAnOperatorRunsAsAPod(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	dir, err := os.MkdirTemp(scratch, "operator-")
	must(t, err)
	must(t, goBuild(filepath.Join(dir, "operator"), "wherry.dev/wherry/test/e2e/operator"))
	c.run(t, "sh", "-c", `tar -C "$0" -c operator | docker import -c 'CMD ["/operator"]' - operator:test`, dir)
	c.up(t)
	n := c.namespace(t)

	root, err := pki.NewRoot("operator")
	must(t, err)
	authority, err := pki.LoadAuthority(root)
	must(t, err)
	serving, err := authority.Issue(pki.Server("operator", "operator."+n.name+".svc"))
	must(t, err)
	encode := base64.StdEncoding.EncodeToString
	n.apply(strings.NewReplacer("CERT", encode(serving.Cert), "KEY", encode(serving.Key), "ROOT", encode(root.Cert), "HOME", n.name).Replace(operatorPod))
	n.awaitPod("operator", "is ready", isReady)

	eventually(t, "the webhooks are reached through their Service", func() error {
		_, err := n.tryKubectl("{apiVersion: operator.example/v2, kind: Greeting, metadata: {name: kind}, words: hello}", "apply", "-f", "-")
		return err
	})
	must(t, expect(n.kubectl("get", "greetings.v1.operator.example/kind", "-o", "jsonpath={.text}"), "hello", nil))
	if _, err := n.tryKubectl("{apiVersion: operator.example/v1, kind: Greeting, metadata: {name: rude}}", "apply", "-f", "-"); err == nil || !strings.Contains(err.Error(), "greetings are polite") {
		t.Errorf("the webhook's refusal came as %v", err)
	}

	n.kubectl("wait", "--for=create", "configmap/kind", "--timeout=60s")
	if holder := n.kubectl("get", "lease/operator", "-o", "jsonpath={.spec.holderIdentity}"); !strings.HasPrefix(holder, "operator_") {
		t.Errorf("the leader is %q", holder)
	}
	n.kubectl("delete", "greeting/kind")
	n.kubectl("wait", "--for=delete", "configmap/kind", "--timeout=60s")

	n.kubectl("wait", "--for=condition=Available", "apiservice/v1.aggregated.example", "--timeout=60s")
	eventually(t, "the aggregated API knows its caller and is discovered", func() error {
		caller, err := n.tryKubectl("", "get", "--raw", "/apis/aggregated.example/v1/callers/me")
		if err == nil && !strings.Contains(caller, `"wherry-admin"`) {
			t.Fatalf("it answered %s", caller)
		}
		resources, _ := n.tryKubectl("", "api-resources", "--api-group=aggregated.example", "-o", "name")
		return expect(resources, "callers.aggregated.example", err)
	})
	if schema := n.kubectl("get", "--raw", "/openapi/v3/apis/aggregated.example/v1"); !strings.Contains(schema, "its own schema") {
		t.Errorf("the aggregated API is described as %s", schema)
	}

	t.Run("proxies pass an upgrade", func(t *testing.T) {
		for _, target := range []string{"pods/https:operator:9443", "services/https:operator:443"} {
			must(t, echoOverWebSocket(t.Context(), c, "/api/v1/namespaces/"+n.name+"/"+target+"/proxy/echo"))
		}
	})
	t.Run("a metrics API of the user's replaces the built-in one", func(t *testing.T) {
		served := func(want string) {
			eventually(t, "the metrics API serves "+want, func() error {
				got, err := n.tryKubectl("", "api-resources", "--api-group=metrics.k8s.io", "-o", "name")
				return expect(strings.ReplaceAll(got, ".metrics.k8s.io", ""), want, err)
			})
		}
		n.apply(`{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1beta1.metrics.k8s.io}, spec: {group: metrics.k8s.io,
  version: v1beta1, groupPriorityMinimum: 100, versionPriority: 100, insecureSkipTLSVerify: true, service: {name: operator, namespace: ` + n.name + `}}}`)
		served("replacements")
		n.kubectl("delete", "apiservice/v1beta1.metrics.k8s.io")
		served("nodes\npods")
		n.kubectl("top", "nodes")
	})
}

func echoOverWebSocket(ctx context.Context, c *cluster, path string) error {
	const server = "127.0.0.1:6443"
	tlsConfig, err := rest.TLSConfigFor(c.config)
	if err != nil {
		return err
	}
	tlsConfig.ServerName, tlsConfig.NextProtos = "localhost", nil
	conn, err := c.DialContext(ctx, "tcp", server)
	if err != nil {
		return err
	}
	defer conn.Close()
	config, err := websocket.NewConfig("wss://"+server+path, "https://"+server)
	if err != nil {
		return err
	}
	socket, err := websocket.NewClient(config, tls.Client(conn, tlsConfig))
	if err != nil {
		return err
	}
	var answer string
	err = errors.Join(websocket.Message.Send(socket, "hello"), websocket.Message.Receive(socket, &answer))
	return expect(answer, "hello", err)
}

func TestProxySubresources(t *testing.T) {
	t.Parallel()
	n := shared(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	pod := n.kubectl("get", "pods", "-o", "jsonpath={.items[0].metadata.name}")
	in := "/api/v1/namespaces/" + n.name
	for path, want := range map[string]string{
		in + "/pods/" + pod + ":8080/proxy/index.html": "v1",
		in + "/services/http:web:80/proxy/":            "v1",
		"/api/v1/nodes/" + n.Name() + "/proxy/healthz": "ok",
	} {
		got, err := n.tryKubectl("", "get", "--raw", path)
		must(t, expect(got, want, err))
	}
}
