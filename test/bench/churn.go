package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"wherry.dev/wherry/test/lab"
)

const (
	churnNodes, churnReplicas = 10, 10
	// churnRound is the least time from one round's start to the next.
	churnRound = 10 * time.Second
	// firstUse comes before the first figures, so that all which is built on demand is there.
	firstUse = 3 * churnRound
	// historyPatience bounds the wait for the store to drop what was changed or deleted.
	historyPatience = 20 * time.Minute
	// longRest outlasts the server's memory of recent Events.
	longRest = 9 * time.Minute
	// A resting server gathers garbage and gives it back about every two minutes. restWindow spans two such turns.
	restWindow, restSample = 4 * time.Minute, 2 * time.Second
)

// reportChurn shows what is left after a long time of making things and deleting them. A real agent takes part.
// The middle stretch tells what the first work costs once from what all work goes on costing, which is a leak.
func reportChurn(ctx context.Context, binary string, length time.Duration) error {
	s := manyNodes(binary)
	s.patience = 2*length + 4*historyPatience
	_, err := onFreshHost(ctx, s, func(ctx context.Context, host *lab.Host, s system) (rounds int, _ error) {
		f, err := newFleet(ctx, host, s, churnNodes)
		defer f.close()
		if err != nil {
			return rounds, err
		}
		fmt.Println("| Rounds | Minutes of rest | Anonymous memory, mean | Its range | PSS, mean | Goroutines | Live heap | Gaps | Garbage and free pages | Stacks |\n|---|---|---|---|---|---|---|---|---|---|")
		for _, stretch := range []time.Duration{firstUse, length / 2, length} {
			for end := time.Now().Add(stretch); time.Now().Before(end); rounds++ {
				next := time.Now().Add(churnRound)
				if err := errors.Join(f.churn(ctx, rounds), sleep(ctx, time.Until(next))); err != nil {
					return rounds, fmt.Errorf("in round %d: %w", rounds, err)
				}
			}
			if err := f.rest(ctx, s, rounds); err != nil {
				return rounds, err
			}
		}
		return rounds, nil
	})
	return err
}

// rest reports twice: at once, and when all that is kept only for a while has gone.
func (f *fleet) rest(ctx context.Context, s system, rounds int) error {
	began := time.Now()
	if err := f.reportRemains(ctx, s, began, rounds); err != nil {
		return err
	}
	if err := errors.Join(f.awaitCompaction(ctx), sleep(ctx, time.Until(began.Add(longRest)))); err != nil {
		return err
	}
	return f.reportRemains(ctx, s, began, rounds)
}

// awaitCompaction waits until the store can no longer show how things stood before the last change.
func (f *fleet) awaitCompaction(ctx context.Context) error {
	namespaces := f.client.CoreV1().Namespaces()
	now, err := namespaces.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	revision, err := strconv.Atoi(now.ResourceVersion)
	if err != nil {
		return err
	}
	before := metav1.ListOptions{ResourceVersion: strconv.Itoa(revision - 1), ResourceVersionMatch: metav1.ResourceVersionMatchExact}
	return wait.PollUntilContextCancel(ctx, 10*time.Second, false, func(ctx context.Context) (bool, error) {
		_, err := namespaces.List(ctx, before)
		if apierrors.IsResourceExpired(err) {
			return true, nil
		}
		return false, err
	})
}

// reportRemains follows the memory over a window, and reads the server's metrics at its end. It leaves those in bin.
func (f *fleet) reportRemains(ctx context.Context, s system, since time.Time, rounds int) error {
	from := time.Since(since).Minutes()
	var anonymous, total []float64
	for range restWindow / restSample {
		now, err := survey(f.host, s.programs)
		if err := errors.Join(err, sleep(ctx, restSample)); err != nil {
			return err
		}
		anonymous, total = append(anonymous, float64(now.memory.anonymous)/mib), append(total, float64(now.memory.total)/mib)
	}
	metrics, err := f.client.Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(ctx)
	if err != nil {
		return err
	}
	class := func(name string) float64 { return numberAfter(metrics, "go_memory_classes_heap_"+name+"_bytes ") / mib }
	live, minutes := numberAfter(metrics, "go_gc_heap_live_bytes ")/mib, time.Since(since).Minutes()
	fmt.Printf("| %d | %.0f to %.0f | %.1f MiB | %.0f to %.0f | %.0f MiB | %.0f | %.1f MiB | %.1f MiB | %.1f MiB | %.1f MiB |\n",
		rounds, from, minutes, mean(anonymous), slices.Min(anonymous), slices.Max(anonymous), mean(total),
		numberAfter(metrics, "go_goroutines "), live, class("unused"), class("objects")-live+class("free"), class("stacks"))
	return os.WriteFile(fmt.Sprintf("bin/churn-%d-rounds-%.0f-min.metrics", rounds, minutes), metrics, 0o600)
}

