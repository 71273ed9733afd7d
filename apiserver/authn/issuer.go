package authn

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/client-go/util/keyutil"

	"wherry.dev/wherry/apiserver/registry"
)

// An Issuer signs and verifies the tokens of service accounts.
type Issuer struct {
	// URL names the issuer, and is the audience of tokens that are meant for the API.
	URL      string
	registry *registry.Registry
	public   jose.JSONWebKey
	signer   jose.Signer
}

// claims are the content of a token, under the names that Kubernetes' clients and verifiers know.
type claims struct {
	jwt.Claims
	Kubernetes binding `json:"kubernetes.io"`
}

// binding names the objects that a token lives no longer than.
type binding struct {
	Namespace      string     `json:"namespace"`
	ServiceAccount reference  `json:"serviceaccount"`
	Pod            *reference `json:"pod,omitempty"`
	Secret         *reference `json:"secret,omitempty"`
	// Node is a binding by itself. Beside Pod it only says where that runs.
	Node *reference `json:"node,omitempty"`
}

type reference struct {
	Name string    `json:"name"`
	UID  types.UID `json:"uid,omitempty"`
}

// NewIssuer returns an issuer that signs with a PEM ECDSA key.
func NewIssuer(url string, keyPEM []byte, r *registry.Registry) (*Issuer, error) {
	parsed, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	key, ok := parsed.(*ecdsa.PrivateKey)
	if !ok {
		return nil, errors.Join(errors.New("the key of service account tokens is not an ECDSA key"), err)
	}
	public := jose.JSONWebKey{Key: key.Public(), Algorithm: string(jose.ES256), Use: "sig"}
	thumbprint, err := public.Thumbprint(crypto.SHA256)
	if err != nil {
		return nil, err
	}
	public.KeyID = base64.RawURLEncoding.EncodeToString(thumbprint)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: jose.JSONWebKey{Key: key, KeyID: public.KeyID}}, nil)
	return &Issuer{URL: url, registry: r, public: public, signer: signer}, err
}

// Issue makes a token that expires.
func (i *Issuer) Issue(ctx context.Context, namespace, name string, spec authenticationv1.TokenRequestSpec) (authenticationv1.TokenRequestStatus, error) {
	account, err := registry.Get[*corev1.ServiceAccount](ctx, i.registry, namespace, name)
	if err != nil {
		return authenticationv1.TokenRequestStatus{}, err
	}
	c := i.newClaims(account, spec.Audiences)
	if spec.BoundObjectRef != nil {
		if err := i.bind(ctx, &c.Kubernetes, spec.BoundObjectRef); err != nil {
			return authenticationv1.TokenRequestStatus{}, err
		}
	}
	c.Expiry = jwt.NewNumericDate(time.Now().Add(time.Duration(*spec.ExpirationSeconds) * time.Second))
	token, err := jwt.Signed(i.signer).Claims(c).Serialize()
	return authenticationv1.TokenRequestStatus{Token: token, ExpirationTimestamp: metav1.NewTime(c.Expiry.Time())}, err
}

// IssueLasting makes the token of a service account's Secret. It lasts for as long as both exist.
func (i *Issuer) IssueLasting(account *corev1.ServiceAccount, secret *corev1.Secret) (string, error) {
	c := i.newClaims(account, []string{i.URL})
	c.Kubernetes.Secret = &reference{Name: secret.Name, UID: secret.UID}
	return jwt.Signed(i.signer).Claims(c).Serialize()
}

func (i *Issuer) newClaims(account *corev1.ServiceAccount, audiences []string) claims {
	now := jwt.NewNumericDate(time.Now())
	return claims{
		Claims: jwt.Claims{
			Issuer: i.URL, Subject: serviceaccount.MakeUsername(account.Namespace, account.Name),
			Audience: audiences, IssuedAt: now, NotBefore: now, ID: string(uuid.NewUUID()),
		},
		Kubernetes: binding{Namespace: account.Namespace, ServiceAccount: reference{Name: account.Name, UID: account.UID}},
	}
}

func (i *Issuer) bind(ctx context.Context, b *binding, ref *authenticationv1.BoundObjectReference) error {
	var target metav1.Object
	var err error
	bound := &reference{Name: ref.Name}
	switch ref.Kind {
	case "Pod":
		b.Pod = bound
		target, err = i.bindPod(ctx, b)
	case "Secret":
		b.Secret = bound
		target, err = registry.Get[*corev1.Secret](ctx, i.registry, b.Namespace, ref.Name)
	case "Node":
		b.Node = bound
		target, err = registry.Get[*corev1.Node](ctx, i.registry, "", ref.Name)
	default:
		err = apierrors.NewBadRequest(fmt.Sprintf("cannot bind a token to a %q", ref.Kind))
	}
	if err != nil {
		return err
	}
	if bound.UID = target.GetUID(); ref.UID != "" && ref.UID != bound.UID {
		return apierrors.NewConflict(schema.GroupResource{Resource: ref.Kind}, ref.Name, errors.New("the object has another UID; it may have been deleted and created again"))
	}
	return nil
}

func (i *Issuer) bindPod(ctx context.Context, b *binding) (*corev1.Pod, error) {
	pod, err := registry.Get[*corev1.Pod](ctx, i.registry, b.Namespace, b.Pod.Name)
	if err != nil {
		return nil, err
	}
	if pod.Spec.ServiceAccountName != b.ServiceAccount.Name {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("cannot bind a token of %q to a pod that runs as %q", b.ServiceAccount.Name, pod.Spec.ServiceAccountName))
	}
	if pod.Spec.NodeName != "" {
		b.Node = &reference{Name: pod.Spec.NodeName}
		if node, err := registry.Get[*corev1.Node](ctx, i.registry, "", pod.Spec.NodeName); err == nil {
			b.Node.UID = node.UID
		}
	}
	return pod, nil
}

// Discovery returns the handlers, by path, from which others learn to verify tokens.
func (i *Issuer) Discovery(serverURL string) map[string]http.Handler {
	const keysPath = "/openid/v1/jwks"
	return map[string]http.Handler{
		keysPath: document("application/jwk-set+json", jose.JSONWebKeySet{Keys: []jose.JSONWebKey{i.public}}),
		"/.well-known/openid-configuration": document("application/json", struct {
			Issuer        string   `json:"issuer"`
			Keys          string   `json:"jwks_uri"`
			ResponseTypes []string `json:"response_types_supported"`
			SubjectTypes  []string `json:"subject_types_supported"`
			Algorithms    []string `json:"id_token_signing_alg_values_supported"`
		}{i.URL, serverURL + keysPath, []string{"id_token"}, []string{"public"}, []string{i.public.Algorithm}}),
	}
}

func document[T any](contentType string, content T) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		_ = json.NewEncoder(w).Encode(content) // It fails only if the client has gone.
	})
}
