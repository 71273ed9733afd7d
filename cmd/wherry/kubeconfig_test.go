package main

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

func TestTheContextJoinsTheUsersOwn(t *testing.T) {
	const own = `{apiVersion: v1, kind: Config, current-context: work,
  contexts: [{name: work, context: {cluster: work}}, {name: wherry, context: {namespace: chosen}}],
  clusters: [{name: work, cluster: {server: "https://work.example", certificate-authority: ca.crt}}]}`
	dir := t.TempDir()
	target, link := filepath.Join(dir, "target"), filepath.Join(dir, "config")
	if err := errors.Join(os.WriteFile(target, []byte(own), 0o644), os.Symlink(target, link)); err != nil {
		t.Fatal(err)
	}
	current, addErr := kubeconfigFile{link, -1, -1}.add(&rest.Config{Host: "https://wherry.example"})
	got, loadErr := clientcmd.LoadFromFile(target)
	info, statErr := os.Stat(target)
	if err := errors.Join(addErr, loadErr, statErr); err != nil {
		t.Fatal(err)
	}
	if current || got.CurrentContext != "work" || got.Clusters["work"].CertificateAuthority != "ca.crt" || got.Contexts["wherry"].Namespace != "chosen" {
		t.Errorf("the user's settings changed: %+v", got)
	}
	if got.Clusters["wherry"].Server != "https://wherry.example" || info.Mode() != 0o600 {
		t.Errorf("the file has mode %v and the cluster %v", info.Mode(), got.Clusters["wherry"])
	}
}

func TestAFirstKubeconfigMakesTheContextCurrent(t *testing.T) {
	if current, err := (kubeconfigFile{filepath.Join(t.TempDir(), ".kube", "config"), -1, -1}).add(&rest.Config{}); !current || err != nil {
		t.Errorf("got %t, %v", current, err)
	}
}

func TestAKubeconfigThatCannotBeReadIsLeftAlone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config")
	if err := os.WriteFile(path, []byte("contexts: ["), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := kubeconfigFile{path, -1, -1}.add(&rest.Config{})
	if content, _ := os.ReadFile(path); err == nil || string(content) != "contexts: [" {
		t.Errorf("got %v, and the file holds %q", err, content)
	}
}
