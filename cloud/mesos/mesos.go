// Package mesos knows the agents of a Mesos cluster. It makes none.
package mesos

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/internal/jsonapi"
)

const prefix = "mesos:///"

// Config is the section [mesos].
type Config struct {
	// Master holds the URLs of the masters.
	Master   []string
	Username string
	Password string
	CAFile   string `gcfg:"ca-file"`
}

// A Provider asks the leading master.
type Provider struct {
	// An agent that a master has dropped may return, and has ten minutes to do so after a failover.
	cloud.Absences
	config Config
	client *http.Client
}

// New does not connect yet.
func New(config Config) (*Provider, error) {
	if len(config.Master) == 0 {
		return nil, errors.New("master is needed")
	}
	for _, master := range config.Master {
		// Errors name the master, so it must hold no password.
		if parsed, err := url.Parse(master); err != nil || parsed.Host == "" || parsed.User != nil {
			return nil, errors.New("each master must be like http://HOST:5050, with username and password as keys of their own")
		}
	}
	client, err := jsonapi.NewClient(config.CAFile)
	if err != nil {
		return nil, err
	}
	p := &Provider{Absences: cloud.Absences{Grace: 15 * time.Minute}, config: config, client: client}
	// A follower points at the leader. The password goes along only to a master that the config names.
	client.CheckRedirect = func(request *http.Request, via []*http.Request) error {
		if len(via) > len(config.Master) {
			return errors.New("the masters do not agree on a leader")
		}
		request.Header.Del("Authorization")
		p.authorize(request)
		return nil
	}
	return p, nil
}

func (p *Provider) authorize(request *http.Request) {
	if p.config.Username != "" && slices.ContainsFunc(p.config.Master, func(master string) bool {
		known, err := url.Parse(master)
		return err == nil && known.Scheme == request.URL.Scheme && known.Host == request.URL.Host
	}) {
		request.SetBasicAuth(p.config.Username, p.config.Password)
	}
}

type agent struct {
	ID       string `json:"id"`
	Hostname string `json:"hostname"`
	// PID is like slave(1)@10.0.0.5:5051. An agent that has yet to register again has none.
	PID    string `json:"pid"`
	Domain struct {
		Fault struct {
			Region, Zone struct{ Name string }
		} `json:"fault_domain"`
	} `json:"domain"`
}

// List implements cloud.Provider.
func (p *Provider) List(ctx context.Context) (instances []cloud.Instance, failure error) {
	for _, master := range p.config.Master {
		agents, err := p.ask(ctx, master)
		if err != nil {
			failure = errors.Join(failure, err)
			continue
		}
		for _, a := range agents {
			instance := cloud.Instance{ProviderID: prefix + a.ID, ExternalID: a.Hostname, Region: a.Domain.Fault.Region.Name, Zone: a.Domain.Fault.Zone.Name}
			_, address, _ := strings.Cut(a.PID, "@")
			if host, _, err := net.SplitHostPort(address); err == nil {
				instance.ExternalID = host
			}
			instance.AddAddress(corev1.NodeInternalIP, instance.ExternalID)
			instances = append(instances, instance)
		}
		return instances, nil
	}
	return nil, failure
}

const masterTimeout = 20 * time.Second

func (p *Provider) ask(ctx context.Context, master string) ([]agent, error) {
	ctx, cancel := context.WithTimeout(ctx, masterTimeout)
	defer cancel()
	request, err := jsonapi.NewRequest(ctx, http.MethodGet, strings.TrimSuffix(master, "/")+"/master/slaves", nil)
	if err != nil {
		return nil, err
	}
	p.authorize(request)
	var answer struct {
		Agents    []agent `json:"slaves"`
		Recovered []agent `json:"recovered_slaves"`
	}
	if err := jsonapi.Do(p.client, request, &answer); err != nil {
		return nil, err
	}
	if len(answer.Agents)+len(answer.Recovered) == 0 {
		return nil, fmt.Errorf("%s lists no agent at all, as an old master does that is not the leader", master)
	}
	return append(answer.Agents, answer.Recovered...), nil
}

// Get implements cloud.Provider.
func (p *Provider) Get(ctx context.Context, providerID string) (cloud.Instance, error) {
	instances, err := p.List(ctx)
	i := slices.IndexFunc(instances, func(i cloud.Instance) bool { return i.ProviderID == providerID })
	if err == nil && i < 0 {
		return cloud.Instance{}, p.Missing(providerID)
	}
	if p.Reset(providerID); err != nil {
		return cloud.Instance{}, err
	}
	return instances[i], nil
}
