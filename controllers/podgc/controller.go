// Package podgc removes the pods that no agent will: those of nodes that are gone or out of service, those
// deleted before they had a node, and the oldest of the ones that have ended.
package podgc

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/podinfo"
)

const (
	// quarantine lets a node that is being registered anew keep its pods.
	quarantine = 40 * time.Second
	keptEnded  = 1000
)

type collector struct {
	m      *control.Manager
	nodes  control.Store[*corev1.Node]
	onNode func(string) []*corev1.Pod
	// missedAt holds when each node that has pods was first found missing.
	missedAt map[string]time.Time
}

// Add adds the controllers.
func Add(m *control.Manager) {
	store := m.Cache[*corev1.Pod]()
	g := &collector{m, m.Cache[*corev1.Node](), pods.ByNode(store), map[string]time.Time{}}
	ended := store.Index("ended", func(pod *corev1.Pod) []string {
		if podinfo.Ended(pod) && pod.DeletionTimestamp == nil {
			return []string{""}
		}
		return nil
	})
	stranded := control.New(m, "stranded-pods", 1, g.reconcile)
	oldest := control.New(m, "ended-pods", 1, func(ctx context.Context, _ struct{}) (time.Duration, error) {
		return 0, control.Each(excess(ended(""), keptEnded), func(pod *corev1.Pod) error { return m.Delete(ctx, pod) })
	})
	g.nodes.OnEither(func(node *corev1.Node) { stranded.Enqueue(node.Name) })
	store.OnChange(func(_, pod *corev1.Pod) {
		if pod == nil {
			return
		}
		if name := pod.Spec.NodeName; pod.DeletionTimestamp != nil || (name != "" && g.nodes.Get("", name) == nil) {
			stranded.Enqueue(name)
		}
		if podinfo.Ended(pod) {
			oldest.EnqueueAfter(struct{}{}, 10*time.Second)
		}
	})
}

// excess returns the ended pods to delete, evicted ones first.
func excess(ended []*corev1.Pod, keep int) []*corev1.Pod {
	if len(ended) <= keep {
		return nil
	}
	slices.SortFunc(ended, control.OldestFirst)
	evicted := func(pod *corev1.Pod) bool { return pod.Status.Reason == "Evicted" }
	first := pods.Filter(ended, evicted)
	return append(first, slices.DeleteFunc(slices.Clone(ended), evicted)...)[:len(ended)-keep]
}

func (g *collector) reconcile(ctx context.Context, name string) (time.Duration, error) {
	node, doomed := g.nodes.Get("", name), g.onNode(name)
	if name == "" || node != nil || len(doomed) == 0 {
		delete(g.missedAt, name)
		if node != nil && !isOutOfService(node) {
			return 0, nil
		}
		return 0, g.remove(ctx, pods.Filter(doomed, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil }), "")
	}
	now := g.m.Clock.Now()
	if g.missedAt[name].IsZero() {
		g.missedAt[name] = now
	}
	if left := g.missedAt[name].Add(quarantine).Sub(now); left > 0 {
		return left, nil
	}
	if err := g.m.Live.Get(ctx, control.Key{Name: name}, &corev1.Node{}); !apierrors.IsNotFound(err) {
		return 0, err
	}
	if err := g.remove(ctx, doomed, "PodGC: node no longer exists"); err != nil {
		return 0, err
	}
	delete(g.missedAt, name)
	return 0, nil
}

// isOutOfService reports whether an administrator has vouched that a node is switched off.
func isOutOfService(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService }) &&
		!cluster.IsReady(node)
}

// remove first marks pods as failed, which is what a Job waits for before it lets them go.
func (g *collector) remove(ctx context.Context, doomed []*corev1.Pod, disruption string) error {
	return control.Each(doomed, func(pod *corev1.Pod) error {
		if err := g.m.ChangeStatus(ctx, pod, func(pod *corev1.Pod) {
			if podinfo.Ended(pod) {
				return
			}
			if pod.Status.Phase = corev1.PodFailed; disruption != "" {
				pods.SetCondition(pod, corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: "DeletionByPodGC", Message: disruption}, g.m.Clock.Now())
			}
		}); err != nil || (len(pod.Finalizers) > 0 && ptr.Deref(pod.DeletionGracePeriodSeconds, -1) == 0) {
			return client.IgnoreNotFound(err)
		}
		return g.m.Delete(ctx, pod, client.GracePeriodSeconds(0))
	})
}
