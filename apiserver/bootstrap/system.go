package bootstrap

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	flowcontrol "k8s.io/apiserver/pkg/apis/flowcontrol/bootstrap"
	"k8s.io/client-go/tools/cache"

	"wherry.dev/wherry/apiserver/kinds/networking"
	"wherry.dev/wherry/apiserver/kinds/scheduling"
	"wherry.dev/wherry/internal/cluster"
)

var (
	apiService = cache.NewObjectName(metav1.NamespaceDefault, cluster.APIService)
	dnsService = cache.NewObjectName(metav1.NamespaceSystem, cluster.DNSService)
)

// isVital needs only the one system namespace, since admission refuses to delete the others.
func isVital(name cache.ObjectName) bool {
	return name == apiService || name == dnsService || name == cache.NewObjectName("", corev1.NamespaceNodeLease)
}

func meta(name cache.ObjectName, labels map[string]string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: name.Namespace, Name: name.Name, Labels: labels}
}

func (k *Keeper) systemTasks() []task {
	tasks := append(k.serviceTasks(), k.configMapTasks()...)
	for _, name := range []string{metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic, corev1.NamespaceNodeLease} {
		tasks = append(tasks, ensure(&corev1.Namespace{Name: name}, nil))
	}
	for name, value := range scheduling.SystemClasses {
		tasks = append(tasks, ensure(&schedulingv1.PriorityClass{Name: name, Value: value}, nil))
	}
	for _, level := range slices.Concat(flowcontrol.MandatoryPriorityLevelConfigurations, flowcontrol.SuggestedPriorityLevelConfigurations) {
		tasks = append(tasks, ensure(level, nil))
	}
	for _, schema := range slices.Concat(flowcontrol.MandatoryFlowSchemas, flowcontrol.SuggestedFlowSchemas) {
		tasks = append(tasks, ensure(schema, nil))
	}
	return append(tasks, ensure(&networkingv1.ServiceCIDR{
		Name: networking.DefaultServiceCIDR,
		Spec: networkingv1.ServiceCIDRSpec{CIDRs: []string{k.Network.ServiceCIDR.String()}},
		Status: networkingv1.ServiceCIDRStatus{Conditions: []metav1.Condition{{
			Type: networkingv1.ServiceCIDRConditionReady, Status: metav1.ConditionTrue, Reason: "Ready", LastTransitionTime: metav1.Now(),
		}}},
	}, nil))
}

func (k *Keeper) serviceTasks() []task {
	api := &corev1.Service{
		ObjectMeta: meta(apiService, map[string]string{"component": "apiserver", "provider": "kubernetes"}),
		Spec: corev1.ServiceSpec{
			ClusterIP: k.Network.APIAddr().String(),
			Ports:     []corev1.ServicePort{{Name: portName, Port: 443, TargetPort: intstr.FromInt32(int32(k.Port))}},
		},
	}
	dns := &corev1.Service{
		ObjectMeta: meta(dnsService, map[string]string{"k8s-app": cluster.DNSService, "kubernetes.io/cluster-service": "true"}),
		Spec: corev1.ServiceSpec{
			ClusterIP: k.Network.DNSAddr().String(),
			Ports:     []corev1.ServicePort{{Name: "dns", Port: 53, Protocol: corev1.ProtocolUDP}, {Name: "dns-tcp", Port: 53}},
		},
	}
	return []task{ensure(api, func(stored *corev1.Service) { stored.Spec.Ports = slices.Clone(api.Spec.Ports) }), ensure(dns, nil)}
}

func (k *Keeper) configMapTasks() []task {
	list := func(value string) string { return fmt.Sprintf("[%q]", value) }
	authentication := &corev1.ConfigMap{
		Namespace: metav1.NamespaceSystem, Name: "extension-apiserver-authentication",
		Data: map[string]string{
			"client-ca-file":                     string(k.ClientCA),
			"requestheader-client-ca-file":       string(k.FrontProxy.CA),
			"requestheader-allowed-names":        list(k.FrontProxy.User),
			"requestheader-username-headers":     list("X-Remote-User"),
			"requestheader-uid-headers":          list("X-Remote-Uid"),
			"requestheader-group-headers":        list("X-Remote-Group"),
			"requestheader-extra-headers-prefix": list("X-Remote-Extra-"),
		},
	}
	return []task{
		ensure(authentication, func(stored *corev1.ConfigMap) { stored.Data = authentication.Data }),
		ensure(&corev1.ConfigMap{
			Namespace: metav1.NamespaceSystem, Name: "kube-apiserver-legacy-service-account-token-tracking",
			Data: map[string]string{"since": time.Now().UTC().Format(time.DateOnly)},
		}, nil),
	}
}
