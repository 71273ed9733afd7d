package version

import (
	"os"
	"strings"
	"testing"
)

func TestKubernetesIsTheVersionOfTheLinkedTypes(t *testing.T) {
	module, err := os.ReadFile("../../go.mod")
	if want := "k8s.io/api v0" + strings.TrimPrefix(Kubernetes, "1"); err != nil || !strings.Contains(string(module), want) {
		t.Errorf("go.mod does not require %q (%v)", want, err)
	}
}
