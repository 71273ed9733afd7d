package controllers_test

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
	"wherry.dev/wherry/config"
	"wherry.dev/wherry/internal/crd"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/member"
	"wherry.dev/wherry/wherrytest"
)

// A world is a real control plane, and a provider whose machines really join it with the token in their user data.
type world struct {
	client.Client
	t               *testing.T
	config, account *rest.Config
	stop            func()

	mu        sync.Mutex
	instances map[string]cloud.Instance
	made      int
	// silent fails every lookup.
	silent bool
	// slow leaves new nodes not ready, and failing has new machines never start.
	slow, failing bool
	// ensured counts the calls of Ensure.
	ensured int
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	w := &world{t: t, config: wherrytest.Start(t), instances: map[string]cloud.Instance{}}
	scheme := runtime.NewScheme()
	cloudtest.Must(t, errors.Join(clientscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)))
	var err error
	w.Client, err = client.New(w.config, client.Options{Scheme: scheme})
	cloudtest.Must(t, err)
	w.account = cloudtest.Account(t, w.config)
	cloudtest.Await(t, "<nil>", func() string { return fmt.Sprint(crd.Define(t.Context(), w.account, config.Machines)) })
	w.start()
	cloudtest.Await(t, "<nil>", func() string { return fmt.Sprint(w.List(t.Context(), &v1alpha1.MachinePoolList{})) })
	return w
}

func (w *world) start() {
	w.stop = cloudtest.Run(w.t, w.account, cloud.Providers{"libvirt": provider{w}})
}

func (w *world) change(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

type provider struct{ w *world }

func (p provider) Get(_ context.Context, id string) (instance cloud.Instance, err error) {
	p.w.change(func() {
		if instance = p.w.instances[id]; p.w.silent {
			err = errors.New("no answer")
		} else if instance.ProviderID == "" {
			err = cloud.ErrGone
		}
	})
	return instance, err
}

func (p provider) List(context.Context) (all []cloud.Instance, _ error) {
	p.w.change(func() { all = slices.Collect(maps.Values(p.w.instances)) })
	return all, nil
}

func (p provider) Delete(_ context.Context, m cloud.Machine) error {
	p.w.change(func() { delete(p.w.instances, "libvirt:///"+string(m.UID)) })
	return nil
}

// Ensure loses its first answer.
func (p provider) Ensure(ctx context.Context, m cloud.Machine) (instance cloud.Instance, err error) {
	id := "libvirt:///" + string(m.UID)
	p.w.change(func() {
		p.w.ensured++
		if instance = p.w.instances[id]; p.w.failing {
			err = cloud.ErrFailed
		} else if instance.ProviderID == "" {
			p.w.made++
			p.w.instances[id] = cloud.Instance{ProviderID: id, Zone: "z", Addresses: []corev1.NodeAddress{{Type: corev1.NodeExternalIP, Address: "203.0.113.1"}}}
			err = errors.Join(errors.New("the answer was lost"), p.w.boot(context.WithoutCancel(ctx), m))
		}
	})
	return instance, err
}

func (w *world) boot(ctx context.Context, m cloud.Machine) error {
	userData, err := m.UserData()
	var parsed struct {
		Files []struct{ Path, Content string } `json:"write_files"`
	}
	if err := errors.Join(err, yaml.Unmarshal(userData, &parsed)); err != nil {
		return err
	}
	files := map[string][]byte{}
	for _, file := range parsed.Files {
		files[path.Base(file.Path)], _ = base64.StdEncoding.DecodeString(file.Content)
	}
	var config struct{ NodeName, Token string }
	if err := json.Unmarshal(files["config.json"], &config); err != nil || config.Token == "" {
		return err
	}
	server, _ := url.Parse(string(files["server"]))
	dir, err := datadir.Open(w.t.TempDir())
	if err != nil {
		return err
	}
	defer dir.Close()
	host, err := member.Load(dir, server, config.NodeName, config.Token)
	if err == nil {
		err = host.Join(ctx)
	}
	if w.slow {
		return err
	}
	return errors.Join(err, w.setReady(ctx, config.NodeName, "True"))
}

func (w *world) setReady(ctx context.Context, name, status string) error {
	node := &corev1.Node{}
	node.Name = name
	return w.Status().Patch(ctx, node, client.RawPatch(types.MergePatchType, fmt.Appendf(nil,
		`{"status": {"allocatable": {"cpu": "2", "pods": "9"}, "conditions": [{"type": "Ready", "status": %q}]}}`, status)))
}

func (w *world) tryApply(manifest string) error {
	var object unstructured.Unstructured
	cloudtest.Must(w.t, yaml.Unmarshal([]byte(manifest), &object))
	return w.Apply(w.t.Context(), client.ApplyConfigurationFromUnstructured(&object), client.FieldOwner("test"), client.ForceOwnership)
}

func (w *world) apply(format string, args ...any) {
	w.t.Helper()
	cloudtest.Must(w.t, w.tryApply(fmt.Sprintf(format, args...)))
}

// spec is that of a machine, with more fields.
func (w *world) spec(more string) string {
	return fmt.Sprintf(`{%s joinURL: %q, binary: {url: "http://127.0.0.1:1/wherry", sha256: "%064d"}, libvirt: {baseImage: base}}`, more, w.config.Host, 0)
}

func (w *world) pool(fields, template string) {
	w.t.Helper()
	w.apply(`{apiVersion: wherry.dev/v1alpha1, kind: MachinePool, metadata: {name: pool}, spec: {%s, template: %s}}`, fields, w.spec(template))
}

func (w *world) machines() []v1alpha1.Machine {
	var list v1alpha1.MachineList
	cloudtest.Must(w.t, w.List(w.t.Context(), &list))
	return list.Items
}

// await waits for the sorted phases of the machines, each with its label "v", and for the numbers of nodes and instances.
func (w *world) await(phases string, nodes, instances int) {
	w.t.Helper()
	var messages string
	defer func() {
		if w.t.Failed() {
			w.t.Log(messages)
		}
	}()
	cloudtest.Await(w.t, fmt.Sprint(phases, "; ", nodes, instances), func() (got string) {
		var words []string
		messages = ""
		for _, m := range w.machines() {
			words, messages = append(words, string(m.Status.Phase)+m.Spec.Labels["v"]), messages+fmt.Sprintln(m.Name, m.Status.Conditions)
		}
		var list corev1.NodeList
		cloudtest.Must(w.t, w.List(w.t.Context(), &list))
		w.change(func() {
			got = fmt.Sprint(strings.Join(slices.Sorted(slices.Values(words)), " "), "; ", len(list.Items), len(w.instances))
		})
		return got
	})
}

func (w *world) awaitMessage(name, want string) {
	w.t.Helper()
	cloudtest.Await(w.t, want, func() string {
		var m v1alpha1.Machine
		if cloudtest.Must(w.t, w.Get(w.t.Context(), client.ObjectKey{Name: name}, &m)); strings.Contains(fmt.Sprint(m.Status.Conditions), want) {
			return want
		}
		return fmt.Sprint(m.Status.Conditions)
	})
}
