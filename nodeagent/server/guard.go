package server

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	x509auth "k8s.io/apiserver/pkg/authentication/request/x509"
	"k8s.io/apiserver/pkg/authentication/user"
	authenticationclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/klog/v2"
)

const (
	reviewTimeout = 10 * time.Second
	// A right that is taken away lingers for yesTTL at most.
	yesTTL    = 30 * time.Second
	noTTL     = 5 * time.Second
	cacheSize = 256
	// Anyone can send a token, so its review is rationed to keep strangers from flooding the server as this node.
	tokenReviewsPerSecond = 20
)

// A Guard asks the API server who a caller is and what they may do to the Node, and remembers the answers briefly.
type Guard struct {
	node         string
	certificates *x509auth.Authenticator
	tokens       authenticationclient.TokenReviewInterface
	access       authorizationclient.SubjectAccessReviewInterface
	ration       *rate.Limiter
	users        *cache.LRUExpireCache
	decisions    *cache.LRUExpireCache
}

// NewGuard returns the Guard of a node.
func NewGuard(node string, clientCAs *x509.CertPool, tokens authenticationclient.TokenReviewInterface, access authorizationclient.SubjectAccessReviewInterface) *Guard {
	verify := x509auth.DefaultVerifyOptions()
	if verify.Roots = clientCAs; clientCAs == nil {
		verify.Roots = x509.NewCertPool() // To x509, none would mean the system's.
	}
	return &Guard{
		node: node, certificates: x509auth.New(verify, x509auth.CommonNameUserConversion), tokens: tokens, access: access,
		ration: rate.NewLimiter(tokenReviewsPerSecond, tokenReviewsPerSecond),
		users:  cache.NewLRUExpireCache(cacheSize), decisions: cache.NewLRUExpireCache(cacheSize),
	}
}

func (g *Guard) require(verb, subresource string, next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), reviewTimeout)
		defer cancel()
		var allowed bool
		caller, err := g.authenticate(ctx, r)
		if err == nil && caller.Username != "" {
			allowed, err = g.authorize(ctx, caller, verb, subresource)
		}
		switch {
		case err != nil:
			klog.FromContext(ctx).V(1).Info("Cannot check a caller", "err", err)
			http.Error(w, "the node cannot check access with the API server just now", http.StatusServiceUnavailable)
		case caller.Username == "":
			http.Error(w, "Unauthorized", http.StatusUnauthorized)
		case !allowed:
			http.Error(w, fmt.Sprintf("Forbidden (user=%s, verb=%s, resource=nodes, subresource=%s)", caller.Username, verb, subresource), http.StatusForbidden)
		default:
			next(w, r)
		}
	}
}

// authenticate returns a user with no name for a stranger.
func (g *Guard) authenticate(ctx context.Context, r *http.Request) (none authenticationv1.UserInfo, _ error) {
	if reply, ok, _ := g.certificates.AuthenticateRequest(r); ok {
		return authenticationv1.UserInfo{Username: reply.User.GetName(), Groups: slices.Concat(reply.User.GetGroups(), []string{user.AllAuthenticated})}, nil
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") || token == "" {
		return none, nil
	}
	return remember(g.users, []byte(token), func() (authenticationv1.UserInfo, bool, error) {
		if err := g.ration.Wait(ctx); err != nil {
			return none, false, err
		}
		review, err := g.tokens.Create(ctx, &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
		if err != nil || !review.Status.Authenticated {
			return none, false, err
		}
		return review.Status.User, true, nil
	})
}

func (g *Guard) authorize(ctx context.Context, caller authenticationv1.UserInfo, verb, subresource string) (bool, error) {
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: caller.Username, UID: caller.UID, Groups: caller.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: g.node},
	}
	for key, values := range caller.Extra {
		spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	question, err := json.Marshal(spec)
	if err != nil {
		return false, err
	}
	return remember(g.decisions, question, func() (bool, bool, error) {
		review, err := g.access.Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
		allowed := err == nil && review.Status.Allowed
		return allowed, allowed, err
	})
}

// remember caches an answer under a hash of its question, so that no token stays in memory.
func remember[T any](answers *cache.LRUExpireCache, question []byte, ask func() (answer T, yes bool, err error)) (T, error) {
	key := sha256.Sum256(question)
	if answer, ok := answers.Get(key); ok {
		return answer.(T), nil
	}
	answer, yes, err := ask()
	if yes {
		answers.Add(key, answer, yesTTL)
	} else if err == nil {
		answers.Add(key, answer, noTTL)
	}
	return answer, err
}
