package why

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/podinfo"
)

func (w *world) livePods(namespace string, selector labels.Selector) []*corev1.Pod {
	return only(w.objects, func(p *corev1.Pod) bool {
		return p.Namespace == namespace && selector.Matches(labels.Set(p.Labels)) && !podinfo.Ended(p) && p.DeletionTimestamp == nil
	})
}

func (w *world) service(service *corev1.Service) []Finding {
	switch {
	case service.Spec.Type == corev1.ServiceTypeExternalName, service.Namespace == metav1.NamespaceSystem && service.Name == cluster.DNSService:
		return nil
	case service.Namespace == metav1.NamespaceDefault && service.Name == "kubernetes":
		// It has just answered.
		return nil
	case len(service.Spec.Selector) == 0:
		return w.withoutSelector(service)
	}
	pods := w.livePods(service.Namespace, labels.SelectorFromSet(service.Spec.Selector))
	if len(pods) == 0 {
		return w.withoutPods(service)
	}
	findings := explainEach(w, pods)
	for _, port := range service.Spec.Ports {
		findings = append(findings, either(portMismatch(service, port, pods), w.blocked(port, pods))...)
	}
	if c := meta.FindStatusCondition(service.Status.Conditions, cluster.LoadBalancerCondition); c != nil && c.Status != metav1.ConditionTrue {
		cause := c.Message
		if event := w.lastWarning(service, "PortUnavailable"); event != nil {
			cause = event.Message
		}
		return either(findings, found(NotServed, cause, "Free the port on a node, or choose another."))
	}
	return findings
}

func (w *world) withoutSelector(service *corev1.Service) []Finding {
	if w.hidden["EndpointSlice"] || len(only(w.objects, func(s *discoveryv1.EndpointSlice) bool {
		return s.Namespace == service.Namespace && s.Labels[discoveryv1.LabelServiceName] == service.Name && len(s.Endpoints) > 0
	})) > 0 {
		return nil
	}
	return found(SelectorMismatch, "it has neither a selector nor endpoints", "Add spec.selector, or an EndpointSlice with the label "+discoveryv1.LabelServiceName+"="+service.Name+".")
}

// withoutPods blames a workload that should have made the pods, and otherwise the selector.
func (w *world) withoutPods(service *corev1.Service) []Finding {
	selector := labels.SelectorFromSet(service.Spec.Selector)
	makers := only(w.objects, func(o object) bool {
		template := templateOf(o)
		return template != nil && o.GetNamespace() == service.Namespace && selector.Matches(labels.Set(template.Labels))
	})
	if len(makers) > 0 {
		// They may also have finished, or been scaled to nothing on purpose.
		return explainEach(w, makers)
	}
	fix := "Compare spec.selector with " + kubectl(service, "get pods --show-labels")
	if pod := nearest(service.Spec.Selector, w.livePods(service.Namespace, labels.Everything())); pod != nil {
		fix = fmt.Sprintf("Correct spec.selector. The nearest is %s, with the labels %s.", nameOf(pod), labels.Set(pod.Labels))
	}
	return found(SelectorMismatch, "its selector "+selector.String()+" matches no pod", fix)
}

// nearest returns the pod whose labels have most in common with a selector, if any has something.
func nearest(selector map[string]string, pods []*corev1.Pod) (best *corev1.Pod) {
	most := 0
	for _, pod := range pods {
		score := 0
		for name, want := range selector {
			if value, ok := pod.Labels[name]; ok {
				score++
				for i := 0; i < min(len(value), len(want)) && value[i] == want[i]; i++ {
					score++
				}
			} else if slices.Contains(slices.Collect(maps.Values(pod.Labels)), want) {
				score += len(want)
			}
		}
		if score > most {
			best, most = pod, score
		}
	}
	return best
}

func declaredPorts(pod *corev1.Pod, protocol corev1.Protocol) (ports []corev1.ContainerPort) {
	for _, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		ports = append(ports, c.Ports...)
	}
	return slices.DeleteFunc(ports, func(p corev1.ContainerPort) bool { return p.Protocol != protocol })
}

// numberOf returns 0 for a name that the pod does not have.
func numberOf(port intstr.IntOrString, protocol corev1.Protocol, pod *corev1.Pod) int32 {
	for _, declared := range declaredPorts(pod, protocol) {
		if port.Type == intstr.String && declared.Name == port.StrVal {
			return declared.ContainerPort
		}
	}
	return port.IntVal
}

