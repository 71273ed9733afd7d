package podspec

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"wherry.dev/wherry/apiserver/check"
)

func forbidHandlers(f check.Field, c *corev1.Container, detail string) {
	f.At("lifecycle").Forbid(c.Lifecycle != nil, detail)
	f.At("livenessProbe").Forbid(c.LivenessProbe != nil, detail)
	f.At("readinessProbe").Forbid(c.ReadinessProbe != nil, detail)
	f.At("startupProbe").Forbid(c.StartupProbe != nil, detail)
}

// handlers checks the probes and hooks of a container that may have them.
func (r containerRules) handlers(f check.Field, c *corev1.Container) {
	fatal := func(f check.Field, probe *corev1.Probe) {
		validateProbe(f, probe)
		f.At("successThreshold").Want(probe.SuccessThreshold == 1, probe.SuccessThreshold, "must be 1")
	}
	f.At("livenessProbe").IfSet(c.LivenessProbe, fatal)
	f.At("startupProbe").IfSet(c.StartupProbe, fatal)
	f.At("readinessProbe").IfSet(c.ReadinessProbe, func(f check.Field, probe *corev1.Probe) {
		validateProbe(f, probe)
		grace := probe.TerminationGracePeriodSeconds
		f.At("terminationGracePeriodSeconds").Want(grace == nil, grace, "must not be set for readinessProbes")
	})
	if c.Lifecycle != nil {
		f.At("lifecycle", "postStart").IfSet(c.Lifecycle.PostStart, r.hook)
		f.At("lifecycle", "preStop").IfSet(c.Lifecycle.PreStop, r.hook)
	}
}

func validateProbe(f check.Field, probe *corev1.Probe) {
	f.OneMember(&probe.ProbeHandler, "handler type")
	validateActions(f, probe.Exec, probe.HTTPGet, probe.TCPSocket)
	if probe.GRPC != nil {
		f.At("grpc", "port").Port(probe.GRPC.Port)
	}
	f.At("initialDelaySeconds").AtLeast(&probe.InitialDelaySeconds, 0)
	f.At("timeoutSeconds").AtLeast(&probe.TimeoutSeconds, 0)
	f.At("periodSeconds").AtLeast(&probe.PeriodSeconds, 0)
	f.At("successThreshold").AtLeast(&probe.SuccessThreshold, 0)
	f.At("failureThreshold").AtLeast(&probe.FailureThreshold, 0)
	f.At("terminationGracePeriodSeconds").AtLeast(probe.TerminationGracePeriodSeconds, 1)
}

func (r containerRules) hook(f check.Field, hook *corev1.LifecycleHandler) {
	f.OneMember(hook, "handler type")
	validateActions(f, hook.Exec, hook.HTTPGet, hook.TCPSocket)
	if grace := r.spec.TerminationGracePeriodSeconds; hook.Sleep != nil && grace != nil {
		seconds := hook.Sleep.Seconds
		f.At("sleep").Want(seconds >= 0 && seconds <= *grace, seconds, "must be non-negative and no longer than terminationGracePeriodSeconds")
	}
}

func validateActions(f check.Field, exec *corev1.ExecAction, get *corev1.HTTPGetAction, tcp *corev1.TCPSocketAction) {
	if exec != nil {
		f.At("exec", "command").Require(len(exec.Command) > 0)
	}
	if get != nil {
		f.At("httpGet", "port").PortOrName(get.Port)
		f.At("httpGet", "scheme").Enum(get.Scheme, corev1.URISchemeHTTP, corev1.URISchemeHTTPS)
		for _, header := range get.HTTPHeaders {
			f.At("httpGet", "httpHeaders").Is(header.Name, validation.IsHTTPHeaderName)
		}
	}
	if tcp != nil {
		f.At("tcpSocket", "port").PortOrName(tcp.Port)
	}
}
