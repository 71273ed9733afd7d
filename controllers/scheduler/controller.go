// Package scheduler assigns pods to nodes.
//
// One pass places every waiting pod, in order of priority, on a model of the cluster, and then writes the
// results side by side. The next pass starts from a cache that shows them all, so nothing is ever assumed,
// and there is no back-off: whatever could remove an obstacle brings on a pass.
package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	volumehelper "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

type scheduler struct {
	m      *control.Manager
	events record.EventRecorder

	pods       control.Store[*corev1.Pod]
	onNode     func(string) []*corev1.Pod
	nodes      control.Store[*corev1.Node]
	namespaces control.Store[*corev1.Namespace]
	claims     control.Store[*corev1.PersistentVolumeClaim]
	volumes    control.Store[*corev1.PersistentVolume]
	classes    control.Store[*storagev1.StorageClass]
	budgets    control.Store[*policyv1.PodDisruptionBudget]

	mu sync.Mutex
	// models carries the nodes on which nothing has changed from one pass to the next.
	models map[string]*node
	// parsed does so for the pods on nodes, since a change to one pod would have all its neighbours parsed again.
	parsed map[types.UID]*pod
}

// Add adds the scheduler.
func Add(m *control.Manager) {
	s := &scheduler{
		m: m, events: m.Recorder(corev1.DefaultSchedulerName),
		pods: m.Cache[*corev1.Pod](), nodes: m.Cache[*corev1.Node](), namespaces: m.Cache[*corev1.Namespace](),
		claims: m.Cache[*corev1.PersistentVolumeClaim](), volumes: m.Cache[*corev1.PersistentVolume](),
		classes: m.Cache[*storagev1.StorageClass](), budgets: m.Cache[*policyv1.PodDisruptionBudget](),
	}
	s.onNode, s.models, s.parsed = pods.ByNode(s.pods), map[string]*node{}, map[types.UID]*pod{}
	s.pods.OnEither(s.forgetPod)
	s.nodes.OnEither(func(n *corev1.Node) { s.forget(n.Name) })
	c := control.New(m, "scheduler", 1, s.pass)
	wakeOn(c, s.pods, podChanged)
	wakeOn(c, s.nodes, func(old, now *corev1.Node) bool {
		return !maps.Equal(old.Labels, now.Labels) || !equality.Semantic.DeepEqual(old.Spec, now.Spec) ||
			!equality.Semantic.DeepEqual(old.Status.Allocatable, now.Status.Allocatable)
	})
	wakeOn(c, s.namespaces, nil)
	wakeOn(c, s.claims, nil)
	wakeOn(c, s.volumes, nil)
	wakeOn(c, s.classes, nil)
}

// wakeOn asks for a pass when an object comes or goes, or changes in a way that matters. Nil means any way.
func wakeOn[T control.Object](c *control.Controller[struct{}], store control.Store[T], matters func(old, now T) bool) {
	var none T
	store.OnChange(func(old, now T) {
		if old == none || now == none || matters == nil || matters(old, now) {
			c.Enqueue(struct{}{})
		}
	})
}

func podChanged(old, now *corev1.Pod) bool {
	return old.Generation != now.Generation || old.Spec.NodeName != now.Spec.NodeName || !maps.Equal(old.Labels, now.Labels) ||
		podinfo.Ended(old) != podinfo.Ended(now) || pods.Active(old) != pods.Active(now) || !new(requests(old)).equal(requests(now))
}

func isWaiting(p *corev1.Pod) bool {
	return p.Spec.SchedulerName == corev1.DefaultSchedulerName && pods.Active(p) && len(p.Spec.SchedulingGates) == 0
}

func (s *scheduler) pass(ctx context.Context, _ struct{}) (time.Duration, error) {
	waiting := pods.Filter(s.onNode(""), isWaiting)
	if len(waiting) == 0 {
		return 0, nil
	}
	return 0, control.Each(decide(s.observe(waiting)), func(d decision) error {
		s.forget(cmp.Or(d.Node, d.Nominated))
		return client.IgnoreNotFound(s.apply(ctx, d))
	})
}

