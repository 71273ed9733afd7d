// Package ingress serves the Ingresses of the built-in class, on the nodes that are chosen for it.
package ingress

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	networkinginformers "k8s.io/client-go/informers/networking/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/wake"
	"wherry.dev/wherry/nodeagent/network/catalog"
	"wherry.dev/wherry/nodeagent/network/podlink"
	"wherry.dev/wherry/nodeagent/refs"
)

const (
	httpPort, httpsPort = 80, 443

	headerTimeout = 15 * time.Second
	idleTimeout   = 2 * time.Minute
	// retryPeriod paces the attempts on a port that another program holds.
	retryPeriod = 10 * time.Second
)

// Config is what a Server works with.
type Config struct {
	NodeName string
	PodCIDR  netip.Prefix
	// Address, if set, is the only one to listen on.
	Address netip.Addr

	// The caller starts the informers, after New.
	Nodes     coreinformers.NodeInformer
	Ingresses networkinginformers.IngressInformer
	Classes   networkinginformers.IngressClassInformer
	Catalog   *catalog.Catalog
	Secrets   *refs.Cache

	// AwaitProxy lets the Service proxy take its ports, and returns once it has.
	AwaitProxy func(context.Context)

	Events record.EventRecorder
	// Listening is told whether every port that the Ingresses need is open, and there is one.
	Listening func(bool)
}

// A Server holds the host's ports only while an Ingress needs them.
type Server struct {
	Config
	wakeUp wake.Signal
	served atomic.Pointer[served]
	pools  pools

	// These belong to Run.
	listeners map[uint16]*http.Server
	readers   map[string]*refs.Reader
	told      map[complaint]bool
}

// served is what requests go by. It is replaced whole.
type served struct {
	layout       layout
	certificates map[secretRef]*tls.Certificate
	source       netip.Addr
}

// New returns a Server, which does nothing until it is run.
func New(config Config) (*Server, error) {
	s := &Server{Config: config, wakeUp: wake.New(), listeners: map[uint16]*http.Server{}}
	s.served.Store(&served{})
	always := wake.OnChange(s.wakeUp.Raise)
	_, ingressErr := config.Ingresses.Informer().AddEventHandler(always)
	_, classErr := config.Classes.Informer().AddEventHandler(always)
	_, nodeErr := config.Nodes.Informer().AddEventHandler(wake.OnChangeOf(config.NodeName, s.wakeUp.Raise))
	return s, errors.Join(ingressErr, classErr, nodeErr)
}

// Run serves until the context ends.
func (s *Server) Run(ctx context.Context) {
	defer s.serve(ctx, nil, netip.Addr{})
	if s.Catalog.Wait(ctx) != nil || !cache.WaitFor(ctx, "",
		s.Nodes.Informer().HasSyncedChecker(), s.Ingresses.Informer().HasSyncedChecker(), s.Classes.Informer().HasSyncedChecker()) {
		return
	}
	// Whoever had the ports before a restart gets them again, be it ingress or a LoadBalancer Service.
	if node, err := s.Nodes.Lister().Get(s.NodeName); err == nil && node.Annotations[cluster.IngressAnnotation] != "" {
		ingresses, source := s.wanted()
		s.serve(ctx, ingresses, source)
	}
	s.AwaitProxy(ctx)
	for {
		var retry <-chan time.Time
		ingresses, source := s.wanted()
		open := s.serve(ctx, ingresses, source)
		if s.Listening(open && len(ingresses) > 0); !open {
			retry = time.After(retryPeriod)
		}
		select {
		case <-ctx.Done():
			return
		case <-s.wakeUp:
		case <-retry:
		}
	}
}

