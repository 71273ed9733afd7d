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
	check.IfSet(f.At("livenessProbe"), c.LivenessProbe, fatal)
	check.IfSet(f.At("startupProbe"), c.StartupProbe, fatal)
	check.IfSet(f.At("readinessProbe"), c.ReadinessProbe, func(f check.Field, probe *corev1.Probe) {
		validateProbe(f, probe)
		grace := probe.TerminationGracePeriodSeconds
		f.At("terminationGracePeriodSeconds").Want(grace == nil, grace, "must not be set for readinessProbes")
	})
	if c.Lifecycle != nil {
		check.IfSet(f.At("lifecycle", "postStart"), c.Lifecycle.PostStart, r.hook)
		check.IfSet(f.At("lifecycle", "preStop"), c.Lifecycle.PreStop, r.hook)
	}
}

func validateProbe(f check.Field, probe *corev1.Probe) {
	check.OneMember(f, &probe.ProbeHandler, "handler type")
	validateActions(f, probe.Exec, probe.HTTPGet, probe.TCPSocket)
	if probe.GRPC != nil {
		f.At("grpc", "port").Port(probe.GRPC.Port)
	}
	check.AtLeast(f.At("initialDelaySeconds"), &probe.InitialDelaySeconds, 0)
	check.AtLeast(f.At("timeoutSeconds"), &probe.TimeoutSeconds, 0)
	check.AtLeast(f.At("periodSeconds"), &probe.PeriodSeconds, 0)
	check.AtLeast(f.At("successThreshold"), &probe.SuccessThreshold, 0)
	check.AtLeast(f.At("failureThreshold"), &probe.FailureThreshold, 0)
	check.AtLeast(f.At("terminationGracePeriodSeconds"), probe.TerminationGracePeriodSeconds, 1)
}

func (r containerRules) hook(f check.Field, hook *corev1.LifecycleHandler) {
	check.OneMember(f, hook, "handler type")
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
		check.Enum(f.At("httpGet", "scheme"), get.Scheme, corev1.URISchemeHTTP, corev1.URISchemeHTTPS)
		for _, header := range get.HTTPHeaders {
			f.At("httpGet", "httpHeaders").Is(header.Name, validation.IsHTTPHeaderName)
		}
	}
	if tcp != nil {
		f.At("tcpSocket", "port").PortOrName(tcp.Port)
	}
}
