package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/moby/moby/api/types/container"

	"wherry.dev/wherry/nodeagent/engine"
)

// A daemon plays versions of Docker that are not at hand. The end-to-end tests use the real one.
type daemon struct {
	versions atomic.Pointer[[2]string]
	created  atomic.Pointer[container.CreateRequest]
	host     string
	// starting is called while an exec awaits its answer.
	starting atomic.Pointer[context.CancelFunc]
	// execSought is set if an exec was looked up once it had started.
	execStarted, execSought atomic.Bool
}

func startDaemon(t *testing.T, oldest, newest string) *daemon {
	socket := filepath.Join(t.TempDir(), "s")
	l, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	d := &daemon{host: "unix://" + socket}
	d.versions.Store(&[2]string{oldest, newest})
	server := &httptest.Server{Listener: l, Config: &http.Server{Handler: d}}
	server.Start()
	t.Cleanup(server.Close)
	return d
}

func (d *daemon) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	versions := d.versions.Load()
	w.Header().Set("Api-Version", versions[1])
	switch version, path, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/v"), "/"); {
	case r.URL.Path == "/_ping":
	case version < versions[0] || version > versions[1]:
		http.Error(w, "client version "+version+" is not supported", http.StatusBadRequest)
	case path == "containers/json":
		fmt.Fprint(w, "[]")
	case path == "containers/create":
		var request container.CreateRequest
		_ = json.NewDecoder(r.Body).Decode(&request)
		d.created.Store(&request)
		fmt.Fprint(w, `{"Id": "1", "Warnings": ["no swap limit"]}`)
	case path == "containers/ranged/json": // As with Docker 20.10.
		fmt.Fprint(w, `{"Id": "ranged", "SizeRw": 7, "State": {"Running": true}, "Config": {"ExposedPorts": {"8000-8010/tcp": {}}}}`)
	case path == "containers/gone/json":
		http.Error(w, `{"message": "No such container: gone"}`, http.StatusNotFound)
	case path == "containers/broken/json":
		http.Error(w, "not JSON", http.StatusInternalServerError)
	case path == "containers/slow/exec":
		fmt.Fprint(w, `{"Id": "slow"}`)
	case path == "exec/slow/start":
		(*d.starting.Load())()
		time.Sleep(50 * time.Millisecond) // A client that hangs up has done so by then.
		d.execStarted.Store(true)
		w.WriteHeader(http.StatusSwitchingProtocols)
	case path == "exec/slow/json":
		d.execSought.Store(d.execStarted.Load())
		fmt.Fprint(w, "{}")
	case strings.HasPrefix(path, "images/"): // As with containerd's store. An image's id lists its origins.
		id, identity := strings.Split(path, "/")[1], map[string][]struct{}{}
		if version >= "1.53" {
			for origin := range strings.SplitSeq(id, "-") {
				identity[origin] = []struct{}{{}}
			}
		}
		_ = json.NewEncoder(w).Encode(map[string]any{"Id": id, "RepoDigests": []string{"app@sha256:1"}, "Identity": identity})
	case path == "events": // Since API 1.52 an event has no status, id or from.
		fmt.Fprintf(w, `{"Type": "container", "Action": "die", "Actor": {"Attributes": {%q: "uid"}}}`, podUIDLabel)
	}
}

func TestDockerMayBeReplacedUnderTheAgent(t *testing.T) {
	d := startDaemon(t, "1.12", "1.41")
	e, err := Connect(t.Context(), Options{Host: d.host})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	for _, versions := range [][2]string{{"1.12", "1.41"}, {"1.44", "1.52"}, {"1.24", "1.45"}, {"1.44", "1.99"}, {"1.12", "1.41"}} {
		d.versions.Store(&versions)
		events, failed := e.Subscribe(t.Context())
		select {
		case pod := <-events:
			if pod != "uid" {
				t.Errorf("API %v: an event for pod %q, want uid", versions, pod)
			}
		case err := <-failed:
			t.Errorf("API %v: %v", versions, err)
		}
		if _, err := e.List(t.Context(), ""); err != nil {
			t.Errorf("API %v: %v", versions, err)
		}
	}
}

func TestConnectSaysWhatToDo(t *testing.T) {
	for host, want := range map[string]string{
		"unix://" + filepath.Join(t.TempDir(), "none"): "install and start it",
		startDaemon(t, "1.12", "1.40").host:            "upgrade it",
		startDaemon(t, "1.12", "1.39").host:            "upgrade it",
		"tcp://127.0.0.1:1":                            "name a unix:// socket",
	} {
		if _, err := Connect(t.Context(), Options{Host: host}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", host, err, want)
		}
	}
}

func TestCreateAvoidsDockersOwnDefaults(t *testing.T) {
	d := startDaemon(t, "1.44", "1.52")
	e, err := Connect(t.Context(), Options{Host: d.host})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	_, warnings, err := e.Create(t.Context(), engine.Spec{
		ImageID:   "sha256:1",
		Command:   []string{},
		Resources: engine.Resources{MemoryBytes: 1},
		Mounts:    []engine.Mount{{ReadOnly: true}, {ReadOnly: true, RecursiveReadOnly: true}},
	})
	if err != nil {
		t.Fatal(err)
	}
	got := d.created.Load()
	plain, recursive := got.HostConfig.Mounts[0].BindOptions, got.HostConfig.Mounts[1].BindOptions
	for what, holds := range map[string]bool{
		"warnings are passed on":                  len(warnings) == 1,
		"an empty command keeps the entrypoint":   got.Entrypoint == nil,
		"read-only is not recursive":              plain.ReadOnlyNonRecursive && !plain.ReadOnlyForceRecursive,
		"recursive read-only is forced":           recursive.ReadOnlyForceRecursive && !recursive.ReadOnlyNonRecursive,
		"no propagation is named":                 plain.Propagation == "",
		"a tiny memory limit is one Docker takes": got.HostConfig.Memory == leastMemory,
		"there is no swap":                        got.HostConfig.MemorySwap == got.HostConfig.Memory,
		"the limit on open files is explicit":     got.HostConfig.Ulimits[0].Soft >= 1024,
		"logs are bounded":                        got.HostConfig.LogConfig.Config["max-size"] != "",
	} {
		if !holds {
			t.Errorf("not so: %s", what)
		}
	}
}

