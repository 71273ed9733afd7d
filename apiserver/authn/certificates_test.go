package authn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net/http"
	"runtime"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	x509request "k8s.io/apiserver/pkg/authentication/request/x509"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	certutil "k8s.io/client-go/util/cert"

	"wherry.dev/wherry/internal/pki"
)

func TestARememberedCertificateStillExpires(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	issue := func(lifetime time.Duration) (root pki.KeyPair, chain []*x509.Certificate) {
		root, err := pki.NewRoot("ca")
		check(err)
		authority, err := pki.LoadAuthority(root)
		check(err)
		key, _, err := pki.NewKey()
		check(err)
		cert, err := authority.Sign(pki.Client("alice"), key.Public(), lifetime)
		check(err)
		chain, err = certutil.ParseCertsPEM(cert)
		check(err)
		return root, chain
	}
	root, own := issue(3 * time.Second)
	_, foreign := issue(time.Hour)
	ca, err := dynamiccertificates.NewStaticCAContent("ca", root.Cert)
	check(err)
	requests := Requests(ca, nil)
	accepts := func(chain []*x509.Certificate) bool {
		response, ok, _ := requests.AuthenticateRequest(&http.Request{TLS: &tls.ConnectionState{PeerCertificates: chain}})
		return ok && response.User.GetName() == "alice"
	}
	for range 2 {
		if !accepts(own) || accepts(foreign) {
			t.Fatal("it does not tell the cluster's certificate from another of the same name")
		}
	}
	if time.Sleep(time.Until(own[0].NotAfter) + time.Millisecond); accepts(own) {
		t.Error("it accepts a certificate that has expired")
	}
}

func TestAVerdictIsKeptWhileItsCertificateIsAndNoLonger(t *testing.T) {
	checks := 0
	a := remembering{verified: &sync.Map{}, verify: authenticator.RequestFunc(func(r *http.Request) (*authenticator.Response, bool, error) {
		checks++
		return x509request.CommonNameUserConversion(r.TLS.PeerCertificates)
	})}
	connection := &tls.ConnectionState{PeerCertificates: []*x509.Certificate{
		{Subject: pkix.Name{CommonName: "alice", Organization: []string{"staff"}}, NotAfter: time.Now().Add(time.Hour)},
	}}
	for range 3 {
		runtime.GC()
		if _, ok, err := a.AuthenticateRequest(&http.Request{TLS: connection}); !ok || checks != 1 {
			t.Fatalf("accepted: %t, after %d checks: %v", ok, checks, err)
		}
	}
	if wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		runtime.GC()
		for range a.verified.Range {
			return false, nil
		}
		return true, nil
	}) != nil {
		t.Error("the verdict outlives its connection")
	}
}
