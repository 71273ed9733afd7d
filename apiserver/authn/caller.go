package authn

import (
	"context"
	"net/http"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
)

type callerKey struct{}

// WithCaller vouches for the user of a request that is made inside this process. No request from the network has such a context.
func WithCaller(ctx context.Context, caller user.Info) context.Context {
	return context.WithValue(ctx, callerKey{}, caller)
}

func vouchedFor(r *http.Request) (*authenticator.Response, bool, error) {
	if caller, ok := r.Context().Value(callerKey{}).(user.Info); ok {
		return &authenticator.Response{User: caller}, true, nil
	}
	return nil, false, nil
}
