// Package gce makes Compute Engine instances, and network load balancers for Services. It calls the REST API itself,
// since Google's package for it would double the size of the program.
package gce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google"

	"wherry.dev/wherry/cloud/internal/jsonapi"
)

const scope = "https://www.googleapis.com/auth/compute"

// Config is the section [gce].
type Config struct {
	Project string
	Region  string
	// Network is default if empty. Subnetwork is needed if that does not make its own.
	Network    string
	Subnetwork string
	// KeyFile is a service account's. Without it, the account of the instance that this runs on is used.
	KeyFile  string `gcfg:"key-file"`
	Endpoint string
}

// A Provider works in one region of a project.
type Provider struct {
	config Config
	client *http.Client
}

// New does not connect yet.
func New(ctx context.Context, config Config) (*Provider, error) {
	if config.Project == "" || config.Region == "" {
		return nil, errors.New("project and region are needed")
	}
	config.Network = cmp.Or(config.Network, "default")
	config.Endpoint = strings.TrimSuffix(cmp.Or(config.Endpoint, "https://compute.googleapis.com/compute/v1"), "/")
	if config.KeyFile == "" {
		return &Provider{config: config, client: oauth2.NewClient(ctx, google.ComputeTokenSource("", scope))}, nil
	}
	key, err := os.ReadFile(config.KeyFile)
	if err != nil {
		return nil, err
	}
	account, err := google.JWTConfigFromJSON(key, scope)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", config.KeyFile, err)
	}
	return &Provider{config: config, client: account.Client(ctx)}, nil
}

// link returns the partial URL of something in the project, which is also how requests refer to it.
func (p *Provider) link(elem ...string) string {
	return path.Join(append([]string{"projects", p.config.Project}, elem...)...)
}

func (p *Provider) regional(elem ...string) string {
	return p.link(append([]string{"regions", p.config.Region}, elem...)...)
}

// partial turns a whole URL from an answer into a link.
func partial(whole string) string {
	_, rest, _ := strings.Cut(whole, "projects/")
	return "projects/" + rest
}

func (p *Provider) call(ctx context.Context, method, link string, in, out any) error {
	request, err := jsonapi.NewRequest(ctx, method, p.config.Endpoint+"/"+link, in)
	if err != nil {
		return err
	}
	return jsonapi.Do(p.client, request, out)
}

// get returns nil for a resource that does not exist. A wrong project or zone gives the same status, and is an error.
func get[T any](ctx context.Context, p *Provider, link string) (*T, error) {
	resource := new(T)
	err := p.call(ctx, http.MethodGet, link, nil, resource)
	if jsonapi.Is(err, http.StatusNotFound) {
		return nil, p.call(ctx, http.MethodGet, path.Dir(link)+"?maxResults=1", nil, nil)
	}
	return resource, err
}

// pages calls visit with the items of each page.
func pages[T any](ctx context.Context, p *Provider, link string, visit func(items T)) error {
	for token := ""; ; {
		var page struct {
			Items         T
			NextPageToken string
		}
		if err := p.call(ctx, http.MethodGet, link+"?pageToken="+url.QueryEscape(token), nil, &page); err != nil {
			return err
		}
		if visit(page.Items); page.NextPageToken == "" {
			return nil
		}
		token = page.NextPageToken
	}
}

// change waits for the operation that a request starts. Each resource has a fixed name, so none is made twice.
func (p *Provider) change(ctx context.Context, method, link string, in any) error {
	var operation struct {
		SelfLink, Status string
		Error            struct {
			Errors []struct{ Code, Message string }
		}
	}
	err := p.call(ctx, method, link, in, &operation)
	for err == nil && operation.Status != "DONE" {
		err = p.call(ctx, http.MethodPost, partial(operation.SelfLink)+"/wait", nil, &operation)
	}
	for _, failure := range operation.Error.Errors {
		err = errors.Join(err, fmt.Errorf("%s %s: %s: %s", method, link, failure.Code, failure.Message))
	}
	return err
}

// remove asks first, since the status of a failed deletion cannot tell "already gone" from a wrong project.
func (p *Provider) remove(ctx context.Context, link string) error {
	if found, err := get[struct{}](ctx, p, link); err != nil || found == nil {
		return err
	}
	return p.change(ctx, http.MethodDelete, link, nil)
}
