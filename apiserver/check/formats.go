package check

import (
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/api/validate/content"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
)

// The formats that many kinds share.
var (
	DNSLabel    Format = validation.IsDNS1123Label
	Subdomain   Format = validation.IsDNS1123Subdomain
	LabelKey    Format = content.IsLabelKey
	LabelValue  Format = content.IsLabelValue
	PathSegment Format = content.IsPathSegmentName
)

// NoBacksteps is the format of a path without "..".
func NoBacksteps(value string) []string {
	if slices.Contains(strings.Split(value, "/"), "..") {
		return []string{"must not contain '..'"}
	}
	return nil
}

// RelativePath is the format of a path that stays below the folder it starts from.
func RelativePath(value string) []string {
	if path.IsAbs(value) {
		return append(NoBacksteps(value), "must be a relative path")
	}
	return NoBacksteps(value)
}

// Labels checks a set of labels.
func (f Field) Labels(labels map[string]string) {
	f.Add(metavalidation.ValidateLabels(labels, f.path)...)
}

// Annotations checks a set of annotations.
func (f Field) Annotations(annotations map[string]string) {
	f.Add(apivalidation.ValidateAnnotations(annotations, f.path)...)
}

// Selector checks a label selector that may be nil.
func (f Field) Selector(selector *metav1.LabelSelector) {
	f.Add(metavalidation.ValidateLabelSelector(selector, metavalidation.LabelSelectorValidationOptions{}, f.path)...)
}

// Conditions checks a list of standard conditions.
func (f Field) Conditions(conditions []metav1.Condition) {
	f.Add(metavalidation.ValidateConditions(conditions, f.path)...)
}

// IP checks an address, and returns it. The result is not valid if the text was not.
func (f Field) IP(value string) netip.Addr {
	f.Add(validation.IsValidIPForLegacyField(f.path, value, true, nil)...)
	addr, _ := netip.ParseAddr(value)
	return addr
}

// RoutableIP checks an address to which a cluster may send traffic. Others would lead to the host's own
// services, or to a cloud's metadata service.
func (f Field) RoutableIP(value string) netip.Addr {
	addr := f.IP(value)
	f.Want(!addr.IsUnspecified(), value, "may not be unspecified ("+value+")")
	f.Want(!addr.IsLoopback(), value, "may not be in the loopback range (127.0.0.0/8, ::1/128)")
	f.Want(!addr.IsLinkLocalUnicast(), value, "may not be in the link-local range (169.254.0.0/16, fe80::/10)")
	f.Want(!addr.IsLinkLocalMulticast(), value, "may not be in the link-local multicast range (224.0.0.0/24, ff02::/10)")
	return addr
}

// CIDR checks an address range, and returns it.
func (f Field) CIDR(value string) netip.Prefix {
	f.Add(validation.IsValidCIDRForLegacyField(f.path, value, true, nil)...)
	prefix, _ := netip.ParsePrefix(value)
	return prefix
}

// Port checks a port number.
func (f Field) Port(port int32) { f.Between(&port, 1, 65535) }

// PortOrName checks a port that is given by number or by name.
func (f Field) PortOrName(port intstr.IntOrString) {
	if port.Type == intstr.Int {
		f.Port(port.IntVal)
	} else {
		f.Is(port.StrVal, validation.IsValidPortName)
	}
}

// NonNegativeQuantity checks the sign and size of a quantity. Sums of quantities are exact, so one with
// an exponent in the millions would stall every controller that adds it to another.
func (f Field) NonNegativeQuantity(q resource.Quantity) {
	f.Want(q.AsApproximateFloat64() < 1e308, q.String(), "must be less than 1e308")
	f.Want(q.Sign() >= 0, q.String(), "must be greater than or equal to 0")
}

// CountOrPercent checks a number or percentage that may be nil, and returns its figure.
func (f Field) CountOrPercent(value *intstr.IntOrString) int {
	if value == nil {
		return 0
	}
	if value.Type == intstr.Int {
		f.AtLeast(&value.IntVal, 0)
		return int(value.IntVal)
	}
	f.Is(value.StrVal, validation.IsValidPercent)
	percent, _ := strconv.Atoi(strings.TrimSuffix(value.StrVal, "%"))
	return percent
}

// Share is CountOrPercent for a part of a whole, which cannot exceed 100%.
func (f Field) Share(value *intstr.IntOrString) int {
	figure := f.CountOrPercent(value)
	f.Want(figure <= 100 || value.Type == intstr.Int, value, "must not be greater than 100%")
	return figure
}

// Matchers checks a list that says what a rule applies to: some values, or only "*".
func (f Field) Matchers(values []string) {
	f.Require(len(values) > 0)
	f.Want(len(values) <= 1 || !slices.Contains(values, "*"), values, "if '*' is present, must not specify other values")
}

// DriverName is the format of a CSI driver's name.
func DriverName(name string) []string {
	if len(name) > validation.DNS1123LabelMaxLength {
		return []string{content.MaxLenError(validation.DNS1123LabelMaxLength)}
	}
	return Subdomain(strings.ToLower(name))
}

// Group checks the name of an API group that may be nil.
func (f Field) Group(name *string) {
	if name != nil {
		f.Is(*name, Subdomain)
	}
}

// Distinct checks that no value of a list is repeated.
func (f Field) Distinct[T comparable](values []T) {
	seen := sets.New[T]()
	for i, value := range values {
		f.Index(i).Unique(seen, value)
	}
}

// Finalizer is the format of a finalizer: one of the few that the cluster knows, or a name under a domain.
func Finalizer(name string) []string {
	if !strings.Contains(name, "/") && !slices.Contains([]string{"kubernetes", metav1.FinalizerOrphanDependents, metav1.FinalizerDeleteDependents}, name) {
		return []string{"name is neither a standard finalizer name nor is it fully qualified"}
	}
	return LabelKey(name)
}