// wanted returns what this node should serve, and from which address it reaches pods.
func (s *Server) wanted() ([]*networkingv1.Ingress, netip.Addr) {
	// A cache's only error is that the object is not there.
	node, _ := s.Nodes.Lister().Get(s.NodeName)
	class, _ := s.Classes.Lister().Get(cluster.IngressClass)
	all, _ := s.Ingresses.Lister().List(labels.Everything())
	all = slices.DeleteFunc(all, func(ingress *networkingv1.Ingress) bool { return !cluster.IsBuiltIn(ingress) })
	if len(all) == 0 || !cluster.IsIngressNode(node) || node.Spec.PodCIDR == "" || class == nil || class.Spec.Controller != cluster.IngressController {
		return nil, netip.Addr{}
	}
	return all, cluster.IngressSource(node)
}

// serve makes these the Ingresses that are served, and reports whether their ports are open.
func (s *Server) serve(ctx context.Context, ingresses []*networkingv1.Ingress, source netip.Addr) (open bool) {
	all, complaints := arrange(ingresses)
	certificates, unreadable := s.readCertificates(ctx, all)
	old := s.served.Swap(&served{all, certificates, source})
	err := errors.Join(podlink.MoveLocal(old.source, source), s.hold(httpPort, len(ingresses) > 0), s.hold(httpsPort, len(certificates) > 0))
	for _, ingress := range ingresses {
		if err != nil {
			complaints = append(complaints, complaint{ingress, err.Error()})
		}
	}
	told := map[complaint]bool{}
	for _, c := range slices.Concat(complaints, unreadable) {
		if told[c] = true; !s.told[c] {
			s.Events.Eventf(c.ingress, corev1.EventTypeWarning, "NotServed", "On node %s: %s", s.NodeName, c.message)
		}
	}
	s.told = told
	return err == nil
}

// readCertificates also follows the Secrets that are in use, and no others.
func (s *Server) readCertificates(ctx context.Context, all layout) (certificates map[secretRef]*tls.Certificate, complaints []complaint) {
	for _, reader := range s.readers {
		defer reader.Close()
	}
	certificates, s.readers = map[secretRef]*tls.Certificate{}, map[string]*refs.Reader{}
	// One Secret may serve any number of host names, and parsing a key is slow.
	parsed := map[types.NamespacedName]func() (*tls.Certificate, error){}
	for _, ref := range all.secrets {
		name := types.NamespacedName{Namespace: ref.ingress.Namespace, Name: ref.name}
		if parsed[name] == nil {
			parsed[name] = sync.OnceValues(func() (*tls.Certificate, error) { return s.readCertificate(ctx, name) })
		}
		if pair, err := parsed[name](); err == nil {
			certificates[ref] = pair
		} else {
			complaints = append(complaints, complaint{ref.ingress, fmt.Sprintf("No certificate from the Secret %s: %v", ref.name, err)})
		}
	}
	return certificates, complaints
}

func (s *Server) readCertificate(ctx context.Context, name types.NamespacedName) (*tls.Certificate, error) {
	if s.readers[name.Namespace] == nil {
		s.readers[name.Namespace] = s.Secrets.Reader(name.Namespace, s.wakeUp.Raise)
	}
	secret, err := s.readers[name.Namespace].Secret(ctx, name.Name)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	return &pair, err
}

func (s *Server) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	now := s.served.Load()
	if certificate := now.certificates[now.layout.secrets.lookup(hello.ServerName)]; certificate != nil {
		return certificate, nil
	}
	return nil, nil // The library then tells the client that the name is unknown.
}

// hold opens or closes a port.
func (s *Server) hold(port uint16, wanted bool) error {
	if server := s.listeners[port]; server != nil && !wanted {
		delete(s.listeners, port)
		return server.Close()
	} else if server != nil || !wanted {
		return nil
	}
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: s.Address.AsSlice(), Port: int(port)})
	if err != nil {
		return fmt.Errorf("port %d cannot be opened: %w", port, err)
	}
	server := &http.Server{
		Handler: http.HandlerFunc(s.forward), TLSConfig: &tls.Config{GetCertificate: s.certificate},
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		// Any stranger can cause what is logged here.
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelInfo),
	}
	s.listeners[port] = server
	go func() {
		// Both end only with Close.
		if port == httpsPort {
			_ = server.ServeTLS(listener, "", "")
		} else {
			_ = server.Serve(listener)
		}
	}()
	return nil
}
