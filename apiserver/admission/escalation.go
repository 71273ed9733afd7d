package admission

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	rbacvalidation "k8s.io/component-helpers/auth/rbac/validation"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/pki"
)

var everything = []rbacv1.PolicyRule{
	{Verbs: []string{"*"}, APIGroups: []string{"*"}, Resources: []string{"*"}},
	{Verbs: []string{"*"}, NonResourceURLs: []string{"*"}},
}

// preventEscalation lets nobody grant more than they hold, unless they may "escalate" or "bind" the role.
func (r rules) preventEscalation(ctx context.Context, a admission.Attributes) error {
	if a.GetResource().Group != rbacv1.GroupName || onlyOwnershipChanged(a.GetObject(), a.GetOldObject()) {
		return nil
	}
	switch obj := a.GetObject().(type) {
	case *rbacv1.Role:
		return r.checkRole(ctx, a, obj.Rules)
	case *rbacv1.ClusterRole:
		if old, _ := a.GetOldObject().(*rbacv1.ClusterRole); obj.AggregationRule != nil || (old != nil && old.AggregationRule != nil) {
			// A selector can gather any role.
			return r.checkRole(ctx, a, everything)
		}
		return r.checkRole(ctx, a, obj.Rules)
	case *rbacv1.RoleBinding:
		return r.checkBinding(ctx, a, obj.RoleRef)
	case *rbacv1.ClusterRoleBinding:
		return r.checkBinding(ctx, a, obj.RoleRef)
	}
	return nil
}

// onlyOwnershipChanged recognizes the updates of garbage collection, which grant nothing.
func onlyOwnershipChanged(obj, old runtime.Object) bool {
	if obj == nil || old == nil {
		return false
	}
	obj = obj.DeepCopyObject()
	now, before := obj.(metav1.Object), old.(metav1.Object)
	now.SetOwnerReferences(before.GetOwnerReferences())
	now.SetFinalizers(before.GetFinalizers())
	now.SetManagedFields(before.GetManagedFields())
	return equality.Semantic.DeepEqual(obj, old)
}

func (r rules) checkRole(ctx context.Context, a admission.Attributes, granted []rbacv1.PolicyRule) error {
	if r.may(ctx, a, authorizer.AttributesRecord{Verb: "escalate", APIGroup: rbacv1.GroupName, Resource: a.GetResource().Resource, Namespace: a.GetNamespace(), Name: a.GetName()}) {
		return nil
	}
	return r.checkHeld(a, granted)
}

func (r rules) checkBinding(ctx context.Context, a admission.Attributes, ref rbacv1.RoleRef) error {
	if r.may(ctx, a, authorizer.AttributesRecord{Verb: "bind", APIGroup: rbacv1.GroupName, Resource: strings.ToLower(ref.Kind) + "s", Namespace: a.GetNamespace(), Name: ref.Name}) {
		return nil
	}
	if ref.Kind == "Role" {
		role, err := registry.Get[*rbacv1.Role](ctx, r.registry, a.GetNamespace(), ref.Name)
		if err != nil {
			return err
		}
		return r.checkHeld(a, role.Rules)
	}
	role, err := registry.Get[*rbacv1.ClusterRole](ctx, r.registry, "", ref.Name)
	if err != nil {
		return err
	}
	return r.checkHeld(a, role.Rules)
}

func (r rules) checkHeld(a admission.Attributes, granted []rbacv1.PolicyRule) error {
	covered, missing := rbacvalidation.Covers(r.rbac.RulesOf(a.GetUserInfo(), a.GetNamespace()), granted)
	if covered {
		return nil
	}
	first := missing[0]
	return fmt.Errorf("user %q is attempting to grant RBAC permissions not currently held: %d in all, such as %s on %s",
		a.GetUserInfo().GetName(), len(missing), first.Verbs, slices.Concat(first.Resources, first.NonResourceURLs))
}

// authorizeStreams demands "create" for exec, attach and port-forward also over WebSocket, where the
// request is a GET. Otherwise a role that may read everything could run commands.
func (r rules) authorizeStreams(ctx context.Context, a admission.Attributes) error {
	resource := a.GetResource().Resource
	if opensStream(a.GetObject()) && !r.may(ctx, a, authorizer.AttributesRecord{Verb: "create", Resource: resource, Subresource: a.GetSubresource(), Namespace: a.GetNamespace(), Name: a.GetName()}) {
		return fmt.Errorf("user %q cannot create resource \"%s/%s\"", a.GetUserInfo().GetName(), resource, a.GetSubresource())
	}
	return nil
}

func opensStream(options runtime.Object) bool {
	switch o := options.(type) {
	case *corev1.PodExecOptions, *corev1.PodAttachOptions, *corev1.PodPortForwardOptions:
		return true
	case *corev1.NodeProxyOptions:
		// The agent cannot make this check, since its caller is the server.
		endpoint, _, _ := strings.Cut(path.Join("/", o.Path)[1:], "/")
		return slices.Contains([]string{"exec", "attach", "portForward"}, endpoint)
	}
	return false
}

// authorizeSigners demands a permission on the signer itself from those who approve, sign or attest for it.
func (r rules) authorizeSigners(ctx context.Context, a admission.Attributes) error {
	var verb, signer string
	switch obj := a.GetObject().(type) {
	case *certificatesv1.CertificateSigningRequest:
		verb, signer = map[string]string{"approval": "approve", "status": "sign"}[a.GetSubresource()], obj.Spec.SignerName
	case *certificatesv1.ClusterTrustBundle:
		verb, signer = "attest", obj.Spec.SignerName
	}
	if verb == "" || signer == "" {
		return nil
	}
	domain, _, _ := strings.Cut(signer, "/")
	for _, name := range []string{signer, domain + "/*"} {
		if r.may(ctx, a, authorizer.AttributesRecord{Verb: verb, APIGroup: certificatesv1.GroupName, Resource: "signers", Name: name}) {
			return nil
		}
	}
	return fmt.Errorf("user not permitted to %s requests with signerName %q", verb, signer)
}

// refuseMastersCertificate keeps out of the certificate API the one group that RBAC cannot take back.
func refuseMastersCertificate(_ context.Context, csr *certificatesv1.CertificateSigningRequest) error {
	request, err := pki.ParseRequest(csr.Spec.Request)
	if err == nil && strings.HasPrefix(csr.Spec.SignerName, "kubernetes.io/") && slices.Contains(request.Subject.Organization, user.SystemPrivilegedGroup) {
		return errors.New("certificates for the group system:masters cannot be requested")
	}
	return err
}
