// Package certificates declares the kinds of the certificates.k8s.io API group.
package certificates

import (
	"cmp"
	"context"
	"crypto/x509"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apiserver/pkg/endpoints/request"
	certutil "k8s.io/client-go/util/cert"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
	"wherry.dev/wherry/internal/pki"
)

type (
	csr       = certificatesv1.CertificateSigningRequest
	condition = certificatesv1.CertificateSigningRequestCondition
)

// Install declares the group.
func Install(r *registry.Registry) {
	v := r.AddVersion(certificatesv1.SchemeGroupVersion, certificatesv1.AddToScheme)
	registry.Add(v, requestKind)
	registry.Add(v, bundleKind)
}

var keyUsages = []certificatesv1.KeyUsage{
	"any", "cert sign", "client auth", "code signing", "content commitment", "crl sign", "data encipherment", "decipher only",
	"digital signature", "email protection", "encipher only", "ipsec end system", "ipsec tunnel", "ipsec user", "key agreement",
	"key encipherment", "microsoft sgc", "netscape sgc", "ocsp signing", "s/mime", "server auth", "signing", "timestamping",
}

var requestKind = registry.Kind[*csr]{
	Resource:      "certificatesigningrequests",
	ShortNames:    []string{"csr"},
	ClusterScoped: true,
	Name:          registry.AnyName,
	PrepareCreate: recordRequester,
	PrepareUpdate: func(r, old *csr) { r.Spec = old.Spec },
	ValidateCreate: func(f check.Field, r *csr) {
		f = f.At("spec")
		if _, err := pki.ParseRequest(r.Spec.Request); err != nil {
			f.At("request").Invalid("", err.Error())
		}
		f.At("signerName").Required(r.Spec.SignerName, signerName)
		f.At("expirationSeconds").AtLeast(r.Spec.ExpirationSeconds, 600)
		f.At("usages").Require(len(r.Spec.Usages) > 0)
		f.At("usages").Distinct(r.Spec.Usages)
		f.At("usages").Each(r.Spec.Usages, func(f check.Field, usage *certificatesv1.KeyUsage) { f.Enum(*usage, keyUsages...) })
	},
	// Approvers decide and signers issue; neither can do the other's part.
	Parts: map[string]registry.Part[*csr]{
		"approval": {Ignores: "spec", Validate: validateRequestStatus, Take: func(into, from *csr) {
			into.Annotations, into.Status.Conditions = from.Annotations, stamped(from.Status.Conditions)
		}},
		"status": {Ignores: "spec", Validate: validateRequestStatus, Take: func(into, from *csr) {
			decisions := slices.DeleteFunc(into.Status.Conditions, func(c condition) bool { return !isDecision(c) })
			registry.TakeStatus(into, from)
			into.Status.Conditions = append(decisions, stamped(slices.DeleteFunc(into.Status.Conditions, isDecision))...)
		}},
	},
	Fields: func(r *csr) fields.Set { return fields.Set{"spec.signerName": r.Spec.SignerName} },
	Row: func(r *csr) table.Row {
		var lifetime string
		if seconds := r.Spec.ExpirationSeconds; seconds != nil {
			lifetime = duration.HumanDuration(time.Duration(*seconds) * time.Second)
		}
		var states []string
		for _, c := range r.Status.Conditions {
			states = append(states, string(c.Type))
		}
		if len(r.Status.Certificate) > 0 {
			states = append(states, "Issued")
		}
		return table.Row{
			table.Name(r), table.Age(r), table.Text("SignerName", r.Spec.SignerName), table.Text("Requestor", r.Spec.Username),
			table.OrNone("RequestedDuration", lifetime), table.Text("Condition", cmp.Or(strings.Join(states, ","), "Pending")),
		}
	},
}

func signerName(name string) []string {
	domain, path, _ := strings.Cut(name, "/")
	if path == "" || strings.Contains(path, "/") || len(validation.IsFullyQualifiedDomainName(nil, domain)) > 0 {
		return []string{"must be a fully qualified domain and path of the form 'example.com/signer-name'"}
	}
	return check.Subdomain(path)
}

