package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	counters, writers, allocators = 3, 12, 3
	// callTimeout and watchTimeout move a client on from a server that is silent.
	callTimeout, watchTimeout = 1500 * time.Millisecond, 3 * time.Second
	pause                     = 60 * time.Millisecond
	label                     = "chaos"
	namespace                 = metav1.NamespaceDefault
)

// A Load is clients that spread their calls over all servers, and record a History.
type Load struct {
	Servers []corev1client.CoreV1Interface
	Seed    uint64
	// Acknowledged counts the writes that succeeded.
	Acknowledged atomic.Int64

	began                    time.Time
	writing, watching        sync.WaitGroup
	stopWriting, stopWatches context.CancelFunc

	mu      sync.Mutex
	history History
	// reached holds the last resource version of each watch.
	reached []int64
	failure error
}

func (l *Load) record(change func(*History)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change(&l.history)
}

func counterName(i int) string { return fmt.Sprint("counter-", i) }

func meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Labels: map[string]string{label: ""}}
}

func valueOf(m *corev1.ConfigMap) Value {
	count, _ := strconv.Atoi(m.Data["count"])
	return Value{Count: count, Writer: m.Data["writer"]}
}

// Start makes the counters, and the clients.
func (l *Load) Start(ctx context.Context) error {
	l.began, l.reached = time.Now(), make([]int64, len(l.Servers)+1)
	l.history = History{Watches: make([][]Change, len(l.Servers)), Promised: map[string]string{}, Dropped: map[string]bool{}}
	var from int64
	for i := range counters {
		made, err := l.Servers[0].ConfigMaps(namespace).Create(ctx, &corev1.ConfigMap{ObjectMeta: meta(counterName(i))}, metav1.CreateOptions{})
		if err != nil {
			return err
		}
		from = versionOf(made)
	}
	var writes, watches context.Context
	writes, l.stopWriting = context.WithCancel(ctx)
	watches, l.stopWatches = context.WithCancel(ctx)
	for i := range writers + allocators {
		act := l.increment
		if i >= writers {
			act = l.allocate
		}
		l.writing.Go(func() {
			random := rand.New(rand.NewPCG(l.Seed, uint64(i)))
			for n := 0; writes.Err() == nil; n++ {
				call, cancel := context.WithTimeout(ctx, callTimeout)
				act(call, random, fmt.Sprintf("c%d-%d", i, n))
				cancel()
				time.Sleep(pause)
			}
		})
	}
	for i := range l.reached {
		l.watching.Go(func() { l.follow(watches, i, from) })
	}
	return nil
}

func (l *Load) pick(random *rand.Rand) corev1client.CoreV1Interface {
	return l.Servers[random.IntN(len(l.Servers))]
}

func (l *Load) read(ctx context.Context, server corev1client.CoreV1Interface, key string) (*corev1.ConfigMap, error) {
	start := time.Since(l.began)
	counter, err := server.ConfigMaps(namespace).Get(ctx, key, metav1.GetOptions{})
	if err == nil {
		call := Call{Key: key, Start: start, End: time.Since(l.began), Found: valueOf(counter)}
		l.record(func(h *History) { h.Calls = append(h.Calls, call) })
	}
	return counter, err
}

// increment reads from one server, and writes to any.
func (l *Load) increment(ctx context.Context, random *rand.Rand, id string) {
	counter, err := l.read(ctx, l.pick(random), counterName(random.IntN(counters)))
	if err != nil {
		return
	}
	call := Call{Key: counter.Name, Start: time.Since(l.began), Found: valueOf(counter)}
	call.Wrote = Value{Count: call.Found.Count + 1, Writer: id}
	counter.Data = map[string]string{"count": strconv.Itoa(call.Wrote.Count), "writer": id}
	_, err = l.pick(random).ConfigMaps(namespace).Update(ctx, counter, metav1.UpdateOptions{})
	switch call.End = time.Since(l.began); {
	case err == nil:
		l.Acknowledged.Add(1)
	case apierrors.IsConflict(err):
		call.Outcome = Conflict
	default:
		call.Outcome = Unknown
	}
	l.record(func(h *History) { h.Calls = append(h.Calls, call) })
}