// portMismatch cannot see what a program listens on, so it doubts a number only if the pods declare others.
func portMismatch(service *corev1.Service, port corev1.ServicePort, pods []*corev1.Pod) []Finding {
	var offered []string
	for _, pod := range pods {
		number := numberOf(port.TargetPort, port.Protocol, pod)
		for _, declared := range declaredPorts(pod, port.Protocol) {
			if declared.ContainerPort == number {
				return nil
			}
			offered = append(offered, strings.TrimPrefix(declared.Name+"="+strconv.Itoa(int(declared.ContainerPort)), "="))
		}
	}
	if slices.Sort(offered); len(offered) == 0 && port.TargetPort.Type == intstr.Int {
		return nil
	}
	return found(PortMismatch,
		fmt.Sprintf("port %d leads to the targetPort %s, but its pods declare %s", port.Port, &port.TargetPort, cmp.Or(strings.Join(slices.Compact(offered), ", "), "no port")),
		"Set targetPort to the port that the program listens on, and declare that in the pod: "+kubectl(service, "edit %s", nameOf(service)))
}

func (w *world) ingress(ingress *networkingv1.Ingress) []Finding {
	backends := []*networkingv1.IngressBackend{ingress.Spec.DefaultBackend}
	for _, rule := range ingress.Spec.Rules {
		if rule.HTTP != nil {
			for _, path := range rule.HTTP.Paths {
				backends = append(backends, &path.Backend)
			}
		}
	}
	var findings []Finding
	seen := map[networkingv1.IngressServiceBackend]bool{}
	for _, backend := range backends {
		if backend != nil && backend.Service != nil && !seen[*backend.Service] {
			seen[*backend.Service] = true
			findings = append(findings, w.backend(ingress, *backend.Service)...)
		}
	}
	for _, tls := range ingress.Spec.TLS {
		if tls.SecretName != "" && w.lacks("Secret", ingress.Namespace, tls.SecretName) {
			findings = append(findings, found(MissingSecret, "it needs the Secret "+tls.SecretName+", which does not exist",
				"Create it: "+kubectl(ingress, "create secret tls %s --cert FILE --key FILE", tls.SecretName))...)
		}
	}
	if len(ingress.Status.LoadBalancer.Ingress) > 0 {
		return findings
	}
	cause := "no ingress controller has given it an address"
	if event := w.lastWarning(ingress); event != nil {
		cause = event.Message
	}
	return either(findings, found(NotServed, cause, "Compare ingressClassName with kubectl get ingressclass. The built-in class needs ports 80 and 443 on a node with the label "+cluster.IngressNodeLabel+"=true."))
}

func (w *world) backend(ingress *networkingv1.Ingress, backend networkingv1.IngressServiceBackend) []Finding {
	if w.lacks("Service", ingress.Namespace, backend.Name) {
		return found(MissingService, "it leads to the Service "+backend.Name+", which does not exist", "Create the Service, or correct the name.")
	}
	service, ok := w.named[key{"Service", ingress.Namespace, backend.Name}].(*corev1.Service)
	if !ok {
		return nil
	}
	i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool {
		return p.Port == backend.Port.Number || p.Name != "" && p.Name == backend.Port.Name
	})
	if i < 0 {
		return found(PortMismatch, fmt.Sprintf("the Service %s has no port %s", service.Name, cmp.Or(backend.Port.Name, strconv.Itoa(int(backend.Port.Number)))),
			"Name one of its ports: "+kubectl(service, "get %s", nameOf(service)))
	}
	if findings := w.explain(service); len(findings) > 0 || !cluster.IsBuiltIn(ingress) {
		return findings
	}
	return w.blockedForIngress(service.Spec.Ports[i], w.livePods(service.Namespace, labels.SelectorFromValidatedSet(service.Spec.Selector)))
}

// templateOf returns the pod template of a workload, and nil for any other object.
func templateOf(obj object) *corev1.PodTemplateSpec {
	switch o := obj.(type) {
	case *appsv1.Deployment:
		return &o.Spec.Template
	case *appsv1.StatefulSet:
		return &o.Spec.Template
	case *appsv1.DaemonSet:
		return &o.Spec.Template
	case *batchv1.Job:
		return &o.Spec.Template
	}
	return nil
}
