// Package certificates signs the approved requests of the built-in signers, and removes old requests.
// It approves nothing: that is for an administrator.
package certificates

import (
	"context"
	"slices"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/pki"
)

type request = certificatesv1.CertificateSigningRequest

// How long a request is kept: after its last decision once it is settled, and otherwise after its creation.
const (
	keepSettled = time.Hour
	keepPending = 24 * time.Hour
)

// Add adds the controller.
func Add(m *control.Manager, authority pki.Authority) {
	control.For(m, "certificates", m.Cache[*request](), func(ctx context.Context, r *request) (time.Duration, error) {
		if _, ours := signers[r.Spec.SignerName]; ours && has(r, certificatesv1.CertificateApproved) && !isSettled(r) {
			return 0, m.ChangeStatus(ctx, r, func(r *request) { issue(r, authority) })
		}
		if left := time.Until(expiry(r)); left > 0 {
			return left, nil
		}
		return 0, m.Delete(ctx, r)
	})
}

func issue(r *request, authority pki.Authority) {
	var err error
	if r.Status.Certificate, err = sign(r.Spec, authority); err != nil {
		r.Status.Conditions = append(r.Status.Conditions, certificatesv1.CertificateSigningRequestCondition{
			Type: certificatesv1.CertificateFailed, Status: corev1.ConditionTrue, Reason: "SignerValidationFailure", Message: err.Error(), LastUpdateTime: metav1.Now(),
		})
	}
}

func has(r *request, kind certificatesv1.RequestConditionType) bool {
	return slices.ContainsFunc(r.Status.Conditions, func(c certificatesv1.CertificateSigningRequestCondition) bool { return c.Type == kind })
}

func isSettled(r *request) bool {
	return len(r.Status.Certificate) > 0 || has(r, certificatesv1.CertificateDenied) || has(r, certificatesv1.CertificateFailed)
}

func expiry(r *request) time.Time {
	last := r.CreationTimestamp.Time
	if !isSettled(r) {
		return last.Add(keepPending)
	}
	for _, c := range r.Status.Conditions {
		if c.LastUpdateTime.After(last) {
			last = c.LastUpdateTime.Time
		}
	}
	return last.Add(keepSettled)
}
