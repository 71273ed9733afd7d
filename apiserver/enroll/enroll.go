// Package enroll is the server's side of joining: it knows join tokens, and gives nodes their certificates.
package enroll

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/client-go/util/retry"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/pki"
)

const (
	// The user is named after the token, or is the one for all who show a node's key.
	userPrefix      = "wherry:joining:"
	renewingUser    = "wherry:renewing"
	joiningGroup    = "wherry:joining"
	maxRequestBytes = 16 << 10
)

// A Desk enrolls nodes.
type Desk struct {
	Registry  *registry.Registry
	Tokens    *join.Tokens
	Authority pki.Authority
	Network   cluster.Network
	// Addresses are passed on in each grant.
	Addresses []string
	Servers   Servers
}

// Servers are those of the cluster.
type Servers interface {
	// Has reports whether a name is a server's, which need not have a Node.
	Has(name string) bool
	// Admit makes room for one more.
	Admit(ctx context.Context, name string, server join.Server) (*join.ServerGrant, error)
}

// AuthenticateToken accepts a join token or a proof, for the one path that they are for. Its bearer is not even in
// system:authenticated, so that nothing which is granted to everybody is granted to it.
func (d *Desk) AuthenticateToken(ctx context.Context, text string) (*authenticator.Response, bool, error) {
	if info, ok := request.RequestInfoFrom(ctx); !ok || info.Path != join.Path {
		return nil, false, nil
	}
	if proof, ok := join.ParseProof(text); ok {
		err := d.checkKey(ctx, proof.Subject.CommonName, join.Fingerprint(proof.RawSubjectPublicKeyInfo))
		return &authenticator.Response{User: &user.DefaultInfo{Name: renewingUser, Groups: []string{joiningGroup}}}, err == nil, err
	}
	token, err := join.ParseToken(text)
	if err != nil {
		return nil, false, nil
	}
	stored, err := d.Tokens.Get(ctx, token.ID, metav1.GetOptions{})
	if err != nil || subtle.ConstantTimeCompare([]byte(stored.Spec.SecretHash), []byte(token.SecretHash())) != 1 ||
		time.Now().After(stored.Spec.Expires.Time) || stored.DeletionTimestamp != nil {
		return nil, false, errors.Join(errors.New("the join token is unknown or has expired"), err)
	}
	return &authenticator.Response{User: &user.DefaultInfo{Name: userPrefix + token.ID, Groups: []string{joiningGroup}}}, true, nil
}

func (d *Desk) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var asked join.Request
	var grant join.Grant
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequestBytes)).Decode(&asked)
	if err != nil {
		err = apierrors.NewBadRequest(err.Error())
	} else {
		grant, err = d.enroll(r.Context(), asked)
	}
	if err != nil {
		responsewriters.ErrorNegotiated(err, d.Registry.Codecs, schema.GroupVersion{Version: "v1"}, w, r)
		return
	}
	responsewriters.WriteRawJSON(http.StatusOK, grant, w)
}

func (d *Desk) enroll(ctx context.Context, asked join.Request) (join.Grant, error) {
	name := asked.NodeName
	csr, err := pki.ParseRequest(asked.CSR)
	if err = errors.Join(err, cluster.CheckNodeName(name)); err != nil {
		return join.Grant{}, apierrors.NewBadRequest(err.Error())
	}
	key := join.Fingerprint(csr.RawSubjectPublicKeyInfo)
	caller, _ := request.UserFrom(ctx)
	if id, joining := strings.CutPrefix(caller.GetName(), userPrefix); joining {
		err = d.admit(ctx, id, name, key, asked.Server)
	} else if caller.GetName() == renewingUser && asked.Server == nil {
		err = d.checkKey(ctx, name, key)
	} else {
		err = refusal(name, "only a join token, or the node itself, can ask for its certificates")
	}
	if err != nil {
		return join.Grant{}, err
	}

	grant := join.Grant{Network: d.Network, Addresses: d.Addresses}
	if asked.Server != nil {
		if grant.Server, err = d.Servers.Admit(ctx, name, *asked.Server); err != nil {
			return grant, refusal(name, err.Error())
		}
		return grant, nil
	}
	if grant.ClientCert, err = d.Authority.Sign(pki.Client(cluster.NodeUserPrefix+name, user.NodesGroup), csr.PublicKey, pki.Lifetime); err != nil {
		return grant, err
	}
	// The certificate names no address. With one of its choosing, a node could pass for the server.
	grant.ServingCert, err = d.Authority.Sign(pki.Server(cluster.NodeUserPrefix+name, cluster.AgentServerName(name)), csr.PublicKey, pki.Lifetime)
	return grant, err
}

// admit makes the Node, and so settles who has the name. Each step can be repeated with the same key.
func (d *Desk) admit(ctx context.Context, tokenID, name, key string, server *join.Server) error {
	// A name that is taken must not use up the token.
	if server == nil && d.Servers.Has(name) {
		return refusal(name, fmt.Sprintf("a server has that name: choose one with --node-name, or first run wherry server remove %s", name))
	}
	if err := d.checkKey(ctx, name, key); err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err := retry.RetryOnConflict(retry.DefaultRetry, func() error { return d.spend(ctx, tokenID, name, key, server != nil) }); err != nil {
		return err
	}
	if server != nil && server.NoAgent {
		return nil
	}
	err := registry.Create(ctx, d.Registry, &corev1.Node{Name: name, Annotations: map[string]string{cluster.NodeKeyAnnotation: key}})
	if apierrors.IsAlreadyExists(err) {
		return d.checkKey(ctx, name, key)
	}
	return err
}

func (d *Desk) spend(ctx context.Context, tokenID, name, key string, asServer bool) error {
	token, err := d.Tokens.Get(ctx, tokenID, metav1.GetOptions{})
	switch {
	case err != nil:
		return err
	case asServer && !token.Spec.ControlPlane:
		return refusal(name, "the token is for nodes: make one for servers with wherry token create --control-plane")
	case !token.Spec.SingleUse || (token.Status.UsedBy == name && token.Status.UsedKey == key):
		return nil
	case token.Status.UsedBy != "":
		return refusal(name, "the token was for one node, and has been used: make another with wherry token create")
	}
	token.Status.UsedBy, token.Status.UsedKey = name, key
	_, err = d.Tokens.UpdateStatus(ctx, token, metav1.UpdateOptions{})
	return err
}

// checkKey succeeds if a Node exists and belongs to a key.
func (d *Desk) checkKey(ctx context.Context, name, key string) error {
	node, err := registry.Get[*corev1.Node](ctx, d.Registry, "", name)
	if err == nil && node.Annotations[cluster.NodeKeyAnnotation] != key {
		return nameTaken(name)
	}
	return err
}

func nameTaken(name string) error {
	return refusal(name, fmt.Sprintf("another host has that name: choose one with --node-name, or first run kubectl delete node %s", name))
}

func refusal(name, why string) error {
	return apierrors.NewForbidden(corev1.Resource("nodes"), name, errors.New(why))
}
