package controlplane

import (
	"context"
	"crypto/x509"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"wherry.dev/wherry/controlplane/etcd"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/pki"
)

// usersEtcd runs an etcd that is reached over TCP, and demands a client certificate.
func usersEtcd(t *testing.T) etcd.External {
	external, _ := replaceableEtcd(t)
	return external
}

// replaceableEtcd also returns a function that puts an empty etcd in its place.
func replaceableEtcd(t *testing.T) (etcd.External, func()) {
	dir := t.TempDir()
	root, err := pki.NewRoot("theirs")
	check(t, err)
	authority, err := pki.LoadAuthority(root)
	check(t, err)
	template := pki.Server("theirs", "127.0.0.1")
	template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageClientAuth)
	files, err := newCertificates(dir).issue("both", authority, template)
	check(t, err)
	ca := filepath.Join(dir, "ca.pem")
	check(t, os.WriteFile(ca, root.Cert, 0o600))

	config := embed.NewConfig()
	config.Dir, config.ZapLoggerBuilder = filepath.Join(dir, "data"), embed.NewZapLoggerBuilder(zap.NewNop())
	config.ListenPeerUrls, config.ListenClientUrls = nil, []url.URL{{Scheme: "https", Host: "127.0.0.1:0"}}
	config.ClientTLSInfo = transport.TLSInfo{CertFile: files.Cert, KeyFile: files.Key, TrustedCAFile: ca, ClientCertAuth: true}
	config.EnableGRPCGateway = false
	var server *embed.Etcd
	start := func() {
		server, err = embed.StartEtcd(config)
		check(t, err)
		<-server.Server.ReadyNotify()
	}
	start()
	t.Cleanup(func() { server.Close() })
	config.ListenClientUrls[0].Host = server.Clients[0].Addr().String()
	return etcd.External{Servers: []string{config.ListenClientUrls[0].String()}, CA: ca, Cert: files.Cert, Key: files.Key}, func() {
		server.Close()
		config.Dir = filepath.Join(dir, "empty")
		start()
	}
}

func TestAnEtcdThatComesBackEmptyIsNeverServed(t *testing.T) {
	opts := testOptions(t)
	var replace func()
	opts.Etcd, replace = replaceableEtcd(t)
	plane, client := startPlane(t, opts)
	replace()
	select {
	case err := <-plane.Failed():
		if !strings.Contains(err.Error(), "has lost changes") {
			t.Errorf("the server ends with %v", err)
		}
	case <-time.After(time.Minute):
		t.Error("the server goes on")
	}
	if list, err := client.CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{}); err == nil && len(list.Items) == 0 {
		t.Error("the API shows an empty cluster")
	}
}

func TestAnEtcdThatIsNotTrustedIsToldFromOneThatIsDown(t *testing.T) {
	store := usersEtcd(t)
	store.CA = ""
	if _, err := store.Dial(t.Context()); err == nil || !strings.Contains(err.Error(), "certificate") {
		t.Errorf("got %v, want a word about its certificate", err)
	}
}

func TestServersShareTheUsersEtcd(t *testing.T) {
	store := usersEtcd(t)
	server := func(name string, store etcd.External) Options {
		opts := testOptions(t)
		opts.NodeName, opts.Etcd = name, store
		return opts
	}
	refused := func(opts Options, why string) {
		t.Helper()
		opts.Listener = listen(t, "127.0.0.1:0")
		if _, err := Start(t.Context(), opts); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("got %v, want a refusal that says %q", err, why)
		}
	}
	founder := server("a", store)
	// It is only published. Everything listens on loopback.
	founder.Address = netip.MustParseAddr("192.0.2.1")
	first, client := startPlane(t, founder)
	if founder.Dir.Has(etcdFolder) {
		t.Error("it made a store of its own")
	}
	refused(server("stranger", store), "holds another cluster")

	joiner := server("b", store)
	joiner.Address, joiner.Listener = netip.MustParseAddr("127.0.0.2"), listen(t, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.2"), first.api().Port()).String())
	joiner.Join = func(ctx context.Context, self join.Server) (*join.ServerGrant, error) {
		return servers{first}.Admit(ctx, "b", self)
	}
	second, err := Start(t.Context(), joiner)
	check(t, err)
	defer second.Stop()
	config, err := second.AdminConfig()
	check(t, err)
	watch, err := kubernetes.NewForConfigOrDie(config).CoreV1().Secrets("default").Watch(t.Context(), metav1.ListOptions{})
	check(t, err)
	defer watch.Stop()
	_, err = client.CoreV1().Secrets("default").Create(t.Context(), &corev1.Secret{Name: "a", StringData: map[string]string{"a": "b"}}, metav1.CreateOptions{})
	check(t, err)
	if secret, ok := (<-watch.ResultChan()).Object.(*corev1.Secret); !ok || string(secret.Data["a"]) != "b" {
		t.Errorf("the second server shows %v", secret)
	}

	first.Stop()
	for view := second.roster.View(); view.Term.Key == ""; view = second.roster.View() {
		select {
		case <-view.Stale:
		case <-time.After(time.Minute):
			t.Fatal("the second server does not take the lead")
		}
	}
	rotating, forgetful, misled := founder, founder, founder
	rotating.RotateEncryptionKey, forgetful.Etcd, misled.Etcd = true, etcd.External{}, usersEtcd(t)
	refused(rotating, "could not read Secrets")
	refused(forgetful, "give --etcd-servers")
	refused(misled, "does not hold this cluster")
	check(t, servers{second}.Remove(t.Context(), "a"))
	refused(founder, "was removed")
}
