package wherrytest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/cert"
	"k8s.io/utils/ptr"
)

// A WebhookServer says where the test must serve its webhooks. The fields are those of controller-runtime's
// webhook.Options, and CertDir holds tls.crt and tls.key.
type WebhookServer struct {
	Host    string
	Port    int
	CertDir string

	ca []byte
}

// WithWebhooks installs the mutating and validating webhook configurations at some paths, as WithCRDs reads them.
// Those that name a Service, and the conversion webhooks of the CRDs, are led to server, which the start fills in.
func WithWebhooks(server *WebhookServer, paths ...string) Option {
	return func(s *settings) { s.webhookServer, s.webhooks = server, append(s.webhooks, paths...) }
}

func (s *WebhookServer) prepare(dir string) error {
	s.Host, s.CertDir = "127.0.0.1", dir
	free, err := net.Listen("tcp", net.JoinHostPort(s.Host, "0"))
	if err != nil {
		return err
	}
	defer free.Close()
	s.Port = free.Addr().(*net.TCPAddr).Port
	chain, key, err := cert.GenerateSelfSignedCertKey(s.Host, nil, nil)
	s.ca = chain
	return errors.Join(err, os.WriteFile(filepath.Join(dir, "tls.crt"), chain, 0o600), os.WriteFile(filepath.Join(dir, "tls.key"), key, 0o600))
}

func (s *WebhookServer) url(path *string) *string {
	return new("https://" + net.JoinHostPort(s.Host, strconv.Itoa(s.Port)) + ptr.Deref(path, ""))
}

func (s *WebhookServer) takeOver(config *admissionv1.WebhookClientConfig) {
	if config.Service != nil {
		*config = admissionv1.WebhookClientConfig{URL: s.url(config.Service.Path), CABundle: s.ca}
	}
}

func (s *WebhookServer) takeOverConversion(hook *apiextensionsv1.WebhookConversion) {
	if config := hook.ClientConfig; config != nil && config.Service != nil {
		*config = apiextensionsv1.WebhookClientConfig{URL: s.url(config.Service.Path), CABundle: s.ca}
	}
}

func (c *Cluster) installWebhooks(ctx context.Context, s settings) error {
	var validating []*admissionv1.ValidatingWebhookConfiguration
	var mutating []*admissionv1.MutatingWebhookConfiguration
	for _, path := range s.webhooks {
		v, vErr := readAll[admissionv1.ValidatingWebhookConfiguration](path, "ValidatingWebhookConfiguration")
		m, mErr := readAll[admissionv1.MutatingWebhookConfiguration](path, "MutatingWebhookConfiguration")
		if vErr != nil || mErr != nil || len(v)+len(m) == 0 {
			return cmp.Or(vErr, mErr, fmt.Errorf("%s holds no webhook configuration", path))
		}
		validating, mutating = append(validating, v...), append(mutating, m...)
	}
	for _, config := range validating {
		for i := range config.Webhooks {
			s.webhookServer.takeOver(&config.Webhooks[i].ClientConfig)
		}
	}
	for _, config := range mutating {
		for i := range config.Webhooks {
			s.webhookServer.takeOver(&config.Webhooks[i].ClientConfig)
		}
	}
	client, err := kubernetes.NewForConfig(c.Config)
	if err != nil {
		return err
	}
	v, m := sentinel("validating"), sentinel("mutating")
	if err := enforce(ctx, client, client.AdmissionregistrationV1().ValidatingWebhookConfigurations(), validating,
		&admissionv1.ValidatingWebhookConfiguration{Name: v.Name, Webhooks: []admissionv1.ValidatingWebhook{v}}); err != nil {
		return err
	}
	return enforce(ctx, client, client.AdmissionregistrationV1().MutatingWebhookConfigurations(), mutating,
		&admissionv1.MutatingWebhookConfiguration{Name: m.Name, Webhooks: []admissionv1.MutatingWebhook{{
			Name: m.Name, ClientConfig: m.ClientConfig, Rules: m.Rules, ObjectSelector: m.ObjectSelector, SideEffects: m.SideEffects, AdmissionReviewVersions: m.AdmissionReviewVersions,
		}}})
}

// sentinel returns a webhook that fails, for want of its Service, on a PodTemplate that has its name as a label.
func sentinel(kind string) admissionv1.ValidatingWebhook {
	name := kind + ".wherrytest.wherry.dev"
	return admissionv1.ValidatingWebhook{
		Name: name, SideEffects: new(admissionv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"},
		ClientConfig:   admissionv1.WebhookClientConfig{Service: &admissionv1.ServiceReference{Namespace: metav1.NamespaceSystem, Name: "wherrytest-sentinel"}},
		ObjectSelector: &metav1.LabelSelector{MatchLabels: map[string]string{name: ""}},
		Rules: []admissionv1.RuleWithOperations{{
			Operations: []admissionv1.OperationType{admissionv1.Create},
			APIGroups:  []string{""}, APIVersions: []string{"v1"}, Resources: []string{"podtemplates"},
		}},
	}
}

type configWriter[T any] interface {
	writer[T]
	Delete(context.Context, string, metav1.DeleteOptions) error
}

// enforce returns once configurations are in force. The server learns of them in order, so they are when a last one is.
func enforce[T metav1.Object](ctx context.Context, client kubernetes.Interface, configs configWriter[T], wanted []T, last T) error {
	if len(wanted) == 0 {
		return nil
	}
	for _, config := range append(wanted, last) {
		if err := put(ctx, configs, config); err != nil {
			return fmt.Errorf("installing %s: %w", config.GetName(), err)
		}
	}
	bait := &corev1.PodTemplate{
		Name: "bait", Labels: map[string]string{last.GetName(): ""},
		Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "none", Image: "none"}}}},
	}
	if err := await(ctx, func(ctx context.Context) (bool, error) {
		_, err := client.CoreV1().PodTemplates(metav1.NamespaceDefault).Create(ctx, bait, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		// One of the test's own that matches everything may fail first.
		if err != nil && strings.Contains(err.Error(), "failed calling webhook") {
			return true, nil
		}
		return false, err
	}); err != nil {
		return fmt.Errorf("waiting for webhooks to be in force: %w", err)
	}
	return configs.Delete(ctx, last.GetName(), metav1.DeleteOptions{})
}
