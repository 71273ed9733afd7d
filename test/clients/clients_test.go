// Package clients runs the examples of docs/clients.md.
package clients

import (
	"context"
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	ctrl "sigs.k8s.io/controller-runtime"

	"wherry.dev/wherry/wherrytest"
)

func TestMain(m *testing.M) {
	ctrl.SetLogger(logr.Discard())
	cluster, err := wherrytest.New(context.Background(), wherrytest.WithNodes(1))
	if err != nil {
		log.Fatal(err)
	}
	dir, err := os.MkdirTemp("", "wherry-clients-")
	if err == nil {
		path, admin := filepath.Join(dir, "kubeconfig"), cluster.Config
		err = errors.Join(os.Setenv("KUBECONFIG", path), clientcmd.WriteToFile(api.Config{
			CurrentContext: "wherry",
			Contexts:       map[string]*api.Context{"wherry": {Cluster: "wherry", AuthInfo: "wherry"}},
			Clusters:       map[string]*api.Cluster{"wherry": {Server: admin.Host, CertificateAuthorityData: admin.CAData}},
			AuthInfos:      map[string]*api.AuthInfo{"wherry": {ClientCertificateData: admin.CertData, ClientKeyData: admin.KeyData}},
		}, path))
	}
	if err == nil {
		m.Run()
	}
	if err := errors.Join(err, cluster.Stop(), os.RemoveAll(dir)); err != nil {
		log.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// blocks returns the page's examples in one language.
func blocks(t *testing.T, language string) (examples []string) {
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(read(t, "../../docs/clients.md"), -1) {
		examples = append(examples, match[1])
	}
	if len(examples) == 0 {
		t.Fatalf("the page has no example in %s", language)
	}
	return examples
}

func TestThePageShowsTheGoThatRuns(t *testing.T) {
	for _, example := range blocks(t, "go") {
		if !strings.Contains(read(t, "examples_test.go"), example) {
			t.Errorf("examples_test.go lacks:\n%s", example)
		}
	}
}

func TestPython(t *testing.T) {
	const python = "/usr/bin/python3"
	if err := exec.Command(python, "-c", "import kubernetes").Run(); err != nil {
		t.Skipf("this needs Debian's package python3-kubernetes: %v", err)
	}
	out, err := exec.CommandContext(t.Context(), python, "-W", "ignore", "-c", blocks(t, "python")[0]).CombinedOutput()
	if err != nil || string(out) != "node-1\n" {
		t.Errorf("got %q, %v", out, err)
	}
}
