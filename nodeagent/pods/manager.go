// Package pods runs the pods of a node. Each has a worker, which looks at what exists, decides with a pure
// function, sets jobs going and reports the status.
//
// The truth is in the engine's labels and in the API, so an agent may be killed between any two steps: the next
// one adopts what it finds, and stopping an agent stops no pod.
package pods

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/images"
	"wherry.dev/wherry/nodeagent/network"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/refs"
)

// Network gives pods their addresses.
type Network interface {
	Attach(context.Context, network.Pod) (netip.Addr, error)
	Address(types.UID) (netip.Addr, bool)
	Detach(types.UID) error
	Prune(live []types.UID) error
}

// Node is the node's own object.
type Node interface {
	Current() *corev1.Node
	// Fetch asks the server, and falls back on Current.
	Fetch(context.Context) *corev1.Node
}

// Config is what a Manager works with.
type Config struct {
	// Dir holds a folder for each pod, and has no symbolic link in its path.
	Dir string
	// LogDir is where logs are linked, and SeccompDir where Localhost profiles are read.
	LogDir, SeccompDir string

	NodeIP   netip.Addr
	Cluster  cluster.Network
	Features podspec.Features
	Node     Node

	Client corev1client.CoreV1Interface
	// PodInformer holds the pods of this node only. The caller starts both informers, after New.
	PodInformer     coreinformers.PodInformer
	ServiceInformer coreinformers.ServiceInformer
	Objects         *refs.Cache
	Events          record.EventRecorder
	// RuntimeHandler returns the handler of a RuntimeClass.
	RuntimeHandler func(ctx context.Context, class string) (string, error)

	Containers   engine.Containers
	Streams      engine.Streams
	EngineEvents engine.EventSource
	// EngineHealth is told whether the engine answers.
	EngineHealth func(error)
	Images       *images.Store
	Builders     func(*corev1.Pod) images.Builders
	Network      Network
	// HostResolver returns the host's resolver as a pod can use it. It may return part of it with an error.
	HostResolver func(hostNetwork bool) (podspec.Resolver, error)

	Clock clock.Clock
}

// A Manager keeps a worker for each pod that the API assigns to the node or that has left traces on it.
type Manager struct {
	Config
	links  logLinks
	ledger ledger
	// lifetime is the context of Run.
	lifetime context.Context
	adopted  *promise[struct{}]

	// intake is held while a change from the API is taken in, so that pods are admitted one at a time.
	intake  sync.Mutex
	mu      sync.Mutex
	workers map[types.UID]*managed
	running sync.WaitGroup
}

// managed is a worker and what the manager knows of it.
type managed struct {
	*worker
	// departed says that the pod has left the API. returned is set if it came back, as from a backup.
	departed bool
	returned *corev1.Pod
}

// New returns a Manager, which does nothing until it is run.
func New(config Config) *Manager {
	config.PodInformer.Informer() // Asking for an informer registers it with its factory.
	config.ServiceInformer.Informer()
	return &Manager{
		Config: config, links: logLinks(config.LogDir), adopted: newPromise[struct{}](),
		ledger: ledger{held: map[types.UID]holding{}}, workers: map[types.UID]*managed{},
	}
}

// Run manages pods until the context ends. It touches nothing until it knows which pods should be here.
func (m *Manager) Run(ctx context.Context) error {
	informer := m.PodInformer.Informer()
	if !cache.WaitFor(ctx, "", informer.HasSyncedChecker(), m.ServiceInformer.Informer().HasSyncedChecker()) {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	m.lifetime = ctx
	defer func() {
		cancel()
		m.mu.Lock() // No worker is added after this.
		defer m.running.Wait()
		defer m.mu.Unlock()
	}()

	m.intake.Lock()
	changed := func(object any) {
		if last, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = last.Obj
		}
		m.intake.Lock()
		defer m.intake.Unlock()
		m.takeIn(ctx, object.(*corev1.Pod))
	}
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: changed, DeleteFunc: changed,
		UpdateFunc: func(old, next any) {
			if old.(*corev1.Pod).UID != next.(*corev1.Pod).UID {
				changed(old)
			}
			changed(next)
		},
	})
	if err == nil {
		err = m.adopt(ctx)
	}
	m.intake.Unlock()
	if err != nil {
		return err
	}
	m.adopted.keep(struct{}{}, nil)
	generator := engine.Generator{Source: m.EngineEvents, Health: m.EngineHealth, Tended: m.hasWorker, Wake: func(uid types.UID) { m.wakePod(ctx, uid) }}
	generator.Run(ctx)
	return nil
}