func connect(t *testing.T, d *daemon) *Engine {
	e, err := Connect(t.Context(), Options{Host: d.host})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { e.Close() })
	return e
}

func TestOldDockerIsNotAskedForRecursiveReadOnly(t *testing.T) {
	d := startDaemon(t, "1.12", "1.43")
	_, _, err := connect(t, d).Create(t.Context(), engine.Spec{
		ImageID: "sha256:1", Mounts: []engine.Mount{{ReadOnly: true, RecursiveReadOnly: true}},
	})
	if err == nil || d.created.Load() != nil {
		t.Errorf("got %v, want a refusal and no container", err)
	}
}

func TestAnImageMayExposeARangeOfPorts(t *testing.T) {
	e := connect(t, startDaemon(t, "1.12", "1.41"))
	if c, err := e.Inspect(t.Context(), "ranged"); err != nil || c.ID != "ranged" || c.State != engine.Running {
		t.Errorf("got %+v and %v, want a running container", c, err)
	}
	if size, err := e.WrittenBytes(t.Context(), "ranged"); err != nil || size != 7 {
		t.Errorf("got %d bytes and %v, want 7", size, err)
	}
}

func TestInspectTellsGoneFromUnknown(t *testing.T) {
	e := connect(t, startDaemon(t, "1.12", "1.41"))
	if _, err := e.Inspect(t.Context(), "gone"); !errors.Is(err, engine.ErrNotFound) || err.Error() != "No such container: gone" {
		t.Errorf("a missing container: got %v", err)
	}
	if _, err := e.Inspect(t.Context(), "broken"); err == nil || errors.Is(err, engine.ErrNotFound) {
		t.Errorf("a failing Docker: got %v", err)
	}
}

func TestAnExecCancelledAsItStartsIsStillKilled(t *testing.T) {
	d := startDaemon(t, "1.12", "1.41")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	d.starting.Store(&cancel)
	err := connect(t, d).Exec(ctx, "slow", engine.Command{KillOnCancel: true})
	if !errors.Is(err, context.Canceled) || !d.execSought.Load() {
		t.Errorf("got %v, and the process was sought: %v", err, d.execSought.Load())
	}
}

func TestOnlyOurContainersAreOurs(t *testing.T) {
	meta := engine.Meta{PodUID: "uid", Namespace: "ns", Pod: "web", Name: "app", Attempt: 2, Crashes: 1, Sandbox: "s", Image: "i", ImageID: "sha256:1"}
	labels := new(Engine).labels(meta)
	if diff := cmp.Diff(meta, metaOf(labels)); diff != "" {
		t.Errorf("labels read back (-want +got):\n%s", diff)
	}
	for name, tc := range map[string]struct {
		name, image string
		want        bool
	}{
		"as made":                    {nameOf(meta), "sha256:1", true},
		"renamed":                    {"mine", "sha256:1", true},
		"run from a committed image": {"mine", "sha256:2", false},
	} {
		if got := isOurs(container.Summary{Labels: labels, Names: []string{"/" + tc.name}, ImageID: tc.image}); got != tc.want {
			t.Errorf("%s: ours is %v", name, got)
		}
	}
	if _, ok := podOf(map[string]string{podUIDLabel: "../../etc"}); ok {
		t.Error("a path passed for a pod's UID")
	}
}

func TestPullFailsInsideASuccessfulReply(t *testing.T) {
	var done, total int64
	err := readProgress(strings.NewReader(`
		{"status": "Downloading", "id": "a", "progressDetail": {"current": 1, "total": 10}}
		{"status": "Downloading", "id": "b", "progressDetail": {"current": 2, "total": 20}}
		{"status": "Downloading", "id": "a", "progressDetail": {"current": 5, "total": 10}}
		{"errorDetail": {"message": "unexpected EOF"}}`), func(d, t int64) { done, total = d, t })
	if err == nil || err.Error() != "unexpected EOF" || done != 7 || total != 30 {
		t.Errorf("got %d of %d and %v, want 7 of 30 and the daemon's error", done, total, err)
	}
}

func TestInContainerdsStoreOnlyDockersWordMakesAnImageBuilt(t *testing.T) {
	for _, tc := range []struct {
		api, origins string
		built        bool
	}{{"1.53", "Build", true}, {"1.53", "Pull", false}, {"1.53", "Build-Pull", false}, {"1.53", "Unknown", false}, {"1.52", "Build", false}} {
		e, err := Connect(t.Context(), Options{Host: startDaemon(t, "1.44", tc.api).host})
		if err != nil {
			t.Fatal(err)
		}
		if _, err := e.BuiltImage(t.Context(), tc.origins); tc.built && err != nil || !tc.built && !errors.Is(err, engine.ErrNotFound) {
			t.Errorf("%+v: got %v", tc, err)
		}
		e.Close()
	}
}
