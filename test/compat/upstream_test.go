//go:build upstream

package compat

import (
	stdcmp "cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"wherry.dev/wherry/test/lab"
	"wherry.dev/wherry/test/upstream"
	"wherry.dev/wherry/wherrytest"
)

var (
	corpus = flag.String("corpus", "", "folder of manifests")
	seed   = flag.Uint64("seed", 1, "chooses the variants of the corpus")
)

func TestAgainstUpstream(t *testing.T) {
	l, err := lab.Up(t.Context(), filepath.Join(t.TempDir(), "lab"), 1)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Down() })
	host := l.Hosts[0]
	for _, step := range []func(context.Context, *lab.Host) error{upstream.Prepare, upstream.Start} {
		if err := step(t.Context(), host); err != nil {
			t.Fatal(err)
		}
	}
	config, err := host.Kubeconfig()
	if err != nil {
		t.Fatal(err)
	}
	theirs, ours := connect(config), connect(wherrytest.Start(t))

	t.Run("corpus", func(t *testing.T) { compareCorpus(t, theirs, ours) })
	t.Run("seeds", func(t *testing.T) { compareSeeds(t, theirs, ours) })
	t.Run("discovery", func(t *testing.T) { compareDiscovery(t, theirs, ours) })
	t.Run("access", func(t *testing.T) { compareAccess(t, theirs, ours) })
}

// A tally judges trials, and counts them.
type tally struct {
	t                       *testing.T
	total, accepted, listed int
}

func (c *tally) report() {
	c.t.Logf("%d requests, of which upstream accepted %d; %d differ as listed", c.total, c.accepted, c.listed)
	if c.total == 0 {
		c.t.Error("nothing was compared")
	}
}

func (c *tally) judge(tried trial) {
	theirs, ours := tried.outcomes[0], tried.outcomes[1]
	if c.total++; theirs.err == nil {
		c.accepted++
	}
	var problem string
	switch blamed := theirs.fields(); {
	case theirs.verdict() != ours.verdict():
		problem = fmt.Sprintf("verdict\n  upstream: %.300v\n  wherry:   %.300v", theirs.err, ours.err)
	case len(blamed) > 0 && !slices.ContainsFunc(ours.fields(), func(path string) bool { return slices.Contains(blamed, path) }):
		problem = fmt.Sprintf("field paths\n  upstream: %v\n  wherry:   %v", blamed, ours.fields())
	case theirs.err == nil:
		if diff := cmp.Diff(leaves(theirs.stored), leaves(ours.stored)); diff != "" {
			problem = "stored object (-upstream +wherry)\n" + strings.Join(changedLine.FindAllString(diff, 8), "\n")
		}
	}
	if problem != "" && isListed(tried.name, problem) {
		c.listed++
	} else if problem != "" {
		c.t.Errorf("%s: %s", tried.name, problem)
	}
}

var (
	changedLine = regexp.MustCompile(`(?m)^[-+].{0,220}`)
	// chosen matches the paths whose values a server picks, and which are compared only by presence.
	chosen = regexp.MustCompile(`(\.uid|[tT]imestamp|TransitionTime|clusterIPs?(\[0])?|[nN]odePort|controller-uid|^\.spec\.username)$`)
	// ignored matches what depends on the caller, on controllers, or on wording.
	ignored   = regexp.MustCompile(`^\.(metadata\.(managedFields|resourceVersion|annotations\.autoscaling\.wherry\.dev/v2-fields)|spec\.(groups|extra)|status\.conditions\[\d]\.message)`)
	generated = regexp.MustCompile(`kube-api-access-\w{5}`)
)

// leaves flattens an object to its paths and values.
func leaves(obj *object) map[string]string {
	flat := map[string]string{}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			for key, item := range value {
				walk(path+"."+key, item)
			}
			if len(value) == 0 && !ignored.MatchString(path) {
				flat[path] = "{}"
			}
		case []any:
			for i, item := range value {
				walk(fmt.Sprintf("%s[%d]", path, i), item)
			}
		default:
			if chosen.MatchString(path) && value != "None" {
				value = "chosen"
			}
			if !ignored.MatchString(path) {
				flat[path] = generated.ReplaceAllString(fmt.Sprint(value), "generated")
			}
		}
	}
	if obj.GetGenerateName() != "" {
		obj.SetName("generated")
	}
	walk("", obj.Object)
	return flat
}

func compareCorpus(t *testing.T, theirs, ours *cluster) {
	const variantsEach = 6
	manifests, variants := &tally{t: t}, &tally{t: t}
	random := rand.New(rand.NewPCG(*seed, 0))
	err := filepath.WalkDir(*corpus, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(path)) {
			return err
		}
		// A template is not YAML, and so never reaches a server.
		objects, _ := readObjects(path)
		for _, obj := range objects {
			for _, c := range []*cluster{theirs, ours} {
				c.ensureNamespace(t, stdcmp.Or(obj.GetNamespace(), seedNamespace))
			}
			try := func(name string, obj *object) trial {
				return trial{"create " + label(obj) + " " + name, []outcome{theirs.tryCreate(t.Context(), obj), ours.tryCreate(t.Context(), obj)}}
			}
			manifests.judge(try("from "+path, obj))
			if obj.GetKind() == "CustomResourceDefinition" {
				// Both servers judge these with the same library, and they are large.
				continue
			}
			all := variantsOf(obj)
			for range variantsEach {
				v := all[random.IntN(len(all))]
				variants.judge(try(v.name+" from "+path, v.obj))
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	manifests.report()
	variants.report()
}

// compareSeeds also records upstream's verdicts, for the test that runs without it.
func compareSeeds(t *testing.T, theirs, ours *cluster) {
	count := &tally{t: t}
	recorded := verdicts{}
	trySeeds(t, func(tried trial) {
		recorded.add(tried.name, tried.outcomes[0].verdict())
		if tried.outcomes[0].err == nil && tried.outcomes[1].err == nil && strings.HasPrefix(tried.name, "update") {
			for _, o := range tried.outcomes {
				forgetControllers(o.stored)
			}
		}
		count.judge(tried)
	}, theirs, ours)
	count.report()
	if err := os.WriteFile(verdictsFile, recorded.encode(), 0o644); err != nil {
		t.Error(err)
	}
}

// forgetControllers removes what controllers may or may not have written yet to an object that exists.
func forgetControllers(obj *object) {
	delete(obj.Object, "status")
	switch obj.GetKind() {
	case "Deployment":
		obj.SetAnnotations(nil)
		obj.SetGeneration(0)
	case "Node":
		obj.SetAnnotations(nil)
		unstructured.RemoveNestedField(obj.Object, "spec", "taints")
	}
}

// fields returns the paths that a refusal blames.
func (o outcome) fields() []string {
	var paths []string
	if status, ok := errors.AsType[*apierrors.StatusError](o.err); ok && status.ErrStatus.Details != nil {
		for _, cause := range status.ErrStatus.Details.Causes {
			paths = append(paths, cause.Field)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

func (v verdicts) add(name, verdict string) {
	if field, change := splitTrial(name); verdict != "accepted" {
		v[field] = append(v[field], change+":"+verdict)
	}
}

func (v verdicts) encode() []byte {
	text := []byte("# What upstream Kubernetes 1.34 refused. Written by make compat.\n")
	for _, field := range slices.Sorted(maps.Keys(v)) {
		text = fmt.Appendf(text, "%s\t%s\n", field, strings.Join(v[field], " "))
	}
	return text
}
