package authn

import (
	"crypto/x509"
	"net/http"
	"runtime"
	"sync"
	"time"
	"weak"

	"k8s.io/apiserver/pkg/authentication/authenticator"
)

// remembering spares checking a certificate's signature at every request, which is the dearest step of a small one.
// The handshake has shown that the caller has the key, and the authority never changes or expires, nor signs others.
// So only the certificate's own time can change the verdict.
type remembering struct {
	verify authenticator.Request
	// verified holds a response for each certificate, for as long as a connection holds that certificate.
	verified *sync.Map
}

func (a remembering) AuthenticateRequest(r *http.Request) (*authenticator.Response, bool, error) {
	if r.TLS == nil || len(r.TLS.PeerCertificates) == 0 {
		return a.verify.AuthenticateRequest(r)
	}
	cert, now := r.TLS.PeerCertificates[0], time.Now()
	key := weak.Make(cert)
	if response, ok := a.verified.Load(key); ok && now.After(cert.NotBefore) && now.Before(cert.NotAfter) {
		return new(response.(authenticator.Response)), true, nil
	}
	response, ok, err := a.verify.AuthenticateRequest(r)
	if ok && err == nil {
		a.verified.Store(key, *response)
		runtime.AddCleanup(cert, func(key weak.Pointer[x509.Certificate]) { a.verified.Delete(key) }, key)
	}
	return response, ok, err
}
