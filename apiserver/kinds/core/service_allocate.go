package core

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/cluster"
)

// IPAllocator is the manager that the IPAddress objects of Services are labelled with.
const IPAllocator = "ipallocator.k8s.io"

// A pool is a range of numbers that Services claim: cluster IPs or node ports.
type pool struct {
	backend *store.Backend
	noun    string
	// The numbers from first to just below dynamic are handed out last, since manifests name them.
	first, dynamic, last uint32
	prefix               string
	format               func(uint32) string
}

func (p pool) key(n uint32) string { return p.prefix + p.format(n) }

// problem says why a number that a client asks for cannot be had, if it cannot.
func (p pool) problem(ctx context.Context, n uint32) (string, error) {
	if n < p.first || n > p.last {
		return fmt.Sprintf("provided %s is not in the valid range. The range of valid %ss is %s-%s", p.noun, p.noun, p.format(p.first), p.format(p.last)), nil
	}
	taken, err := p.backend.Claimed(ctx, p.key(n))
	if taken {
		return fmt.Sprintf("provided %s is already allocated", p.noun), nil
	}
	return "", err
}

// pick finds a number that is free now. Only the write of the Service takes it.
func (p pool) pick(ctx context.Context, avoid func(uint32) bool) (uint32, error) {
	// Guessing costs the same however many are taken, and rarely fails until the pool is nearly full.
	for range 8 {
		n := p.dynamic + rand.N(p.last-p.dynamic+1)
		if taken, err := p.backend.Claimed(ctx, p.key(n)); err != nil || (!taken && !avoid(n)) {
			return n, err
		}
	}
	taken, err := p.backend.ClaimedUnder(ctx, p.prefix)
	if err != nil {
		return 0, err
	}
	for n := p.last; n >= p.first; n-- {
		if !taken.Has(p.key(n)) && !avoid(n) {
			return n, nil
		}
	}
	return 0, apierrors.NewInternalError(fmt.Errorf("cannot allocate a %s: the range is full", p.noun))
}

// allocator gives Services their cluster IPs and node ports. It keeps no state: what is taken is in
// the store, as claims. The claim of an address is its IPAddress object.
type allocator struct {
	ips, ports pool
	ipCodec    runtime.Codec
}

func newAllocator(r *registry.Registry, network cluster.Network) *allocator {
	base := ipNumber(network.ServiceCIDR.Addr())
	size := uint32(1) << (32 - network.ServiceCIDR.Bits())
	return &allocator{
		ipCodec: r.StorageCodec(networkingv1.SchemeGroupVersion),
		ips: pool{
			backend: r.Backend, noun: "IP", prefix: store.Key(networkingv1.Resource("ipaddresses"), "") + "/", format: ipText,
			first: base + 1, dynamic: base + 1 + min(max(size/16, 11), 256), last: base + size - 2,
		},
		ports: pool{
			backend: r.Backend, noun: "port", prefix: "/claims/nodeports/", format: func(n uint32) string { return strconv.Itoa(int(n)) },
			first: 30000, dynamic: 30086, last: 32767,
		},
	}
}

func ipNumber(addr netip.Addr) uint32 { return binary.BigEndian.Uint32(addr.AsSlice()) }

func ipText(n uint32) string {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, n))).String()
}

func wantsNodePorts(s *corev1.Service) bool {
	return hasNodePorts(s) && ptr.Deref(s.Spec.AllocateLoadBalancerNodePorts, true)
}

func nodePortsOf(s *corev1.Service) sets.Set[int32] {
	ports := sets.New(s.Spec.HealthCheckNodePort)
	for _, port := range s.Spec.Ports {
		ports.Insert(port.NodePort)
	}
	return ports.Delete(0)
}

func (a *allocator) claims(s *corev1.Service) (store.Claims, error) {
	claims := store.Claims{}
	if hasNodePorts(s) {
		for port := range nodePortsOf(s) {
			claims[a.ports.key(uint32(port))] = []byte(s.Namespace + "/" + s.Name)
		}
	}
	addr, err := netip.ParseAddr(s.Spec.ClusterIP)
	if err != nil {
		return claims, nil
	}
	claims[a.ips.key(ipNumber(addr))], err = runtime.Encode(a.ipCodec, &networkingv1.IPAddress{
		Name: addr.String(), UID: uuid.NewUUID(), CreationTimestamp: metav1.Now(),
		Labels: map[string]string{networkingv1.LabelIPAddressFamily: string(corev1.IPv4Protocol), networkingv1.LabelManagedBy: IPAllocator},
		Spec:   networkingv1.IPAddressSpec{ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: s.Namespace, Name: s.Name}},
	})
	return claims, err
}

