package podspec

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/engine"
)

func podOf(t *testing.T, spec string) *corev1.Pod {
	t.Helper()
	pod := &corev1.Pod{}
	pod.Name, pod.Namespace, pod.Labels = "web", "shop", map[string]string{"app": "web"}
	if err := yaml.UnmarshalStrict([]byte(strings.ReplaceAll(spec, "\t", " ")), &pod.Spec); err != nil {
		t.Fatal(err)
	}
	return pod
}

func TestExpand(t *testing.T) {
	for text, want := range map[string]string{
		"$(FOO)": "bar", "a$(FOO)b$(FOO)": "abarbbar", "$$(FOO)": "$(FOO)", "$$$(FOO)": "$bar", "$$": "$",
		"$(NOPE)": "$(NOPE)", "${FOO}": "${FOO}", "$FOO": "$FOO", "$(FOO": "$(FOO", "$": "$", "$()": "$()",
		"$(REF)": "$(FOO)", "$(a $(FOO))": "$(a $(FOO))", "$($$": "$($",
	} {
		if got := Expand(text, map[string]string{"FOO": "bar", "REF": "$(FOO)"}); got != want {
			t.Errorf("%s gave %s, want %s", text, got, want)
		}
	}
}

func FuzzEscapedTextSurvivesExpansion(f *testing.F) {
	f.Add("$(A) $$ $( )")
	f.Fuzz(func(t *testing.T, text string) {
		if got := Expand(strings.ReplaceAll(text, "$", "$$"), map[string]string{"A": "x"}); got != text {
			t.Errorf("%q came back as %q", text, got)
		}
	})
}

func FuzzEnvFile(f *testing.F) {
	f.Add("two\nlines $x # y", "# note\n\nB='b' # note\n")
	f.Add("", "B=b")
	f.Fuzz(func(t *testing.T, value, rest string) {
		value = strings.ReplaceAll(value, "'", "")
		_, restErr := parseEnvFile(rest)
		vars, err := parseEnvFile(rest + "\nA='" + value + "'")
		if restErr == nil && (err != nil || vars["A"] != value) {
			t.Errorf("got %q and %v, want %q", vars["A"], err, value)
		}
	})
}

type objects struct{}

func (objects) ConfigMap(_ context.Context, name string) (*corev1.ConfigMap, error) {
	if name != "config" {
		return nil, apierrors.NewNotFound(corev1.Resource("configmap"), name)
	}
	return &corev1.ConfigMap{Data: map[string]string{"HOST": "db"}}, nil
}

func (objects) Secret(context.Context, string) (*corev1.Secret, error) {
	return &corev1.Secret{Data: map[string][]byte{"password": []byte("$(C_HOST)=x"), "binary": []byte("hunter2\x00")}}, nil
}

func resolve(pod *corev1.Pod) (map[string]string, error) {
	return Env{
		Pod: pod, Objects: objects{}, Services: map[string]string{"DB_PORT": "1", "URL": "lost"},
		Allocatable: corev1.ResourceList{"memory": resource.MustParse("1Gi")},
		PodIP:       func(context.Context) (netip.Addr, error) { return netip.MustParseAddr("10.0.0.2"), nil },
		ReadFile:    func(string, string) ([]byte, error) { return []byte("K='v'\n"), nil },
	}.Resolve(context.Background(), &pod.Spec.Containers[0])
}

func TestEnvSeesOnlyWhatComesBefore(t *testing.T) {
	got, err := resolve(podOf(t, `containers:
- name: app
  resources: {limits: {cpu: 1250m}}
  envFrom: [{prefix: C_, configMapRef: {name: config}}, {configMapRef: {name: none, optional: true}}]
  env:
  - {name: PASSWORD, valueFrom: {secretKeyRef: {name: s, key: password}}}
  - {name: URL, value: "$(PASSWORD)@$(C_HOST):$(DB_PORT)/$(LATER)"}
  - {name: LATER, valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}}
  - {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
  - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
  - {name: FILE, valueFrom: {fileKeyRef: {volumeName: v, path: p, key: K}}}
  - {name: UNSET, valueFrom: {secretKeyRef: {name: s, key: none, optional: true}}}`))
	want := map[string]string{
		"DB_PORT": "1", "C_HOST": "db", "PASSWORD": "$(C_HOST)=x", "URL": "$(C_HOST)=x@db:1/$(LATER)",
		"LATER": "web", "IP": "10.0.0.2", "CPU": "2", "MEMORY": "1024", "FILE": "v",
	}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Errorf("error %v, variables (-want +got):\n%s", err, diff)
	}
}

