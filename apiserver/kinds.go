package apiserver

import (
	"k8s.io/apiserver/pkg/authentication/authenticator"

	"wherry.dev/wherry/apiserver/authz"
	"wherry.dev/wherry/apiserver/kinds/admissionregistration"
	"wherry.dev/wherry/apiserver/kinds/apps"
	"wherry.dev/wherry/apiserver/kinds/authentication"
	"wherry.dev/wherry/apiserver/kinds/authorization"
	"wherry.dev/wherry/apiserver/kinds/autoscaling"
	"wherry.dev/wherry/apiserver/kinds/batch"
	"wherry.dev/wherry/apiserver/kinds/certificates"
	"wherry.dev/wherry/apiserver/kinds/coordination"
	"wherry.dev/wherry/apiserver/kinds/core"
	"wherry.dev/wherry/apiserver/kinds/discovery"
	"wherry.dev/wherry/apiserver/kinds/flowcontrol"
	"wherry.dev/wherry/apiserver/kinds/metrics"
	"wherry.dev/wherry/apiserver/kinds/networking"
	"wherry.dev/wherry/apiserver/kinds/node"
	"wherry.dev/wherry/apiserver/kinds/policy"
	"wherry.dev/wherry/apiserver/kinds/rbac"
	"wherry.dev/wherry/apiserver/kinds/scheduling"
	"wherry.dev/wherry/apiserver/kinds/storage"
	"wherry.dev/wherry/apiserver/nodeclient"
)

// declareKinds fills the registry. Discovery lists the groups in this order, which is how kubectl
// settles a name that two of them have.
func (s *Server) declareKinds(c *config, tokens authenticator.Token, roles *authz.RBAC) {
	r := s.registry
	agents := &nodeclient.Client{Registry: r, CA: s.opts.CA, CertFile: s.opts.AgentClient.Cert, KeyFile: s.opts.AgentClient.Key}

	legacy := core.Install(r, core.Options{Network: s.opts.Network, Agents: agents, Slices: c.slices})
	apps.Install(r)
	authentication.Install(r, legacy, s.issuer, tokens)
	authorization.Install(r, c.Authorization.Authorizer, roles)
	autoscaling.Install(r)
	batch.Install(r)
	certificates.Install(r)
	networking.Install(r)
	policy.Install(r)
	rbac.Install(r)
	storage.Install(r)
	admissionregistration.Install(r)
	scheduling.Install(r)
	s.heartbeats = coordination.Install(r, s.opts.ID, s.clock)
	node.Install(r)
	discovery.Install(r)
	flowcontrol.Install(r)
	metrics.Install(r, agents)
}