// adopt takes in the pods that are there at the start, and the traces of those that no longer are.
func (m *Manager) adopt(ctx context.Context) error {
	pods, err := m.PodInformer.Lister().List(labels.Everything())
	if err != nil {
		return err
	}
	// Those that already run come first, and then the oldest.
	rank := func(pod *corev1.Pod) int {
		if pod.Status.StartTime != nil {
			return 0
		}
		return 1
	}
	slices.SortFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(rank(a)-rank(b), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
	var live []types.UID
	for _, pod := range pods {
		m.takeIn(ctx, pod)
		live = append(live, pod.UID)
	}
	dirs, err := os.ReadDir(m.Dir)
	if err != nil {
		return fmt.Errorf("listing the folders of pods: %w", err)
	}
	for _, dir := range dirs {
		// Such a pod keeps its network until its worker has stopped it.
		m.wakePod(ctx, types.UID(dir.Name()))
		live = append(live, types.UID(dir.Name()))
	}
	if err := m.Network.Prune(live); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot remove the links of pods that are gone")
	}
	return nil
}

// takeIn handles a change to a pod. It goes by the cache, which may be ahead of the notice.
func (m *Manager) takeIn(ctx context.Context, seen *corev1.Pod) {
	pod, err := m.PodInformer.Lister().Pods(seen.Namespace).Get(seen.Name)
	gone := err != nil || pod.UID != seen.UID
	if gone {
		pod = seen
	}
	if gone || podinfo.Ended(pod) {
		m.ledger.free(pod.UID)
	}

	m.mu.Lock()
	w := m.workers[pod.UID]
	switch {
	case w == nil:
	case w.departed && !gone:
		w.returned = pod
	default:
		w.departed, w.returned = gone, nil
		w.tell(func(in *inbox) { in.pod, in.gone = pod, gone })
	}
	m.mu.Unlock()
	if w != nil || gone {
		return
	}

	var rejection verdict
	if !podinfo.Ended(pod) && pod.DeletionTimestamp == nil {
		rejection = m.admit(ctx, pod)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if w := m.workers[pod.UID]; w != nil { // The engine has meanwhile told of traces of it.
		w.returned = pod
		return
	}
	m.hire(ctx, pod, func(in *inbox) { in.failure = rejection })
}

// hire starts a worker. The caller holds the lock.
func (m *Manager) hire(ctx context.Context, pod *corev1.Pod, brief func(*inbox)) {
	if ctx.Err() != nil {
		return
	}
	w := m.newWorker(ctx, pod)
	brief(&w.inbox)
	m.workers[pod.UID] = &managed{worker: w, departed: w.inbox.gone}
	m.running.Go(func() { w.run(ctx) })
}

// wakePod tells a pod's worker to look at the engine. Traces of an unknown pod get a worker that removes them.
func (m *Manager) wakePod(ctx context.Context, uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if w := m.workers[uid]; w != nil {
		w.engineNews.Store(true)
		w.wakeUp.Raise()
		return
	}
	m.hire(ctx, &corev1.Pod{UID: uid}, func(in *inbox) { in.gone = true })
}

func (m *Manager) hasWorker(uid types.UID) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.workers[uid] != nil
}

// retire lets a worker go, unless the engine has news for it.
func (m *Manager) retire(w *worker) bool {
	m.intake.Lock()
	defer m.intake.Unlock()
	m.mu.Lock()
	if w.engineNews.Load() {
		m.mu.Unlock()
		return false
	}
	returned := m.workers[w.pod.UID].returned
	delete(m.workers, w.pod.UID)
	m.mu.Unlock()
	if returned != nil {
		m.takeIn(m.lifetime, returned)
	}
	return true
}

func (m *Manager) allocatable() corev1.ResourceList { return m.Node.Current().Status.Allocatable }

// serviceEnv tells every pod of the API server, and of its namespace's Services if it wants that.
func (m *Manager) serviceEnv(pod *corev1.Pod) map[string]string {
	// The first pod may start before the server has made this Service.
	services := []*corev1.Service{{
		Name: "kubernetes",
		Spec: corev1.ServiceSpec{
			ClusterIP: m.Cluster.APIAddr().String(),
			Ports:     []corev1.ServicePort{{Name: "https", Port: 443, Protocol: corev1.ProtocolTCP}},
		},
	}}
	if ptr.Deref(pod.Spec.EnableServiceLinks, true) {
		own, _ := m.ServiceInformer.Lister().Services(pod.Namespace).List(labels.Everything()) // A cache cannot fail.
		services = append(services, own...)
	}
	return podspec.ServiceEnv(services)
}