// allocate makes a Service, and deletes one if the range is full. In a small range the servers race for the last address.
func (l *Load) allocate(ctx context.Context, random *rand.Rand, id string) {
	services := l.pick(random).Services(namespace)
	made, err := services.Create(ctx, &corev1.Service{ObjectMeta: meta(id), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}, metav1.CreateOptions{})
	if err == nil {
		l.record(func(h *History) { h.Promised[id] = made.Spec.ClusterIP })
	} else if all, err := services.List(ctx, metav1.ListOptions{LabelSelector: label}); err == nil && len(all.Items) > 0 {
		victim := all.Items[random.IntN(len(all.Items))].Name
		l.record(func(h *History) { h.Dropped[victim] = true })
		_ = services.Delete(ctx, victim, metav1.DeleteOptions{}) // The watch shows what came of it.
	}
	time.Sleep(4 * pause)
}

func versionOf(obj metav1.Object) int64 {
	version, _ := strconv.ParseInt(obj.GetResourceVersion(), 10, 64)
	return version
}

// follow resumes a watch on each server in turn, and never lists. The last watch is on Services.
func (l *Load) follow(ctx context.Context, number int, from int64) {
	for turn := number; ctx.Err() == nil; turn++ {
		server := l.Servers[turn%len(l.Servers)]
		open := server.ConfigMaps(namespace).Watch
		if number == len(l.Servers) {
			open = server.Services(namespace).Watch
		}
		call, cancel := context.WithTimeout(ctx, watchTimeout)
		if w, err := open(call, metav1.ListOptions{LabelSelector: label, ResourceVersion: strconv.FormatInt(from, 10)}); err == nil {
			for event := range w.ResultChan() {
				l.record(func(h *History) { from = max(from, l.note(h, number, event)) })
			}
		}
		cancel()
		time.Sleep(pause)
	}
}

func (l *Load) note(h *History, number int, event watch.Event) int64 {
	switch obj := event.Object.(type) {
	case *corev1.ConfigMap:
		l.reached[number] = versionOf(obj)
		h.Watches[number] = append(h.Watches[number], Change{Key: obj.Name, Version: versionOf(obj), Value: valueOf(obj)})
	case *corev1.Service:
		l.reached[number] = versionOf(obj)
		h.Holdings = append(h.Holdings, Holding{Service: obj.Name, Address: obj.Spec.ClusterIP, Ended: event.Type == watch.Deleted})
	case *metav1.Status:
		if obj.Reason == metav1.StatusReasonExpired {
			l.failure = fmt.Errorf("watch %d cannot resume: %s", number, obj.Message)
		}
	}
	return l.reached[number]
}

// Finish stops the clients once the watches have caught up. All servers must be working.
func (l *Load) Finish(ctx context.Context) (History, error) {
	l.stopWriting()
	l.writing.Wait()
	// Each watch must reach the newest object of its kind.
	wanted := make([]int64, len(l.reached))
	for i := range counters {
		counter, err := l.read(ctx, l.Servers[0], counterName(i))
		if err != nil {
			return History{}, err
		}
		for number := range l.Servers {
			wanted[number] = max(wanted[number], versionOf(counter))
		}
	}
	services, err := l.Servers[0].Services(namespace).List(ctx, metav1.ListOptions{LabelSelector: label})
	if err != nil {
		return History{}, err
	}
	for _, service := range services.Items {
		wanted[len(l.Servers)] = max(wanted[len(l.Servers)], versionOf(&service))
	}
	// A watch that does not get there fails the check.
	_ = wait.PollUntilContextTimeout(ctx, pause, time.Minute, true, func(context.Context) (caughtUp bool, _ error) {
		l.record(func(*History) {
			caughtUp = slices.EqualFunc(l.reached, wanted, func(reached, wanted int64) bool { return reached >= wanted })
		})
		return caughtUp, nil
	})
	l.stopWatches()
	l.watching.Wait()
	return l.history, errors.Join(l.failure, ctx.Err())
}
