// Package probe runs a container's probes and lifecycle hooks, and keeps the verdict of its probes.
// Network checks are made by the agent, so they need no tool in the image.
package probe

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
)

const (
	// userAgent is what servers look for to keep probes out of their logs.
	userAgent     = "kube-probe/1.38"
	mostOutput    = 1024
	mostBody      = 10 << 10
	mostRedirects = 10
)

// ErrUnknown marks a check that could not be made, which says nothing of the container.
var ErrUnknown = errors.New("the check could not be made")

// Target is a running container.
type Target struct {
	Container *corev1.Container
	// Addr is the pod's address, and NetNS the path of its network namespace.
	Addr  netip.Addr
	NetNS string
	Exec  func(context.Context, engine.Command) error
}

// Check runs a probe once, within its timeout.
func (t Target) Check(ctx context.Context, p *corev1.Probe) error {
	timeout := podspec.Seconds(max(p.TimeoutSeconds, 1))
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var err error
	switch {
	case p.Exec != nil:
		// Only literal values are expanded, so that no Secret can end up in an Event.
		env := map[string]string{}
		for _, v := range t.Container.Env {
			if v.ValueFrom == nil {
				env[v.Name] = v.Value
			}
		}
		err = t.exec(ctx, podspec.ExpandAll(p.Exec.Command, env))
	case p.HTTPGet != nil:
		var status int
		if status, err = t.get(ctx, p.HTTPGet); err == nil && (status < http.StatusOK || status >= http.StatusBadRequest) {
			err = fmt.Errorf("HTTP probe failed with statuscode: %d", status)
		}
	case p.TCPSocket != nil:
		err = t.connect(ctx, p.TCPSocket)
	case p.GRPC != nil:
		err = t.grpc(ctx, p.GRPC)
	}
	if errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, ErrUnknown) {
		return fmt.Errorf("timed out after %s", timeout)
	}
	return err
}

// Hook runs a lifecycle hook. As on Kubernetes, any reply to an HTTP hook is success.
func (t Target) Hook(ctx context.Context, h *corev1.LifecycleHandler) error {
	switch {
	case h.Exec != nil:
		return t.exec(ctx, h.Exec.Command)
	case h.HTTPGet != nil:
		_, err := t.get(ctx, h.HTTPGet)
		return err
	case h.Sleep != nil:
		if !sleep(ctx, podspec.Seconds(h.Sleep.Seconds)) {
			return ctx.Err()
		}
		return nil
	}
	return errors.New("tcpSocket is not supported in a hook: use exec, httpGet or sleep")
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func (t Target) exec(ctx context.Context, args []string) error {
	var output head
	err := t.Exec(ctx, engine.Command{Args: args, Out: &output, Err: &output, KillOnCancel: true})
	if _, ran := errors.AsType[engine.ExitError](err); ran {
		if text := strings.ToValidUTF8(string(bytes.TrimSpace(output)), "?"); text != "" {
			return fmt.Errorf("%w: %s", err, text)
		}
		return err
	}
	if err != nil && (ctx.Err() == nil || errors.Is(err, engine.ErrNotStarted)) {
		return fmt.Errorf("%w: %w", ErrUnknown, err)
	}
	return err
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), mostOutput-len(*h))]...)
	return len(p), nil
}

func (t Target) address(host string, port intstr.IntOrString) (string, error) {
	number := port.IntValue()
	for _, p := range t.Container.Ports {
		if port.Type == intstr.String && p.Name == port.StrVal {
			number = int(p.ContainerPort)
		}
	}
	if number == 0 {
		return "", fmt.Errorf("the container has no port named %q", port.StrVal)
	}
	return net.JoinHostPort(cmp.Or(host, t.Addr.String()), strconv.Itoa(number)), nil
}

// dial reaches the pod from the host, and anything else from inside the pod. So a probe whose host is
// 127.0.0.1 reaches only what the pod itself could.
func (t Target) dial(ctx context.Context, _, address string) (net.Conn, error) {
	if to, err := netip.ParseAddrPort(address); err != nil || to.Addr() != t.Addr {
		return DialIn(ctx, t.NetNS, address)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

func (t Target) connect(ctx context.Context, action *corev1.TCPSocketAction) error {
	address, err := t.address(action.Host, action.Port)
	if err != nil {
		return err
	}
	conn, err := t.dial(ctx, "tcp", address)
	if err == nil {
		conn.Close()
	}
	return err
}

// unverified is how Kubernetes probes over TLS: a pod's certificate does not name its address.
func unverified() *tls.Config { return &tls.Config{InsecureSkipVerify: true} }

func (t Target) get(ctx context.Context, action *corev1.HTTPGetAction) (status int, err error) {
	// Only the path and query are taken from the field, whatever else it holds.
	target := &url.URL{Scheme: strings.ToLower(string(cmp.Or(action.Scheme, corev1.URISchemeHTTP))), Path: action.Path}
	if parsed, err := url.Parse(action.Path); err == nil {
		target.Path, target.RawPath, target.RawQuery = parsed.Path, parsed.RawPath, parsed.RawQuery
	}
	if target.Host, err = t.address(action.Host, action.Port); err != nil {
		return 0, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return 0, err
	}
	for _, h := range action.HTTPHeaders {
		req.Header.Add(h.Name, h.Value)
	}
	for name, value := range map[string]string{"User-Agent": userAgent, "Accept": "*/*"} {
		if _, set := req.Header[name]; !set {
			req.Header.Set(name, value)
		}
	}
	if req.Header.Get("Accept") == "" {
		req.Header.Del("Accept")
	}
	req.Host = req.Header.Get("Host")

	transport := &http.Transport{
		// The transport would let a dial run on after the request has timed out.
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			return t.dial(ctx, network, address)
		},
		TLSClientConfig: unverified(), DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 64 << 10,
	}
	if ptr.Deref(action.Protocol, "") == corev1.HTTPProtocolHTTP2 {
		transport.Protocols = new(http.Protocols)
		transport.Protocols.SetHTTP2(true)
		transport.Protocols.SetUnencryptedHTTP2(true)
	}
	defer transport.CloseIdleConnections()
	reply, err := (&http.Client{Transport: transport, CheckRedirect: stayOnHost}).Do(req)
	if err != nil {
		return 0, err
	}
	defer reply.Body.Close()
	_, _ = io.CopyN(io.Discard, reply.Body, mostBody) // Hanging up early would put errors in the server's log.
	return reply.StatusCode, nil
}

// stayOnHost takes a redirect to another host as the answer, and so as success.
func stayOnHost(next *http.Request, via []*http.Request) error {
	switch {
	case next.URL.Hostname() != via[0].URL.Hostname():
		return http.ErrUseLastResponse
	case len(via) >= mostRedirects:
		return fmt.Errorf("stopped after %d redirects", mostRedirects)
	}
	return nil
}

func (t Target) grpc(ctx context.Context, action *corev1.GRPCAction) error {
	address, err := t.address("", intstr.FromInt32(action.Port))
	if err != nil {
		return err
	}
	security := insecure.NewCredentials()
	if ptr.Deref(action.Mode, "") == corev1.GRPCProbeModeTLS {
		security = credentials.NewTLS(unverified())
	}
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(security), grpc.WithUserAgent(userAgent),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return t.dial(ctx, "tcp", address) }))
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{Service: ptr.Deref(action.Service, "")})
	if err == nil && reply.GetStatus() != healthpb.HealthCheckResponse_SERVING {
		return fmt.Errorf("service unhealthy (responded with %q)", reply.GetStatus())
	}
	return err
}
