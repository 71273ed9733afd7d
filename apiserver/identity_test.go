package apiserver_test

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	authenticationv1 "k8s.io/api/authentication/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/internal/pki"
	"wherry.dev/wherry/wherrytest"
)

// whoIs returns the user that a configuration logs in as, or nothing.
func whoIs(t *testing.T, config *rest.Config) string {
	review, err := kubernetes.NewForConfigOrDie(config).AuthenticationV1().SelfSubjectReviews().Create(t.Context(), &authenticationv1.SelfSubjectReview{}, create)
	if err != nil {
		return ""
	}
	return review.Status.UserInfo.Username
}

func TestTokensDieWithTheirObjects(t *testing.T) {
	ns := newNamespace(t)
	account := ok(admin.CoreV1().ServiceAccounts(ns).Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: named("robot")}, create))(t)
	pod := newPod("a")
	pod.Spec.ServiceAccountName = account.Name
	ok(admin.CoreV1().Pods(ns).Create(t.Context(), pod, create))(t)
	post(t, "/api/v1/namespaces/"+ns+"/secrets", "{metadata: {name: lasting, annotations: {kubernetes.io/service-account.name: robot}}, type: kubernetes.io/service-account-token}").want(t, http.StatusCreated)
	tokens := map[string]string{
		"plain": tokenOf(t, ns, "robot", authenticationv1.TokenRequestSpec{}),
		"pod":   tokenOf(t, ns, "robot", authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{Kind: "Pod", Name: "a"}}),
		"vault": tokenOf(t, ns, "robot", authenticationv1.TokenRequestSpec{Audiences: []string{"vault"}}),
	}
	eventually(t, "the Secret has a token", func() bool {
		tokens["secret"] = string(ok(admin.CoreV1().Secrets(ns).Get(t.Context(), "lasting", get))(t).Data["token"])
		return tokens["secret"] != ""
	})
	valid := func(when string, names ...string) {
		for name, token := range tokens {
			if got := whoIs(t, withToken(cluster.Config, token)) == "system:serviceaccount:"+ns+":robot"; got != slices.Contains(names, name) {
				t.Errorf("%s, the %s token is valid: %t", when, name, got)
			}
		}
	}
	valid("at first", "plain", "pod", "secret")
	post(t, "/apis/authentication.k8s.io/v1/tokenreviews", "spec: {audiences: [vault], token: "+tokens["vault"]+"}").want(t, http.StatusCreated, `"authenticated":true`)
	post(t, "/apis/authentication.k8s.io/v1/tokenreviews", "spec: {token: "+tokens["pod"]+"}").want(t, http.StatusCreated, `"authentication.kubernetes.io/pod-name":["a"]`)

	must(t, admin.CoreV1().Pods(ns).Delete(t.Context(), "a", remove))
	ok(admin.CoreV1().Pods(ns).Create(t.Context(), pod, create))(t)
	valid("with the pod replaced", "plain", "secret")
	must(t, admin.CoreV1().Secrets(ns).Delete(t.Context(), "lasting", remove))
	valid("without the Secret", "plain")
	must(t, admin.CoreV1().ServiceAccounts(ns).Delete(t.Context(), "robot", remove))
	valid("without the account")
}

func TestOthersCanVerifyTokens(t *testing.T) {
	ns := newNamespace(t)
	token := tokenOf(t, ns, "default", authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(600))})
	pod := withToken(cluster.Config, token)
	send(t, pod, http.MethodGet, "/.well-known/openid-configuration", "").want(t, http.StatusOK, `"issuer":"https://kubernetes.default.svc.cluster.local"`, "/openid/v1/jwks")
	var keys jose.JSONWebKeySet
	must(t, json.Unmarshal([]byte(send(t, pod, http.MethodGet, "/openid/v1/jwks", "").want(t, http.StatusOK).body), &keys))
	var claims jwt.Claims
	must(t, ok(jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.ES256}))(t).Claims(keys, &claims))
	if lifetime := claims.Expiry.Time().Sub(claims.IssuedAt.Time()); lifetime < 600*time.Second || lifetime > 601*time.Second {
		t.Errorf("the token lasts %v", lifetime)
	}
}