// assign fills in the address and ports that a Service leaves to the server, and checks those it names.
func (a *allocator) assign(ctx context.Context, s, old *corev1.Service) error {
	if old == nil {
		old = &corev1.Service{}
	} else {
		carryOver(s, old)
	}
	if !isAlias(s) {
		if err := a.assignIP(ctx, s, old); err != nil {
			return err
		}
		defaultFamilies(s)
	}
	if len(s.Spec.ClusterIPs) == 0 && s.Spec.ClusterIP != "" {
		s.Spec.ClusterIPs = []string{s.Spec.ClusterIP}
	}
	if !hasNodePorts(s) {
		return nil
	}
	return a.assignPorts(ctx, s, old)
}

func defaultFamilies(s *corev1.Service) {
	policy := corev1.IPFamilyPolicySingleStack
	if isManual(s) {
		policy = corev1.IPFamilyPolicyRequireDualStack
	}
	registry.DefaultPtr(&s.Spec.IPFamilyPolicy, policy)
	if len(s.Spec.IPFamilies) == 0 {
		s.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv4Protocol}
		if isManual(s) && *s.Spec.IPFamilyPolicy != corev1.IPFamilyPolicySingleStack {
			s.Spec.IPFamilies = append(s.Spec.IPFamilies, corev1.IPv6Protocol)
		}
	}
}

func (a *allocator) assignIP(ctx context.Context, s, old *corev1.Service) error {
	if s.Spec.ClusterIP == "" {
		n, err := a.ips.pick(ctx, func(uint32) bool { return false })
		s.Spec.ClusterIP = ipText(n)
		return err
	}
	// Validation speaks for a malformed address, and for a change of one.
	if addr, _ := netip.ParseAddr(s.Spec.ClusterIP); addr.Is4() && old.Spec.ClusterIP == "" {
		return refuseUnavailable(ctx, a.ips, ipNumber(addr), s, field.NewPath("spec", "clusterIPs"), []string{s.Spec.ClusterIP})
	}
	return nil
}

func (a *allocator) assignPorts(ctx context.Context, s, old *corev1.Service) error {
	held := sets.New[int32]()
	if hasNodePorts(old) {
		held = nodePortsOf(old)
	}
	settle := func(path *field.Path, port *int32, wanted bool) error {
		if *port != 0 && !held.Has(*port) {
			return refuseUnavailable(ctx, a.ports, uint32(*port), s, path, *port)
		}
		if *port != 0 || !wanted {
			return nil
		}
		mine := nodePortsOf(s)
		n, err := a.ports.pick(ctx, func(n uint32) bool { return mine.Has(int32(n)) })
		*port = int32(n)
		return err
	}
	// The TCP and UDP ports of one number share a node port.
	byNumber := map[int32]int32{}
	for i := range s.Spec.Ports {
		port := &s.Spec.Ports[i]
		if wantsNodePorts(s) {
			registry.Default(&port.NodePort, byNumber[port.Port])
		}
		if err := settle(field.NewPath("spec", "ports").Index(i).Child("nodePort"), &port.NodePort, wantsNodePorts(s)); err != nil {
			return err
		}
		byNumber[port.Port] = port.NodePort
	}
	return settle(field.NewPath("spec", "healthCheckNodePort"), &s.Spec.HealthCheckNodePort, needsHealthCheck(s))
}

func refuseUnavailable(ctx context.Context, p pool, n uint32, s *corev1.Service, path *field.Path, shown any) error {
	problem, err := p.problem(ctx, n)
	if problem == "" {
		return err
	}
	return apierrors.NewInvalid(schema.GroupKind{Kind: "Service"}, s.Name, field.ErrorList{field.Invalid(path, shown, problem)})
}

// retryingServices starts a write again when another Service took its pick in the meantime. Each such
// loss is another's success, so the retries end.
type retryingServices struct {
	*registry.Store[*corev1.Service]
}

func (s retryingServices) Create(ctx context.Context, obj runtime.Object, admit rest.ValidateObjectFunc, options *metav1.CreateOptions) (runtime.Object, error) {
	for {
		if out, err := s.Store.Create(ctx, obj.DeepCopyObject(), admit, options); !errors.Is(err, store.ErrClaimed) {
			return out, err
		}
	}
}

func (s retryingServices) Update(ctx context.Context, name string, update rest.UpdatedObjectInfo, admitCreate rest.ValidateObjectFunc,
	admitUpdate rest.ValidateObjectUpdateFunc, forceCreate bool, options *metav1.UpdateOptions) (runtime.Object, bool, error) {
	for {
		if out, created, err := s.Store.Update(ctx, name, update, admitCreate, admitUpdate, forceCreate, options); !errors.Is(err, store.ErrClaimed) {
			return out, created, err
		}
	}
}