func recordRequester(ctx context.Context, r *csr) {
	r.Spec.Username, r.Spec.UID, r.Spec.Groups, r.Spec.Extra = "", "", nil, nil
	user, ok := request.UserFrom(ctx)
	if !ok {
		return
	}
	r.Spec.Username, r.Spec.UID, r.Spec.Groups = user.GetName(), user.GetUID(), user.GetGroups()
	r.Spec.Extra = map[string]certificatesv1.ExtraValue{}
	for key, values := range user.GetExtra() {
		r.Spec.Extra[key] = values
	}
}

func isDecision(c condition) bool {
	return c.Type == certificatesv1.CertificateApproved || c.Type == certificatesv1.CertificateDenied
}

func stamped(conditions []condition) []condition {
	for i := range conditions {
		registry.Default(&conditions[i].LastUpdateTime, metav1.Now())
		registry.Default(&conditions[i].LastTransitionTime, metav1.Now())
	}
	return conditions
}

func validateRequestStatus(f check.Field, r, old *csr) {
	isFinal := func(c condition) bool { return isDecision(c) || c.Type == certificatesv1.CertificateFailed }
	conditions := f.At("status", "conditions")
	types := sets.New[certificatesv1.RequestConditionType]()
	conditions.Each(r.Status.Conditions, func(f check.Field, c *condition) {
		f.At("type").Require(c.Type != "")
		f.At("type").Unique(types, c.Type)
		if isFinal(*c) {
			f.At("status").RequiredEnum(c.Status, corev1.ConditionTrue)
		}
	})
	conditions.Want(!types.HasAll(certificatesv1.CertificateApproved, certificatesv1.CertificateDenied), "", "Approved and Denied conditions are mutually exclusive")
	for _, c := range old.Status.Conditions {
		conditions.Forbid(isFinal(c) && !types.Has(c.Type), "updates may not remove a condition of type "+string(c.Type))
	}
	if issued := r.Status.Certificate; !equality.Semantic.DeepEqual(issued, old.Status.Certificate) {
		f.At("status", "certificate").Forbid(len(old.Status.Certificate) > 0, "updates may not modify existing certificate content")
		_, err := certutil.ParseCertsPEM(issued)
		f.At("status", "certificate").Want(err == nil, "<certificate data>", "must hold PEM certificates")
	}
}

var bundleKind = registry.Kind[*certificatesv1.ClusterTrustBundle]{
	Resource:          "clustertrustbundles",
	ClusterScoped:     true,
	Name:              registry.AnyName,
	ConditionalUpdate: true,
	Validate: func(f check.Field, bundle *certificatesv1.ClusterTrustBundle) {
		name := bundle.Name
		if signer := bundle.Spec.SignerName; signer != "" {
			f.At("spec", "signerName").Is(signer, signerName)
			prefix := strings.ReplaceAll(signer, "/", ":") + ":"
			f.At("metadata", "name").Want(strings.HasPrefix(name, prefix), name, "must start with "+prefix)
			name = strings.TrimPrefix(name, prefix)
		}
		f.At("metadata", "name").Is(name, check.Subdomain)
		anchors, err := certutil.ParseCertsPEM([]byte(bundle.Spec.TrustBundle))
		f.At("spec", "trustBundle").Want(err == nil && !slices.ContainsFunc(anchors, func(c *x509.Certificate) bool { return !c.IsCA }),
			"<value omitted>", "must hold PEM certificates of authorities")
	},
	ValidateUpdate: func(f check.Field, bundle, old *certificatesv1.ClusterTrustBundle) {
		f.At("spec", "signerName").Immutable(bundle.Spec.SignerName, old.Spec.SignerName)
	},
	Fields: func(bundle *certificatesv1.ClusterTrustBundle) fields.Set {
		return fields.Set{"spec.signerName": bundle.Spec.SignerName}
	},
	Row: func(bundle *certificatesv1.ClusterTrustBundle) table.Row {
		return table.Row{table.Name(bundle), table.OrNone("SignerName", bundle.Spec.SignerName)}
	},
}
