package wherrytest_test

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

type listed struct {
	ImportPath, Dir, Export string
	GoFiles                 []string
}

// list returns the package and all that it links, each after its own imports.
func list(t *testing.T, goos string, flags ...string) (packages []listed) {
	cmd := exec.Command("go", append(append([]string{"list", "-deps", "-json=ImportPath,Dir,Export,GoFiles"}, flags...), ".")...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "GOOS="+goos), os.Stderr
	out, err := cmd.Output()
	must(t, err)
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p listed
		must(t, decoder.Decode(&p))
		packages = append(packages, p)
	}
	return packages
}

func TestLinksNothingOfNodesOrClouds(t *testing.T) {
	for _, p := range list(t, "linux") {
		for _, banned := range []string{
			"wherry.dev/wherry/nodeagent", "wherry.dev/wherry/cloud", "wherry.dev/wherry/cmd", "github.com/docker/", "github.com/moby/moby", "github.com/compose-spec/",
			"github.com/vishvananda/", "github.com/google/nftables", "github.com/aws/", "github.com/Azure/", "cloud.google.com/", "k8s.io/kubectl",
		} {
			if strings.HasPrefix(p.ImportPath, banned) {
				t.Errorf("it links %s", p.ImportPath)
			}
		}
	}
}

type importerFunc func(string) (*types.Package, error)

func (f importerFunc) Import(path string) (*types.Package, error) { return f(path) }

// Building every library for macOS takes minutes. So only Wherry's own packages are checked, against the system calls
// of macOS and this system's build of all else.
func TestOwnPackagesAreFitForMacOS(t *testing.T) {
	exports := map[string]string{}
	for _, p := range list(t, runtime.GOOS, "-export") {
		exports[p.ImportPath] = p.Export
	}
	files := token.NewFileSet()
	built := importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	checked := map[string]*types.Package{}
	imports := importerFunc(func(path string) (*types.Package, error) {
		if p := checked[path]; p != nil {
			return p, nil
		}
		return built.Import(path)
	})
	for _, p := range list(t, "darwin") {
		own := strings.HasPrefix(p.ImportPath, "wherry.dev/") && !strings.HasSuffix(p.ImportPath, "/generated")
		if !own && p.ImportPath != "syscall" && p.ImportPath != "golang.org/x/sys/unix" {
			continue
		}
		var parsed []*ast.File
		for _, name := range p.GoFiles {
			file, err := parser.ParseFile(files, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
			must(t, err)
			parsed = append(parsed, file)
		}
		config := types.Config{Importer: imports, IgnoreFuncBodies: !own, Error: func(err error) {
			if own {
				t.Error(err)
			}
		}}
		checked[p.ImportPath], _ = config.Check(p.ImportPath, files, parsed, nil)
	}
	if checked["wherry.dev/wherry/controlplane"] == nil {
		t.Error("the control plane was not checked")
	}
}
