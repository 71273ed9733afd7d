// Package admission shapes and guards objects on their way to the store. Wherry's own rules are here;
// webhooks, policies and the namespace lifecycle come from the apiserver library.
package admission

import (
	"context"
	"io"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/admission/plugin/namespace/lifecycle"
	"k8s.io/apiserver/pkg/admission/plugin/resourcequota"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/server/options"

	"wherry.dev/wherry/apiserver/authz"
	"wherry.dev/wherry/apiserver/registry"
)

const pluginName = "Wherry"

// rules holds what Wherry's rules consult. They read the store and not a cache, so an object that was
// created a moment ago always counts.
type rules struct {
	registry   *registry.Registry
	authorizer authorizer.Authorizer
	rbac       *authz.RBAC
	// audience is that of tokens for the API.
	audience string
}

// Options returns the server's admission chain.
func Options(r *registry.Registry, decider authorizer.Authorizer, rbac *authz.RBAC, audience string) (*options.AdmissionOptions, error) {
	rules := rules{registry: r, authorizer: decider, rbac: rbac, audience: audience}
	podSecurity, err := newPodSecurity(r)
	if err != nil {
		return nil, err
	}
	own := plugin{
		mutating: []step{
			onCreate(rules.defaultLimits),
			onCreate(rules.addServiceAccount),
			onCreate(rules.resolvePriority),
			onWrite(tolerateShortOutages),
			onCreate(rules.applyRuntimeClass),
			onCreate(rules.defaultStorageClass),
			onCreate(rules.defaultIngressClass),
		},
		validating: []step{
			limitDepth,
			rules.restrictNodes,
			rules.preventEscalation,
			rules.authorizeStreams,
			rules.authorizeSigners,
			onWrite(rules.checkPodLimits),
			onWrite(rules.checkClaimLimits),
			onWrite(rules.checkExpansion),
			onWrite(rules.checkGlobalDefault),
			onCreate(refuseMastersCertificate),
			podSecurity,
		},
	}
	chain := options.NewAdmissionOptions()
	chain.Plugins.Register(pluginName, func(io.Reader) (admission.Interface, error) { return own, nil })
	chain.RecommendedPluginOrder = slices.Insert(chain.RecommendedPluginOrder, slices.Index(chain.RecommendedPluginOrder, lifecycle.PluginName)+1, pluginName)
	chain.Plugins.Register(resourcequota.PluginName, func(io.Reader) (admission.Interface, error) { return &quotas{registry: r}, nil })
	chain.RecommendedPluginOrder = append(chain.RecommendedPluginOrder, resourcequota.PluginName)
	// The library would time every plugin of every request.
	chain.Decorators = nil
	return chain, nil
}

// A step is one rule. An error that is no API status becomes a Forbidden.
type step func(context.Context, admission.Attributes) error

// onCreate applies a rule to new objects of one kind.
func onCreate[T runtime.Object](rule func(ctx context.Context, obj T) error) step {
	return func(ctx context.Context, a admission.Attributes) error {
		if obj, ok := a.GetObject().(T); ok && a.GetOperation() == admission.Create && a.GetSubresource() == "" {
			return rule(ctx, obj)
		}
		return nil
	}
}

// onWrite applies a rule to creations, when old is nil, and to updates of anything but the status.
func onWrite[T runtime.Object](rule func(ctx context.Context, obj, old T) error) step {
	return func(ctx context.Context, a admission.Attributes) error {
		if obj, ok := a.GetObject().(T); ok && a.GetSubresource() != "status" {
			old, _ := a.GetOldObject().(T)
			return rule(ctx, obj, old)
		}
		return nil
	}
}

type plugin struct{ mutating, validating []step }

func (plugin) Handles(admission.Operation) bool { return true }

func (p plugin) Admit(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	return run(ctx, p.mutating, a)
}

func (p plugin) Validate(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	return run(ctx, p.validating, a)
}

func run(ctx context.Context, steps []step, a admission.Attributes) error {
	for _, step := range steps {
		err := step(ctx, a)
		if _, isStatus := err.(apierrors.APIStatus); isStatus { // A wrapped status is a rule's own explanation.
			return err
		}
		if err != nil {
			return admission.NewForbidden(a, err)
		}
	}
	return nil
}

// may asks whether the caller of a request is also allowed something else.
func (r rules) may(ctx context.Context, a admission.Attributes, question authorizer.AttributesRecord) bool {
	question.User, question.ResourceRequest = a.GetUserInfo(), true
	decision, _, _ := r.authorizer.Authorize(ctx, question) // An error is no permission.
	return decision == authorizer.DecisionAllow
}
