package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/simnode"
	"wherry.dev/wherry/test/lab"
)

// For each node there are ten replicas of one large Deployment, and four Services with five pods each.
const largeReplicas, servicesPerNode, podsPerService = 10, 4, 5

// manyPods has room for a thousand nodes.
var manyPods = netip.MustParsePrefix("10.64.0.0/14")

type scaleFigures struct {
	large, rest, p99 time.Duration
	held, peak       uint64
	// idleCPU is a share of one core.
	idleCPU float64
}

func reportScale(ctx context.Context, binary string) error {
	binary, err := filepath.Abs(binary)
	if err != nil {
		return err
	}
	fmt.Println("| Nodes | Pods | Services | One Deployment Ready | The rest Ready | Reads and writes meanwhile, p99 | Memory at rest | At most | CPU at rest |")
	fmt.Println("|---|---|---|---|---|---|---|---|---|")
	for _, nodes := range []int{50, 500} {
		f, err := onFreshHost(ctx, wherrySystem(binary, "--no-agent", "--pod-cidr", manyPods.String(), "--service-cidr", "10.96.0.0/16"),
			func(ctx context.Context, host *lab.Host, s system) (scaleFigures, error) {
				return measureScale(ctx, host, s, nodes)
			})
		if err != nil {
			return fmt.Errorf("with %d nodes: %w", nodes, err)
		}
		fmt.Printf("| %d | %d | %d | %d replicas in %.1f s | %.1f s | %.3f s | %d MiB | %d MiB | %.0f%% of a core |\n",
			nodes, nodes*(largeReplicas+servicesPerNode*podsPerService), nodes*servicesPerNode, nodes*largeReplicas,
			f.large.Seconds(), f.rest.Seconds(), f.p99.Seconds(), f.held>>20, f.peak>>20, 100*f.idleCPU)
	}
	return nil
}

func measureScale(ctx context.Context, host *lab.Host, system system, nodes int) (f scaleFigures, err error) {
	ctx, stop := context.WithCancel(ctx)
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()
	s := &session{host: host}
	config, err := s.connect(ctx, system)
	if err != nil {
		return f, err
	}
	for i := range nodes {
		name, own := fmt.Sprint("node-", i), rest.CopyConfig(config)
		own.Impersonate = rest.ImpersonationConfig{UserName: cluster.NodeUserPrefix + name, Groups: []string{user.NodesGroup}}
		node, err := simnode.Register(ctx, own, name, i, manyPods)
		if err != nil {
			return f, err
		}
		background.Go(func() { node.Run(ctx) })
	}

	filling, filled := context.WithCancel(ctx)
	defer filled()
	var latencies []time.Duration
	var sampling errgroup.Group
	sampling.Go(func() (err error) {
		latencies, err = s.sampleCalls(filling)
		return err
	})
	sampling.Go(func() error {
		for sleep(filling, time.Second) == nil {
			now, _ := survey(host, system.programs)
			f.peak = max(f.peak, now.memory.total)
		}
		return nil
	})
	large, err := s.fill(ctx, "large", 1, nodes*largeReplicas, false)
	var others time.Duration
	if err == nil {
		others, err = s.fill(ctx, "small", nodes*servicesPerNode, podsPerService, true)
	}
	filled()
	if err := errors.Join(err, sampling.Wait(), sleep(ctx, idleAfter)); err != nil {
		return f, err
	}
	slices.Sort(latencies)
	f.large, f.rest, f.p99 = large, others, latencies[len(latencies)*99/100]

	before, err := survey(host, system.programs)
	if err := errors.Join(err, sleep(ctx, idleAfter)); err != nil {
		return f, err
	}
	after, err := survey(host, system.programs)
	f.held, f.peak, f.idleCPU = after.memory.total, max(f.peak, after.memory.total), (after.cpu-before.cpu).Seconds()/idleAfter.Seconds()
	return f, err
}

// connect starts a system, and waits until it has written a kubeconfig.
func (s *session) connect(ctx context.Context, system system) (config *rest.Config, err error) {
	if err := system.start(ctx, s.host); err != nil {
		return nil, err
	}
	if wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(context.Context) (bool, error) {
		config, err = s.host.Kubeconfig()
		return err == nil, nil
	}) != nil {
		return nil, err
	}
	config.ContentType = runtime.ContentTypeProtobuf
	s.client, err = kubernetes.NewForConfig(config)
	return config, err
}

// fill makes Deployments from eight clients, and returns the time until all their pods are Ready.
func (s *session) fill(ctx context.Context, group string, count, replicas int, exposed bool) (time.Duration, error) {
	began, labels := time.Now(), map[string]string{"group": group}
	deployments := s.client.AppsV1().Deployments(namespace)
	var clients errgroup.Group
	clients.SetLimit(8)
	for i := range count {
		clients.Go(func() error {
			t := template(fmt.Sprint(group, "-", i))
			_, err := deployments.Create(ctx, &appsv1.Deployment{
				ObjectMeta: metav1.ObjectMeta{Name: t.Name, Labels: labels},
				Spec:       appsv1.DeploymentSpec{Replicas: new(int32(replicas)), Selector: &metav1.LabelSelector{MatchLabels: t.Labels}, Template: t},
			}, metav1.CreateOptions{})
			if err == nil && exposed {
				_, err = s.client.CoreV1().Services(namespace).Create(ctx, &corev1.Service{
					ObjectMeta: metav1.ObjectMeta{Name: t.Name}, Spec: corev1.ServiceSpec{Selector: t.Labels, Ports: []corev1.ServicePort{{Port: port}}},
				}, metav1.CreateOptions{})
			}
			return err
		})
	}
	if err := clients.Wait(); err != nil {
		return 0, err
	}
	// Asking costs more the more there are.
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond+time.Duration(count)*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		list, err := deployments.List(ctx, metav1.ListOptions{LabelSelector: "group=" + group})
		return err == nil && !slices.ContainsFunc(list.Items, func(d appsv1.Deployment) bool { return int(d.Status.ReadyReplicas) < replicas }), err
	})
	return time.Since(began), err
}

// sampleCalls times a write and a read of one object, ten times a second, until ctx ends.
func (s *session) sampleCalls(ctx context.Context) (latencies []time.Duration, _ error) {
	maps, calls := s.client.CoreV1().ConfigMaps(namespace), context.WithoutCancel(ctx)
	sample, err := maps.Create(calls, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "sample"}}, metav1.CreateOptions{})
	for n := 0; err == nil && sleep(ctx, 50*time.Millisecond) == nil; n++ {
		began := time.Now()
		if sample.Data = map[string]string{"n": fmt.Sprint(n)}; n%2 == 0 {
			sample, err = maps.Update(calls, sample, metav1.UpdateOptions{})
		} else {
			sample, err = maps.Get(calls, sample.Name, metav1.GetOptions{})
		}
		latencies = append(latencies, time.Since(began))
	}
	return latencies, err
}