func (s *scheduler) observe(waiting []*corev1.Pod) observed {
	seen := observed{
		Waiting: waiting, Namespaces: s.namespaces.All(), Budgets: s.budgets.All(),
		Claims: s.claims.All(), Volumes: s.volumes.All(), Classes: s.classes.All(),
	}
	// A change that comes after this lock is taken is followed by a call of forget.
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.nodes.All() {
		if s.models[n.Name] == nil {
			s.models[n.Name] = newNode(n, s.onNode(n.Name), s.parseOnce)
		}
		seen.Nodes = append(seen.Nodes, s.models[n.Name])
	}
	return seen
}

func (s *scheduler) parseOnce(p *corev1.Pod) *pod {
	if known := s.parsed[p.UID]; known == nil || known.Pod != p {
		s.parsed[p.UID] = parse(p)
	}
	return s.parsed[p.UID]
}

func (s *scheduler) forget(node string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.models, node)
}

// forgetPod goes by UID, since a deletion comes with an object that was never in the cache.
func (s *scheduler) forgetPod(p *corev1.Pod) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.models, p.Spec.NodeName)
	delete(s.parsed, p.UID)
}

func (s *scheduler) apply(ctx context.Context, d decision) error {
	switch {
	case d.Node == "":
		return s.postpone(ctx, d)
	case d.AwaitsVolumes:
		return control.Each(d.Volumes, func(choice volumeChoice) error { return s.reserve(ctx, d, choice) })
	}
	if err := s.m.Bind(ctx, d.Pod, d.Node); err != nil {
		s.events.Eventf(d.Pod, corev1.EventTypeWarning, "FailedScheduling", "Binding rejected: %v", err)
		return fmt.Errorf("binding pod %s: %w", control.KeyOf(d.Pod), err)
	}
	s.events.Eventf(d.Pod, corev1.EventTypeNormal, "Scheduled", "Successfully assigned %s to %s", control.KeyOf(d.Pod), d.Node)
	return nil
}

// reserve tells the volume controller, or a provisioner, where a claim is needed.
func (s *scheduler) reserve(ctx context.Context, d decision, choice volumeChoice) error {
	if choice.Volume != nil {
		bound, _, err := volumehelper.GetBindVolumeToClaim(choice.Volume, choice.Claim)
		if err != nil {
			return err
		}
		return s.m.Update(ctx, bound)
	}
	s.events.Eventf(d.Pod, corev1.EventTypeNormal, "WaitingForVolume", "Waiting for a volume on %s; the Events of claim %s say more", d.Node, choice.Claim.Name)
	return s.m.Change(ctx, choice.Claim, func(claim *corev1.PersistentVolumeClaim) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, volumehelper.AnnSelectedNode, d.Node)
	})
}

// postpone says why a pod must wait, and makes room for it if that was decided.
func (s *scheduler) postpone(ctx context.Context, d decision) error {
	if err := s.m.ChangeStatus(ctx, d.Pod, func(p *corev1.Pod) {
		p.Status.NominatedNodeName = d.Nominated
		pods.SetCondition(p, corev1.PodCondition{
			Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable, Message: d.Why,
		}, s.m.Clock.Now())
	}); err != nil {
		return err
	}
	if pods.Condition(d.Pod, corev1.PodScheduled).Message != d.Why {
		s.events.Event(d.Pod, corev1.EventTypeWarning, "FailedScheduling", d.Why)
	}
	var err error
	for _, victim := range d.Victims {
		s.events.Eventf(victim, corev1.EventTypeNormal, "Preempted", "Preempted by pod %s on node %s", d.Pod.UID, d.Nominated)
		err = errors.Join(err, pods.Disrupt(ctx, s.m, victim, corev1.PodReasonPreemptionByScheduler,
			corev1.DefaultSchedulerName+": preempting to accommodate a higher priority pod"))
	}
	return err
}
