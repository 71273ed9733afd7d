package e2e

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	certutil "k8s.io/client-go/util/cert"

	"wherry.dev/wherry/test/lab"
)

const shop = `
{apiVersion: v1, kind: Pod, metadata: {name: echo, labels: {app: echo}}, spec: {nodeName: host-2, terminationGracePeriodSeconds: 0,
  volumes: [{name: program, hostPath: {path: "%s"}}],
  containers: [{name: main, image: "%s", command: [/echo], volumeMounts: [{name: program, mountPath: /echo}], readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: echo}, spec: {selector: {app: echo},
  ports: [{name: plain, port: 80, targetPort: 8080}, {name: two, port: 81, targetPort: 8080, appProtocol: kubernetes.io/h2c}]}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: shop}
spec:
  tls: [{hosts: [shop.example], secretName: shop}]
  rules:
  - host: shop.example
    http:
      paths:
      - {path: /app, pathType: Prefix, backend: {service: {name: echo, port: {number: 80}}}}
      - {path: /two, pathType: Exact, backend: {service: {name: echo, port: {name: two}}}}
      - {path: /none, pathType: Prefix, backend: {service: {name: missing, port: {number: 80}}}}
`

var echoProgram = sync.OnceValues(func() (string, error) {
	path := filepath.Join(scratch, "echo")
	return path, goBuild(path, "wherry.dev/wherry/test/e2e/echo")
})

func TestBuiltInIngress(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, node := hosts[0], hosts[1]
	program, err := echoProgram()
	must(t, err)
	server.upForOthers(t)
	node.join(t, server, server.token(t))
	n := server.namespace(t)
	const listening = "ss -Hltn '( sport = 80 or sport = 443 )' | wc -l"
	must(t, expect(server.run(t, "sh", "-c", listening), "0", nil))

	cert, key, err := certutil.GenerateSelfSignedCertKey("shop.example", nil, nil)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(cert)
	dial := func(ctx context.Context, from *cluster, address string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(address)
		return server.outside.DialContext(ctx, "tcp", net.JoinHostPort(from.Addr().String(), port))
	}
	answers := func(at *cluster, url, want string) {
		t.Helper()
		client := http.Client{Timeout: 8 * time.Second, Transport: &http.Transport{
			DialContext:     func(ctx context.Context, _, address string) (net.Conn, error) { return dial(ctx, at, address) },
			TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true,
		}}
		defer client.CloseIdleConnections()
		eventually(t, url+" answers", func() error {
			request, _ := http.NewRequest(http.MethodGet, url, nil)
			request.Header.Set("X-Forwarded-For", "192.0.2.66")
			response, err := client.Do(request)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			line, _ := bufio.NewReader(response.Body).ReadString('\n')
			if got := fmt.Sprint(response.Proto, " ", response.StatusCode, " ", line); !strings.Contains(got, want) {
				return fmt.Errorf("got %q, want %q", got, want)
			}
			return nil
		})
	}
	n.apply(fmt.Sprintf(shop, program, lab.Image))
	answers(server, "http://shop.example/app/a?b=c;d", "200 HTTP/1.1 shop.example/app/a?b=c;d 198.51.100.1 http")
	n.apply(fmt.Sprintf("{apiVersion: v1, kind: Secret, type: kubernetes.io/tls, metadata: {name: shop}, stringData: {tls.crt: %q, tls.key: %q}}", cert, key))
	answers(server, "https://shop.example/two", "HTTP/2.0 200 HTTP/2.0 shop.example/two 198.51.100.1 https")
	for url, want := range map[string]string{
		"shop.example/app/stream": "200 first", "shop.example/two/more": " 404 ", "other.example/app": " 404 ",
		"shop.example/none": " 503 ", "shop.example/app/%2e%2e/admin": " 400 ",
	} {
		answers(server, "http://"+url, want)
	}
	n.kubectl("wait", "ingress/shop", "--for=jsonpath={.status.loadBalancer.ingress[0].ip}="+server.Addr().String())

	conn, err := dial(t.Context(), server, ":80")
	must(t, err)
	defer conn.Close()
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	config, err := websocket.NewConfig("ws://shop.example/app/socket", "http://shop.example")
	must(t, err)
	socket, err := websocket.NewClient(config, conn)
	must(t, err)
	must(t, websocket.Message.Send(socket, "ping"))
	var echoed string
	err = websocket.Message.Receive(socket, &echoed)
	must(t, expect(echoed, "ping", err))

	t.Log("only an ingress node reads the certificate")
	mayRead := func() string {
		out, _ := n.tryKubectl("", "auth", "can-i", "get", "secret/shop", "--as=system:node:host-2", "--as-group=system:nodes") // It fails to say no.
		answer, _, _ := strings.Cut(out, " ")
		return answer
	}
	must(t, expect(mayRead()+node.run(t, "sh", "-c", listening), "no0", nil))
	n.kubectl("label", "node/host-2", "wherry.dev/ingress=true")
	answers(node, "https://shop.example/app", " 200 ")

	t.Log("it obeys NetworkPolicy, also on the pod's own host")
	const policy = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: only}, spec: {podSelector: {}, ingress: [{from: [%s]}]}}"
	n.apply(fmt.Sprintf(policy, "{podSelector: {}}"))
	answers(node, "http://shop.example/app", " 502 ")
	answers(server, "http://shop.example/app", " 502 ")
	n.apply(fmt.Sprintf(policy, "{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: wherry-ingress}}}"))
	answers(node, "http://shop.example/app", " 200 ")
	answers(server, "http://shop.example/app", " 200 ")

	t.Log("a Service that waits for the port does not get it by a restart")
	n.apply(`{apiVersion: v1, kind: Service, metadata: {name: waiting}, spec: {type: LoadBalancer, ports: [{port: 80}]}}`)
	n.kubectl("wait", "service/waiting", "--for=condition=wherry.dev/LoadBalancer=False")
	must(t, server.process.Signal(syscall.SIGTERM))
	must(t, server.process.Wait(t.Context()))
	server.up(t)
	answers(server, "http://shop.example/app", " 200 ")

	n.apply(`{apiVersion: networking.k8s.io/v1, kind: IngressClass, spec: {controller: example.com/own},
  metadata: {name: own, annotations: {ingressclass.kubernetes.io/is-default-class: "true"}}}`)
	n.kubectl("wait", "ingressclass/wherry", `--for=jsonpath={.metadata.annotations.ingressclass\.kubernetes\.io/is-default-class}=false`)
	must(t, server.process.Signal(syscall.SIGTERM))
	must(t, server.process.Wait(t.Context()))
	server.up(t, "--no-ingress")
	eventually(t, "the ports are free", func() error {
		return expect(server.run(t, "sh", "-c", listening)+node.run(t, "sh", "-c", listening), "00", nil)
	})
}
