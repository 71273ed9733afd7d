package ovirt

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"wherry.dev/wherry/cloud/internal/jsonapi"
)

// session returns the token, and logs in if there is none or it is the stale one.
func (p *Provider) session(ctx context.Context, stale string) (string, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.token != "" && p.token != stale {
		return p.token, nil
	}
	form := url.Values{"grant_type": {"password"}, "scope": {"ovirt-app-api"}, "username": {p.config.Username}, "password": {p.config.Password}}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, p.config.URL+"/sso/oauth/token", strings.NewReader(form.Encode()))
	if err != nil {
		return "", err
	}
	request.Header = http.Header{"Accept": {"application/json"}, "Content-Type": {"application/x-www-form-urlencoded"}}
	var answer struct {
		Token string `json:"access_token"`
		Error string `json:"error"`
	}
	if err := jsonapi.Do(p.client, request, &answer); err != nil {
		// Only the text is kept, so that the status cannot pass for that of the call which needed the token.
		answer.Error = err.Error()
	}
	if answer.Token == "" {
		return "", fmt.Errorf("logging in to oVirt: %s", answer.Error)
	}
	p.token = answer.Token
	return p.token, nil
}

// call logs in again once if the session has ended, since it cannot be refreshed.
func (p *Provider) call(ctx context.Context, method, path string, in, out any) (err error) {
	var token string
	for range 2 {
		if token, err = p.session(ctx, token); err != nil {
			return err
		}
		var request *http.Request
		if request, err = jsonapi.NewRequest(ctx, method, p.config.URL+"/api"+path, in); err != nil {
			return err
		}
		request.Header.Set("Version", "4")
		request.Header.Set("Authorization", "Bearer "+token)
		if err = jsonapi.Do(p.client, request, out); !jsonapi.Is(err, http.StatusUnauthorized) {
			break
		}
	}
	return err
}