func TestAPersonIsAddedByCertificateRequest(t *testing.T) {
	t.Parallel()
	key, keyPEM, err := pki.NewKey()
	must(t, err)
	requests := admin.CertificatesV1().CertificateSigningRequests()
	request := func(group string) (*certificatesv1.CertificateSigningRequest, error) {
		der := ok(x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: "newcomer", Organization: []string{group}}}, key))(t)
		return requests.Create(t.Context(), &certificatesv1.CertificateSigningRequest{ObjectMeta: named("newcomer"), Spec: certificatesv1.CertificateSigningRequestSpec{
			Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}), SignerName: certificatesv1.KubeAPIServerClientSignerName,
			Usages: []certificatesv1.KeyUsage{certificatesv1.UsageClientAuth}, ExpirationSeconds: new(int32(3600)),
		}}, create)
	}
	refused(t, errOf(request("system:masters")), metav1.StatusReasonForbidden, "system:masters")
	csr := ok(request("team"))(t)
	csr.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue}}
	if got := ok(requests.UpdateStatus(t.Context(), csr, update))(t); len(got.Status.Conditions) > 0 {
		t.Fatal("a signer could approve a request")
	}
	csr.ResourceVersion = ""
	ok(requests.UpdateApproval(t.Context(), csr.Name, csr, update))(t)

	config := rest.AnonymousClientConfig(cluster.Config)
	eventually(t, "it is signed", func() bool {
		config.KeyData, config.CertData = keyPEM, ok(requests.Get(t.Context(), csr.Name, get))(t).Status.Certificate
		return len(config.CertData) > 0
	})
	if got := whoIs(t, config); got != "newcomer" {
		t.Errorf("the certificate logs in as %q", got)
	}
}

func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestOIDCLoginIsAudited(t *testing.T) {
	t.Parallel()
	key, _, err := pki.NewKey()
	must(t, err)
	provider := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path == "/keys" {
			_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key.Public()}}})
		} else {
			fmt.Fprintf(w, `{"issuer":"https://%[1]s","jwks_uri":"https://%[1]s/keys"}`, r.Host)
		}
	}))
	defer provider.Close()
	auditLog := filepath.Join(t.TempDir(), "audit.log")
	config := wherrytest.Start(t, wherrytest.WithoutControllers(), wherrytest.WithControlPlane(func(o *controlplane.Options) {
		o.AuditLog, o.AuditPolicy = auditLog, writeFile(t, "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata}]")
		o.AuthenticationConfig = writeFile(t, fmt.Sprintf(`
apiVersion: apiserver.config.k8s.io/v1
kind: AuthenticationConfiguration
jwt:
- issuer: {url: %q, audiences: [wherry], certificateAuthority: %q}
  claimMappings: {username: {claim: sub, prefix: "sso:"}}`, provider.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: provider.Certificate().Raw})))
	}))
	signer := ok(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))(t)
	token := func(audience string) string {
		claims := jwt.Claims{Issuer: provider.URL, Subject: "someone", Audience: []string{audience}, Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour))}
		return ok(jwt.Signed(signer).Claims(claims).Serialize())(t)
	}
	good := token("wherry")
	eventually(t, "the token logs in", func() bool { return whoIs(t, withToken(config, good)) == "sso:someone" })
	if got := whoIs(t, withToken(config, token("another-app"))); got != "" {
		t.Errorf("a token for another audience logs in as %q", got)
	}
	if log := string(ok(os.ReadFile(auditLog))(t)); !strings.Contains(log, `"username":"sso:someone"`) || strings.Contains(log, good) {
		t.Error("the audit log lacks the user, or holds the token")
	}
}
