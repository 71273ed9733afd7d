package ingress

import (
	"fmt"
	"strings"
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

func TestRequestsFindTheirBackend(t *testing.T) {
	var ingresses []*networkingv1.Ingress
	for age, line := range []string{
		"shop shop.example / Prefix root", "shop shop.example /cart/ Prefix cart", "shop shop.example /cart Exact exact",
		"shop shop.example /cart Prefix younger", "shop *.shop.example /a Prefix wild", "blog '' /blog Prefix any",
		"thief shop.example /steal Prefix thief", "thief www.shop.example /a Prefix thief",
	} {
		f := strings.Fields(line)
		ingress := &networkingv1.Ingress{Namespace: f[0], CreationTimestamp: metav1.NewTime(time.Unix(int64(age), 0))}
		if err := yaml.Unmarshal(fmt.Appendf(nil, "rules: [{host: %q, http: {paths: [{path: %s, pathType: %s, backend: {service: {name: %s}}}]}}]",
			strings.Trim(f[1], "'"), f[2], f[3], f[4]), &ingress.Spec); err != nil {
			t.Fatal(err)
		}
		ingresses = append([]*networkingv1.Ingress{ingress}, ingresses...)
	}
	all, complaints := arrange(ingresses)
	if len(complaints) != 2 {
		t.Errorf("want both of the thief's hosts refused, got %v", complaints)
	}
	for request, want := range map[string]string{
		"shop.example/": "root", "SHOP.example./x": "root", "shop.example/cart": "exact", "shop.example/cart/": "cart", "shop.example/cart/1": "cart",
		"shop.example/cartoon": "root", "shop.example/steal": "root", "shop.example/blog": "root",
		"www.shop.example/a": "wild", "www.shop.example/blog": "", "a.b.shop.example/a": "", "a.b.shop.example/blog": "any",
	} {
		host, path, _ := strings.Cut(request, "/")
		var got string
		if b := all.find(host, "/"+path); b != nil {
			got = b.service.Name
		}
		if got != want {
			t.Errorf("%s goes to %q, want %q", request, got, want)
		}
	}
}

func TestACertificateNeedsNoRuleButAnOwnHost(t *testing.T) {
	secured := func(namespace string) *networkingv1.Ingress {
		return &networkingv1.Ingress{Namespace: namespace, Spec: networkingv1.IngressSpec{
			TLS: []networkingv1.IngressTLS{{Hosts: []string{"a.example"}, SecretName: namespace}},
		}}
	}
	all, complaints := arrange([]*networkingv1.Ingress{secured("second"), secured("first")})
	if got := all.secrets.lookup("a.example").name + "," + all.secrets.lookup("b.example").name; got != "first," || len(complaints) != 1 {
		t.Errorf("the secrets are %q, with the complaints %v", got, complaints)
	}
}
