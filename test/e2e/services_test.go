package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"
)

// namedServers starts the pods a and b. Each answers with its name and the port, on 8080 and 9090.
func namedServers(p *podTest) (addrs []string) {
	for _, name := range []string{"a", "b"} {
		p.create(name, `{hostname: `+name+`, subdomain: headless, containers: [{name: app, readinessProbe: {tcpSocket: {port: 9090}},
  args: ['for port in 8080 9090; do mkdir /$port; echo $HOSTNAME:$port >/$port/index.html; httpd -p $port -h /$port; done; IDLE']}]}`)
		p.patch(name, `{"metadata": {"labels": {"role": "server"}}}`)
	}
	return []string{p.ready("a").Status.PodIP, p.ready("b").Status.PodIP}
}

// answersOf is a script that prints the distinct answers to many requests.
func answersOf(target string) string {
	return "for i in $(seq 30); do timeout 2 wget -qO- " + target + "; done | sort -u | xargs"
}

func TestServiceChangesTypeAndAffinityUnderAClient(t *testing.T) {
	p := newPodTest(t)
	namedServers(p)
	change := func(spec string) { p.space.kubectl("patch", "service", "s", "--type=merge", "--patch=spec: "+spec) }
	p.space.apply(`{apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None, selector: {role: server}}}
---
{apiVersion: v1, kind: Service, metadata: {name: s}, spec: {type: ExternalName, externalName: b.headless.` + p.ns + `.svc.cluster.local}}`)
	for _, kind := range []string{"ClusterIP", "NodePort"} {
		p.awaitExec("a", answersOf("s:8080"), "b:8080")
		change(`{type: ` + kind + `, externalName: null, selector: {role: server}, ports: [{name: one, port: 80, targetPort: 8080}, {name: two, port: 90, targetPort: 9090}]}`)
		target := "s:80"
		if kind == "NodePort" {
			target = p.host.Addr().String() + ":" + p.space.kubectl("get", "service", "s", "-o=jsonpath={.spec.ports[0].nodePort}")
		}
		p.awaitExec("a", answersOf(target), "a:8080 b:8080")
		p.awaitExec("a", answersOf("s."+p.ns+".svc:90"), "a:9090 b:9090")
		change(`{sessionAffinity: ClientIP}`)
		p.awaitExec("a", answersOf(target)+" | grep -cx '[ab]:8080'", "1")
		change(`{sessionAffinity: None}`)
		p.awaitExec("a", answersOf(target), "a:8080 b:8080")
		change(`{type: ExternalName, externalName: b.headless.` + p.ns + `.svc.cluster.local, selector: null, ports: null}`)
	}
	p.awaitExec("a", answersOf("s:8080"), "b:8080")
}

func TestServiceGathersHandWrittenSlices(t *testing.T) {
	p := newPodTest(t)
	addrs := namedServers(p)
	p.space.apply(`{apiVersion: v1, kind: Service, metadata: {name: s}, spec: {ports: [{name: one, port: 80}, {name: two, port: 90}]}}`)
	for i, slice := range []struct{ addr, port string }{{addrs[0], "one, port: 8080"}, {addrs[1], "one, port: 8080"}, {addrs[1], "two, port: 9090"}} {
		p.space.apply(fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: s-%d, labels: {kubernetes.io/service-name: s}},
  addressType: IPv4, endpoints: [{addresses: [%s]}], ports: [{name: %s}]}`, i, slice.addr, slice.port))
	}
	p.awaitExec("a", answersOf("s:80"), "a:8080 b:8080")
	p.awaitExec("a", answersOf("s:90"), "b:9090")
}

func TestProxiesPassEveryMethod(t *testing.T) {
	p := newPodTest(t)
	program := filepath.Join(scratch, "echo-"+p.ns)
	p.must(goBuild(program, "wherry.dev/wherry/test/e2e/echo"))
	p.create("p", `{volumes: [{name: program, hostPath: {path: "`+program+`"}}],
  containers: [{name: app, args: [exec /echo], volumeMounts: [{name: program, mountPath: /echo}], readinessProbe: {tcpSocket: {port: 8080}}}]}`)
	p.ready("p")
	p.space.kubectl("expose", "pod", "p", "--port=80", "--target-port=8080")
	client, err := rest.HTTPClientFor(p.config)
	p.must(err)
	client.Timeout = 10 * time.Second
	for _, target := range []string{"pods/p:8080", "services/p:80"} {
		for method := range strings.FieldsSeq("GET HEAD POST PUT PATCH DELETE OPTIONS") {
			eventually(t, method+" reaches "+target, func() error {
				request, _ := http.NewRequestWithContext(t.Context(), method, p.config.Host+"/api/v1/namespaces/"+p.ns+"/"+target+"/proxy/a/b?c=d", nil)
				response, err := client.Do(request)
				if err != nil {
					return err
				}
				defer response.Body.Close()
				return expect(response.Header.Get("Seen"), method+" /a/b?c=d", nil)
			})
		}
	}
}

func TestNetworkObjectsCanBeChangedAndDeletedTogether(t *testing.T) {
	t.Parallel()
	n := shared(t)
	for kind, object := range map[string]string{
		"services":       `apiVersion: v1, kind: Service, spec: {ports: [{port: 80}]}`,
		"endpoints":      `apiVersion: v1, kind: Endpoints, subsets: [{addresses: [{ip: 192.0.2.1}]}]`,
		"endpointslices": `apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, endpoints: []`,
		"ingresses":      `apiVersion: networking.k8s.io/v1, kind: Ingress, spec: {ingressClassName: other, defaultBackend: {service: {name: s, port: {number: 80}}}}`,
		"ingressclasses": `apiVersion: networking.k8s.io/v1, kind: IngressClass, spec: {controller: example.com/other}`,
		"ipaddresses":    `apiVersion: networking.k8s.io/v1, kind: IPAddress, spec: {parentRef: {resource: things, name: a}}`,
	} {
		name, path := n.name+"-"+kind, "/apis/networking.k8s.io/v1/"
		switch kind {
		case "ipaddresses":
			name = "192.0.2.77"
		case "services", "endpoints":
			path = "/api/v1/namespaces/" + n.name + "/"
		case "endpointslices":
			path = "/apis/discovery.k8s.io/v1/namespaces/" + n.name + "/"
		case "ingresses":
			path += "namespaces/" + n.name + "/"
		}
		n.apply(`{metadata: {name: ` + name + `}, ` + object + `}`)
		n.kubectl("label", kind, name, n.name+"="+kind)
		listed := func() string {
			return n.kubectl("get", kind, "--all-namespaces", "--selector", n.name+"="+kind, "-o=jsonpath={.items[*].metadata.name}")
		}
		must(t, expect(listed(), name, nil))
		n.kubectl("delete", "--raw", path+kind+"?labelSelector="+n.name+"%3D"+kind)
		must(t, expect(listed(), "", nil))
	}
	n.kubectl("annotate", "servicecidr", "kubernetes", n.name+"=seen")
	must(t, expect(n.kubectl("get", "servicecidr", "kubernetes", "--subresource=status", "-o=jsonpath={.status.conditions[0].status}"), "True", nil))
	for _, kind := range []string{"endpoints", "endpointslice"} {
		if got := n.kubectl("get", kind, "kubernetes", "--namespace=default"); !strings.Contains(got, n.Addr().String()) {
			t.Errorf("the API's %s: %s", kind, got)
		}
	}
}