func TestEnvErrorsNameTheCauseAndNoValue(t *testing.T) {
	for source, want := range map[string]string{
		"configMapKeyRef: {name: none, key: k}": `configmap "none" not found`,
		"secretKeyRef: {name: s, key: k}":       "couldn't find key k in Secret shop/s",
		"secretKeyRef: {name: s, key: binary}":  "variable A holds a NUL",
	} {
		_, err := resolve(podOf(t, "containers: [{env: [{name: A, valueFrom: {"+source+"}}]}]"))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %s", source, err, want)
		}
	}
}

func TestCPULimitIsAQuotaThatTheKernelTakes(t *testing.T) {
	for cpu, want := range map[string]engine.Resources{
		"300m": {CPUShares: 307, CPUQuota: 30_000}, "1m": {CPUShares: 2, CPUQuota: 1000},
		"1000": {CPUShares: 262144, CPUQuota: 100_000_000}, "0": {CPUShares: 2},
	} {
		list := corev1.ResourceList{"cpu": resource.MustParse(cpu)}
		if got := Resources(corev1.ResourceRequirements{Requests: list, Limits: list}); got != want {
			t.Errorf("%s gave %+v, want %+v", cpu, got, want)
		}
	}
}

func TestUser(t *testing.T) {
	for _, tc := range []struct{ context, image, want string }{
		{"", "www:www", ""},
		{"runAsUser: 1000", "www:www", "1000"},
		{"runAsGroup: 5", "www:www", "www:5"},
		{"runAsGroup: 5", "", "0:5"},
		{"runAsNonRoot: true", "1000:0", ""},
		{"runAsNonRoot: true, runAsUser: 7", "", "7"},
		{"runAsNonRoot: true", "", "error"},
		{"runAsNonRoot: true", "00", "error"},
		{"runAsNonRoot: true", "www", "error"},
		{"runAsNonRoot: true", "4294967296", "error"},
		{"runAsNonRoot: true, runAsUser: 0", "1000", "error"},
		{"appArmorProfile: {type: Localhost, localhostProfile: unconfined}", "", "error"},
		{"seccompProfile: {type: Localhost, localhostProfile: ../x}", "", "error"},
	} {
		pod := podOf(t, "{securityContext: {"+tc.context+"}, containers: [{}]}")
		got, err := Security(pod, &pod.Spec.Containers[0], tc.image, fstest.MapFS{"x": {}})
		if err != nil {
			got.User = "error"
		}
		if got.User != tc.want {
			t.Errorf("%s with image user %q: got %q (%v), want %q", tc.context, tc.image, got.User, err, tc.want)
		}
	}
}

func TestDNSPolicies(t *testing.T) {
	const (
		inCluster = "search shop.svc.cluster.local svc.cluster.local cluster.local lan\nnameserver 10.96.0.10\noptions ndots:5\n"
		asHost    = "search lan\nnameserver 192.0.2.1\noptions edns0\n"
	)
	network := cluster.Network{ServiceCIDR: netip.MustParsePrefix("10.96.0.0/16"), Domain: "cluster.local"}
	for spec, want := range map[string]string{
		"{dnsPolicy: ClusterFirst}":                               inCluster,
		"{dnsPolicy: ClusterFirst, hostNetwork: true}":            asHost,
		"{dnsPolicy: ClusterFirstWithHostNet, hostNetwork: true}": inCluster,
		"{dnsPolicy: Default}":                                    asHost,
		`{dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.9], options: [{name: "a\nnameserver x"}]}}`: "nameserver 192.0.2.9\noptions anameserverx\n",
		`{dnsConfig: {searches: [lan], options: [{name: ndots, value: "2"}]}}`:                           strings.Replace(inCluster, "ndots:5", "ndots:2", 1),
	} {
		host := Resolver{[]string{"192.0.2.1"}, []string{"lan"}, []string{"edns0"}}
		if got := DNS(podOf(t, spec), network, host).String(); got != want {
			t.Errorf("%s:\n%swant:\n%s", spec, got, want)
		}
	}
}

func TestHostnames(t *testing.T) {
	pod := podOf(t, "{hostname: db, subdomain: set, setHostnameAsFQDN: true, hostAliases: [{ip: 192.0.2.1, hostnames: [a, b]}]}")
	const full = "db.set.shop.svc.cluster.local"
	if got, err := Hostname(pod, "cluster.local"); got != full {
		t.Errorf("got %q and %v, want %s", got, err, full)
	}
	if _, err := Hostname(pod, strings.Repeat("x", 60)); err == nil {
		t.Error("a host name too long for the kernel was accepted")
	}
	hosts := Hosts(pod, "cluster.local", netip.MustParseAddr("10.0.0.2"), "")
	if !strings.Contains(hosts, "10.0.0.2\t"+full+"\tdb\n") || !strings.Contains(hosts, "192.0.2.1\ta\tb\n") {
		t.Errorf("hosts lacks the pod or its aliases:\n%s", hosts)
	}
}
