package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/test/lab"
)

// For each node there are ten replicas of one large Deployment, and four Services with five pods each.
const (
	largeReplicas, servicesPerNode, podsPerService = 10, 4, 5
	podsPerNode                                    = largeReplicas + servicesPerNode*podsPerService
)

var (
	fleetSizes     = []int{50, 500}
	watchedByNodes = []string{"pods", "services", "endpointslices", "nodes"}
	watchGauge     = regexp.MustCompile(`^apiserver_longrunning_requests\{.*,resource="(\w+)".*\} (\d+)`)
)

type scaleFigures struct {
	// bound is the large Deployment's time, and filled that of everything. cpu is the server's over the latter, and until its Events are written.
	bound, filled, cpu, p99 time.Duration
	held, peak              uint64
	// idleCPU is a share of one core.
	idleCPU float64
	// calm is the time from a restart until the server is as quiet as before, and lost counts the nodes that it marked NotReady.
	calm time.Duration
	lost int64
}

func manyNodes(binary string, flags ...string) system {
	return wherrySystem(binary, append(flags, "--pod-cidr", manyPods.String(), "--service-cidr", "10.96.0.0/16")...)
}

func reportScale(ctx context.Context, binary string) error {
	fmt.Println("| Nodes, pods, Services | Large Deployment bound | All Ready | CPU for each pod | One call meanwhile, p99 | Memory at rest | At most | CPU at rest | Calm after a restart | Nodes lost |")
	fmt.Println("|---|---|---|---|---|---|---|---|---|---|")
	for _, nodes := range fleetSizes {
		f, err := onFreshHost(ctx, manyNodes(binary, "--no-agent"), func(ctx context.Context, host *lab.Host, s system) (scaleFigures, error) {
			return measureScale(ctx, host, s, nodes)
		})
		if err != nil {
			return fmt.Errorf("with %d nodes: %w", nodes, err)
		}
		pods := nodes * podsPerNode
		fmt.Printf("| %d, %d, %d | %.1f s | %.1f s | %.1f ms | %.3f s | %d MiB | %d MiB | %.0f%% of a core | %.0f s | %d |\n",
			nodes, pods, nodes*servicesPerNode, f.bound.Seconds(), f.filled.Seconds(), 1000*f.cpu.Seconds()/float64(pods), f.p99.Seconds(),
			f.held/mib, f.peak/mib, 100*f.idleCPU, f.calm.Seconds(), f.lost)
	}
	return nil
}

func measureScale(ctx context.Context, host *lab.Host, s system, nodes int) (figures scaleFigures, err error) {
	f, err := newFleet(ctx, host, s, nodes)
	defer f.close()
	if err != nil {
		return figures, err
	}
	var peak uint64
	f.running.Go(func() {
		for sleep(f.background, time.Second) == nil {
			now, _ := survey(host, s.programs) // There is no process for a moment of the restart.
			peak = max(peak, now.memory.total)
		}
	})
	if err := errors.Join(f.fill(ctx, s, nodes, &figures), sleep(ctx, idleAfter)); err != nil {
		return figures, err
	}
	rest, err := surveyOver(ctx, host, s.programs, idleAfter)
	if err != nil {
		return figures, err
	}
	figures.held, figures.idleCPU = rest.memory.total, rest.cpu.Seconds()/idleAfter.Seconds()
	err = f.restart(ctx, s, nodes, &figures)
	f.close()
	figures.peak = peak
	if err != nil {
		return figures, err
	}
	return figures, f.checkEvents(ctx, nodes*podsPerNode)
}

func (f *fleet) fill(ctx context.Context, s system, nodes int, figures *scaleFigures) error {
	before, err := survey(f.host, s.programs)
	if err != nil {
		return err
	}
	filling, filled := context.WithCancel(ctx)
	defer filled()
	var latencies []time.Duration
	var sampling errgroup.Group
	sampling.Go(func() (err error) {
		latencies, err = f.sampleCalls(filling)
		return err
	})
	began := time.Now()
	if figures.bound, err = f.bind(ctx, nodes*largeReplicas); err == nil {
		err = f.expose(ctx, nodes*servicesPerNode, podsPerService)
	}
	figures.filled = time.Since(began)
	filled()
	err = errors.Join(err, f.awaitEvents(ctx))
	after, surveyErr := survey(f.host, s.programs)
	if err := errors.Join(err, surveyErr, sampling.Wait()); err != nil {
		return err
	}
	slices.Sort(latencies)
	figures.cpu, figures.p99 = after.cpu-before.cpu, latencies[len(latencies)*99/100]
	return nil
}