func mean(values []float64) (sum float64) {
	for _, value := range values {
		sum += value
	}
	return sum / float64(len(values))
}

// churn is one round, in which every name is new. A node joins. A namespace gets two Deployments with Services, one of them
// in real containers that read a Secret. Both are rolled out again, and then the namespace and the node are deleted.
func (f *fleet) churn(ctx context.Context, round int) error {
	core, space := f.client.CoreV1(), fmt.Sprint("churn-", round)
	node, err := f.register(ctx, churnNodes+round)
	if err != nil {
		return err
	}
	joined, leave := context.WithCancel(f.background)
	var running sync.WaitGroup
	defer running.Wait()
	defer leave()
	running.Go(func() { node.Run(joined) })
	running.Go(func() { node.Listen(joined) })

	_, namespaceErr := core.Namespaces().Create(ctx, &corev1.Namespace{Name: space}, metav1.CreateOptions{})
	_, secretErr := core.Secrets(space).Create(ctx, &corev1.Secret{Name: space, StringData: map[string]string{"KEY": space}}, metav1.CreateOptions{})
	if err := errors.Join(namespaceErr, secretErr, f.deployTwice(ctx, space)); err != nil {
		return err
	}
	if err := core.Namespaces().Delete(ctx, space, metav1.DeleteOptions{}); err != nil {
		return err
	}
	if err := wait.PollUntilContextCancel(ctx, 250*time.Millisecond, false, func(ctx context.Context) (bool, error) {
		_, err := core.Namespaces().Get(ctx, space, metav1.GetOptions{})
		return apierrors.IsNotFound(err), nil
	}); err != nil {
		return err
	}
	leave()
	running.Wait()
	name := nodeName(churnNodes + round)
	fmt.Fprint(os.Stderr, ".")
	return errors.Join(core.Nodes().Delete(ctx, name, metav1.DeleteOptions{}), f.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Delete(ctx, name, metav1.DeleteOptions{}))
}

func (f *fleet) deployTwice(ctx context.Context, space string) error {
	deployments := f.client.AppsV1().Deployments(space)
	replicas := map[corev1.NodeSelectorOperator]int{corev1.NodeSelectorOpIn: 1, corev1.NodeSelectorOpNotIn: churnReplicas}
	var names []string
	for onRealHost, count := range replicas {
		d := newDeployment(fmt.Sprint(space, "-of-", count), count)
		spec := &d.Spec.Template.Spec
		spec.TerminationGracePeriodSeconds = new(int64(1))
		spec.Containers[0].EnvFrom = []corev1.EnvFromSource{{SecretRef: &corev1.SecretEnvSource{Name: space}}}
		spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
			NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: onRealHost, Values: []string{f.host.Name()}}}}},
		}}}
		_, deploymentErr := deployments.Create(ctx, d, metav1.CreateOptions{})
		_, serviceErr := f.client.CoreV1().Services(space).Create(ctx, newService(d.Name, d.Name), metav1.CreateOptions{})
		if err := errors.Join(deploymentErr, serviceErr); err != nil {
			return err
		}
		names = append(names, d.Name)
	}
	if err := f.awaitRollouts(ctx, space); err != nil {
		return err
	}
	for _, name := range names {
		again := `{"spec": {"template": {"metadata": {"labels": {"again": ""}}}}}`
		if _, err := deployments.Patch(ctx, name, types.MergePatchType, []byte(again), metav1.PatchOptions{}); err != nil {
			return err
		}
	}
	return f.awaitRollouts(ctx, space)
}
