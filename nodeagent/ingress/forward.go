package ingress

import (
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/network/proxy"
)

const (
	dialTimeout = 5 * time.Second
	// answerTimeout is how long a pod may take to begin its answer. The rest may take any time.
	answerTimeout = 5 * time.Minute
	// poolLife bounds how long a connection to a pod is reused, and so how long it outlives a NetworkPolicy that forbids it.
	poolLife = 10 * time.Second
)

// forward sends a request to a pod.
func (s *Server) forward(w http.ResponseWriter, r *http.Request) {
	// A pod might resolve such a path to one that no rule exposes.
	if slices.Contains(strings.Split(r.URL.Path, "/"), "..") {
		http.Error(w, "the path has a .. in it", http.StatusBadRequest)
		return
	}
	b := s.served.Load().layout.find((&url.URL{Host: r.Host}).Hostname(), r.URL.Path)
	if b == nil {
		http.Error(w, "no Ingress has this host and path", http.StatusNotFound)
		return
	}
	target, h2c := s.pick(*b)
	if !target.IsValid() {
		http.Error(w, "no pod is ready behind this path", http.StatusServiceUnavailable)
		return
	}
	(&httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = "http", target.String(), p.In.URL.RawQuery
			p.SetXForwarded()
			p.Out.Header.Set("X-Real-Ip", p.Out.Header.Get("X-Forwarded-For"))
		},
		Transport:     s.pools.get(s.served.Load().source, h2c),
		FlushInterval: -1,
		ErrorLog:      slog.NewLogLogger(slog.DiscardHandler, slog.LevelInfo),
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) {
			http.Error(w, "the pod behind this path did not answer", http.StatusBadGateway)
		},
	}).ServeHTTP(w, r)
}

// pick returns one of a backend's pods, and whether it speaks HTTP/2. A terminating one is taken only if no other is left.
func (s *Server) pick(b backend) (_ netip.AddrPort, h2c bool) {
	service := ptr.Deref(s.Catalog.Service(b.service), corev1.Service{})
	i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool {
		return p.Protocol == corev1.ProtocolTCP && (p.Port == b.port.Number || b.port.Name != "" && p.Name == b.port.Name)
	})
	if i < 0 {
		return netip.AddrPort{}, false
	}
	port := service.Spec.Ports[i]
	pods := slices.DeleteFunc(proxy.Targets(s.Catalog.Slices(b.service), port.Name), func(a netip.AddrPort) bool { return !s.PodCIDR.Contains(a.Addr()) })
	if len(pods) == 0 {
		return netip.AddrPort{}, false
	}
	return pods[rand.IntN(len(pods))], ptr.Deref(port.AppProtocol, "") == "kubernetes.io/h2c"
}

// pools holds the connections to pods: one transport for HTTP/1.1, and one for HTTP/2.
type pools struct {
	mu         sync.Mutex
	transports map[bool]*http.Transport
	made       time.Time
}

func (p *pools) get(source netip.Addr, h2c bool) *http.Transport {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.made) > poolLife {
		for _, old := range p.transports {
			old.CloseIdleConnections()
		}
		p.transports, p.made = map[bool]*http.Transport{}, time.Now()
	}
	if p.transports[h2c] == nil {
		var protocols http.Protocols
		protocols.SetHTTP1(!h2c)
		protocols.SetUnencryptedHTTP2(h2c)
		p.transports[h2c] = &http.Transport{
			DialContext: (&net.Dialer{Timeout: dialTimeout, LocalAddr: &net.TCPAddr{IP: source.AsSlice()}}).DialContext,
			Protocols:   &protocols, DisableCompression: true, ResponseHeaderTimeout: answerTimeout,
			// Most servers keep an idle connection for longer, so none is closed under a request.
			IdleConnTimeout: time.Second, MaxIdleConnsPerHost: 64,
		}
	}
	return p.transports[h2c]
}
