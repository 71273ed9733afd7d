package lab

import (
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Kubeconfig returns the credentials that the host's user has, dialling from the host, with no rate limit.
func (h *Host) Kubeconfig() (*rest.Config, error) {
	config, err := clientcmd.BuildConfigFromFlags("", h.VarLib("home", ".kube", "config"))
	if err != nil {
		return nil, err
	}
	config.Dial, config.QPS = h.DialContext, -1
	return config, nil
}
