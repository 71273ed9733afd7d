package authn

import (
	"net/http"
	"time"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/utils/lru"
)

// rememberedCertificates is more than a large cluster has nodes.
const rememberedCertificates = 4096

// remembering spares checking a certificate's signature at every request, which is the dearest step of a small one.
// The handshake has shown that the caller has the key, and the authority never changes or expires, nor signs others.
// So only the certificate's own time can change the verdict.
type remembering struct {
	verify   authenticator.Request
	verified *lru.Cache
}

func (a remembering) AuthenticateRequest(r *http.Request) (*authenticator.Response, bool, error) {
	if r.TLS == nil || len(r.TLS.PeerCertificates) == 0 {
		return a.verify.AuthenticateRequest(r)
	}
	cert, now := r.TLS.PeerCertificates[0], time.Now()
	if response, ok := a.verified.Get(string(cert.Raw)); ok && now.After(cert.NotBefore) && now.Before(cert.NotAfter) {
		return new(response.(authenticator.Response)), true, nil
	}
	response, ok, err := a.verify.AuthenticateRequest(r)
	if ok && err == nil {
		a.verified.Add(string(cert.Raw), *response)
	}
	return response, ok, err
}