// checkEvents fails if the server saved time by dropping Events, as it may under load. It comes last, since reading them takes memory.
func (f *fleet) checkEvents(ctx context.Context, pods int) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	scheduled, err := f.count(ctx, f.client.CoreV1().RESTClient(), "events", &corev1.Event{}, fields.OneTermEqualSelector("reason", "Scheduled"))
	if err == nil && scheduled.Load() < int64(pods) {
		err = fmt.Errorf("only %d of %d pods have an Event that they were scheduled", scheduled.Load(), pods)
	}
	return err
}

// restart makes every node reconnect at once. The server is calm from the first of three periods in a row
// in which it takes at most half as much CPU again as it did at rest, once the nodes' watches are back.
func (f *fleet) restart(ctx context.Context, s system, nodes int, figures *scaleFigures) error {
	const period, calmPeriods = 5 * time.Second, 3
	// lossPatience outlasts the time for which a node may be silent.
	const lossPatience = time.Minute
	if err := kill(ctx, f.host, s.programs); err != nil {
		return err
	}
	began := time.Now()
	if err := s.start(ctx, f.host); err != nil {
		return err
	}
	lost, err := f.count(f.background, f.client.CoreV1().RESTClient(), "events", &corev1.Event{},
		fields.Set{"reason": "NodeNotReady", "involvedObject.kind": "Node"}.AsSelector())
	if err == nil {
		err = wait.PollUntilContextCancel(ctx, time.Second, false, func(ctx context.Context) (bool, error) {
			watches, err := f.nodeWatches(ctx)
			return watches >= nodes*len(watchedByNodes), err
		})
		figures.calm = time.Since(began)
	}
	for calm := 0; err == nil && calm < calmPeriods; {
		var used usage
		used, err = surveyOver(ctx, f.host, s.programs, period)
		if calm++; used.cpu.Seconds()/period.Seconds() > 1.5*figures.idleCPU {
			calm, figures.calm = 0, time.Since(began)
		}
	}
	if err == nil {
		err = sleep(ctx, time.Until(began.Add(lossPatience)))
		figures.lost = lost.Load()
	}
	return err
}

// nodeWatches returns how many watches the server has on the resources that nodes follow.
func (f *fleet) nodeWatches(ctx context.Context) (count int, _ error) {
	metrics, err := f.client.Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(ctx)
	for line := range strings.Lines(string(metrics)) {
		if match := watchGauge.FindStringSubmatch(line); match != nil && slices.Contains(watchedByNodes, match[1]) {
			watches, _ := strconv.Atoi(match[2]) // The pattern admits only digits.
			count += watches
		}
	}
	return count, err
}

// sampleCalls times writes and reads of one object by turns, until ctx ends. No call waits for
// the one before, so that a stall counts for as many as it would hold up.
func (s *session) sampleCalls(ctx context.Context) (latencies []time.Duration, _ error) {
	maps, lasting := s.client.CoreV1().ConfigMaps(namespace), context.WithoutCancel(ctx)
	var calls errgroup.Group
	var mu sync.Mutex
	for n := 0; sleep(ctx, 50*time.Millisecond) == nil; n++ {
		calls.Go(func() (err error) {
			began := time.Now()
			if n%2 == 0 {
				_, err = maps.Create(lasting, &corev1.ConfigMap{GenerateName: "sample-"}, metav1.CreateOptions{})
			} else {
				_, err = maps.Get(lasting, cluster.RootCAConfigMap, metav1.GetOptions{})
			}
			mu.Lock()
			defer mu.Unlock()
			latencies = append(latencies, time.Since(began))
			return err
		})
	}
	err := calls.Wait()
	return latencies, err
}
