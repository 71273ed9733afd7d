package compat

import (
	"errors"
	"flag"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"wherry.dev/wherry/cmd/wherry/compose"
	"wherry.dev/wherry/wherrytest"
)

var composeCorpus = flag.String("compose-corpus", "../../../shared/corpus/awesome-compose", "a clone of github.com/docker/awesome-compose")

// refusedStacks holds the keys for which a stack of the corpus is refused. Every other must be accepted.
var refusedStacks = map[string][]string{
	"pihole-cloudflared-DoH": {"networks.dns-net.ipam", "services.cloudflared.networks.dns-net.ipv4_address"},
	"wasmedge-kafka-mysql":   {"services.etl.platform", "services.etl.runtime"},
	"wasmedge-mysql-nginx":   {"services.backend.platform", "services.backend.runtime"},
}

func TestComposeCorpusIsAcceptedOrRefusedByName(t *testing.T) {
	files, _ := filepath.Glob(filepath.Join(*composeCorpus, "*", "compose.y*ml"))
	if len(files) == 0 {
		t.Skipf("%s has no stacks: clone github.com/docker/awesome-compose, and name it with -args -compose-corpus=FOLDER", *composeCorpus)
	}
	c := connect(wherrytest.Start(t))
	for _, file := range files {
		name := filepath.Base(filepath.Dir(file))
		t.Run(name, func(t *testing.T) {
			stack, err := convertStack(t, file)
			var keys []string
			if refusal, ok := errors.AsType[compose.Refusal](err); ok {
				for _, line := range refusal {
					key, _, _ := strings.Cut(line, ": ")
					keys = append(keys, key)
				}
			} else if err != nil {
				t.Fatal(err)
			}
			if slices.Sort(keys); !slices.Equal(keys, refusedStacks[name]) {
				t.Fatalf("got %v, want a refusal of %v", err, refusedStacks[name])
			}
			if err == nil {
				c.acceptsStack(t, stack)
			}
		})
	}
}

func convertStack(t *testing.T, file string) (*compose.Stack, error) {
	project, err := compose.Load(t.Context(), compose.Source{Files: []string{file}})
	if err != nil {
		return nil, err
	}
	// A corpus may hold only the Compose files, and none of the images is here.
	for name, secret := range project.Secrets {
		if _, err := os.Stat(secret.File); errors.Is(err, fs.ErrNotExist) {
			secret.File = file
			project.Secrets[name] = secret
		}
	}
	return compose.Convert(project, compose.ObjectName(project.Name), compose.Host{Node: "node-1", Addr: netip.MustParseAddr("192.0.2.1")})
}

// acceptsStack sends the server what convert prints.
func (c *cluster) acceptsStack(t *testing.T, stack *compose.Stack) {
	var text strings.Builder
	path := filepath.Join(t.TempDir(), "stack.yaml")
	if err := errors.Join(stack.WriteYAML(&text), os.WriteFile(path, []byte(text.String()), 0o600)); err != nil {
		t.Fatal(err)
	}
	objects, err := readObjects(path)
	if err != nil || len(objects) != len(stack.Objects())+1 {
		t.Fatalf("read %d objects back: %v", len(objects), err)
	}
	c.ensureNamespace(t, stack.Namespace)
	for _, obj := range objects[1:] {
		if got := c.tryCreate(t.Context(), obj); got.err != nil {
			t.Error(got.err)
		}
	}
}
