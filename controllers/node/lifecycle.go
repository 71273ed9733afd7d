package node

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/cluster"
)

const (
	// gracePeriod is how long a node may be silent before it counts as lost.
	gracePeriod = 50 * time.Second
	// failoverDelay lets us notice all the nodes that fell silent together, before acting on the first.
	failoverDelay = 2 * cluster.HeartbeatInterval
	// outageSpan is how far apart the troubles of nodes may begin and still be taken for one.
	outageSpan = 10 * time.Minute
	// probePeriod paces the probes of a silent node, and lostProbePeriod those of a lost one.
	probePeriod, lostProbePeriod = 5 * time.Second, 30 * time.Second
)

// A silence is what is known of a node that no server hears. Nodes' clocks may be wrong; ours is used.
type silence struct {
	noticed, nextProbe time.Time
	// lost is set once the grace period is over, and dead while the host answers no probe.
	lost, dead bool
	// widespread is set while most nodes share its trouble.
	widespread bool
}

// setWidespread gives a node its time afresh when a general outage ends. Nodes do not all return in one instant,
// and what a probe found during the outage says nothing about the one that is a moment behind.
func (s *silence) setWidespread(widespread bool, now time.Time) {
	if s.widespread && !widespread {
		s.dead, s.nextProbe = false, now.Add(cluster.HeartbeatTimeout)
	}
	s.widespread = widespread
}

type lifecycle struct {
	m      *control.Manager
	events record.EventRecorder
	nodes  control.Store[*corev1.Node]
	leases control.Store[*coordinationv1.Lease]
	onNode func(string) []*corev1.Pod
	isDead Prober

	replicaSets control.Store[*appsv1.ReplicaSet]
	deployments control.Store[*appsv1.Deployment]

	started  time.Time
	silences map[types.UID]*silence
}

// A Prober reports whether a node's host answers no server at all.
type Prober func(context.Context, *corev1.Node) bool

// AddLifecycle adds the controller that marks lost and dead nodes, and keeps the taints that follow from conditions.
func AddLifecycle(m *control.Manager, isDead Prober) {
	l := &lifecycle{
		m: m, isDead: isDead, events: m.Recorder("node-controller"), nodes: m.Cache[*corev1.Node](), leases: m.Cache[*coordinationv1.Lease](),
		onNode:      pods.ByNode(m.Cache[*corev1.Pod]()),
		replicaSets: m.Cache[*appsv1.ReplicaSet](), deployments: m.Cache[*appsv1.Deployment](),
	}
	// One pass covers all nodes, since what is done about one depends on how the others are.
	c := control.New(m, "node-lifecycle", 1, l.pass)
	l.nodes.OnEither(func(*corev1.Node) { c.Enqueue(struct{}{}) })
	l.leases.OnEither(func(lease *coordinationv1.Lease) {
		if lease.Namespace == corev1.NamespaceNodeLease {
			c.Enqueue(struct{}{})
		}
	})
}

func (l *lifecycle) pass(ctx context.Context, _ struct{}) (recheckIn time.Duration, _ error) {
	l.probe(ctx)
	nodes, now := l.nodes.All(), l.m.Clock.Now()
	if l.started.IsZero() {
		l.started = now
	}
	silences, troubles := map[types.UID]*silence{}, map[types.UID]time.Time{}
	for _, node := range nodes {
		lease := l.leases.Get(corev1.NamespaceNodeLease, node.Name)
		silent := lease == nil || len(cluster.HeardBy(lease)) == 0
		if ready := condition(node, corev1.NodeReady); ready.Status != corev1.ConditionTrue {
			troubles[node.UID] = ready.LastTransitionTime.Time
		} else if silent {
			troubles[node.UID] = now
		}
		if !silent {
			continue
		}
		s := l.silences[node.UID]
		if s == nil {
			s = &silence{noticed: now, nextProbe: now}
			if lease == nil || now.Sub(l.started) < cluster.HeartbeatTimeout {
				// It has not had its time to be heard.
				s.nextProbe = now.Add(cluster.HeartbeatTimeout)
			}
		}
		left := lastHeard(node, lease, l.started, s.noticed, now).Add(gracePeriod).Sub(now)
		silences[node.UID], s.lost = s, left <= 0
		for _, wait := range []time.Duration{left, max(s.nextProbe.Sub(now), time.Millisecond), s.noticed.Add(failoverDelay).Sub(now)} {
			recheckIn = control.Sooner(recheckIn, wait)
		}
	}
	l.silences = silences
	return recheckIn, control.Each(nodes, func(node *corev1.Node) error {
		since, troubled := troubles[node.UID]
		mayEvict := troubled && !isWidespread(since, troubles, len(nodes))
		if s := silences[node.UID]; s != nil {
			s.setWidespread(!mayEvict, now)
		}
		return client.IgnoreNotFound(l.update(ctx, node, ptr.Deref(silences[node.UID], silence{}), mayEvict, now))
	})
}

// isWidespread reports whether most nodes are in a trouble that began for one of them at the given time. Then the
// fault is likelier ours or the network's, and there is nowhere to go. Nodes that went long before do not count.
func isWidespread(since time.Time, troubles map[types.UID]time.Time, nodes int) bool {
	var together int
	for _, began := range troubles {
		if began.Before(since.Add(-outageSpan)) {
			nodes--
		} else {
			together++
		}
	}
	return 2*together > nodes
}

// probe asks, all at once, the hosts of the silent nodes that are due.
func (l *lifecycle) probe(ctx context.Context) {
	var probes sync.WaitGroup
	now := l.m.Clock.Now()
	for _, node := range l.nodes.All() {
		if s := l.silences[node.UID]; s != nil && !now.Before(s.nextProbe) {
			if s.nextProbe = now.Add(probePeriod); s.lost {
				s.nextProbe = now.Add(lostProbePeriod)
			}
			probes.Go(func() { s.dead = l.isDead(ctx, node) })
		}
	}
	probes.Wait()
}

// lastHeard returns when a silent node last gave a sign of life, which is never before we could have heard it.
func lastHeard(node *corev1.Node, lease *coordinationv1.Lease, started, noticed, now time.Time) time.Time {
	signs := []time.Time{started, noticed.Add(-cluster.HeartbeatTimeout)}
	if lease == nil || lease.Spec.RenewTime == nil || lease.Spec.RenewTime.After(noticed) {
		signs = append(signs, noticed)
	} else {
		signs = append(signs, lease.Spec.RenewTime.Time)
	}
	if posted := condition(node, corev1.NodeReady).LastHeartbeatTime.Time; !posted.After(now) {
		signs = append(signs, posted)
	}
	return slices.MaxFunc(signs, time.Time.Compare)
}

func (l *lifecycle) update(ctx context.Context, node *corev1.Node, s silence, mayEvict bool, now time.Time) error {
	gone := s.lost || s.dead
	if gone && condition(node, corev1.NodeReady).Status != corev1.ConditionUnknown {
		l.events.Eventf(node, corev1.EventTypeNormal, "NodeNotReady", "Node %s status is now: NodeNotReady", node.Name)
		return l.m.ChangeStatus(ctx, node, func(node *corev1.Node) { markUnknown(node, now) })
	}
	var err error
	if taints := wantedTaints(node, s.lost, mayEvict, now); !slices.Equal(taints, node.Spec.Taints) {
		err = l.m.Change(ctx, node, func(node *corev1.Node) { node.Spec.Taints = slices.Clone(taints) })
	}
	if !gone {
		return err
	}
	if s.dead && mayEvict && now.Sub(s.noticed) >= failoverDelay {
		err = errors.Join(err, l.failOver(ctx, node))
	}
	return errors.Join(err, control.Each(pods.Filter(l.onNode(node.Name), pods.Ready), func(pod *corev1.Pod) error {
		l.events.Event(pod, corev1.EventTypeWarning, "NodeNotReady", "Node is not ready")
		return client.IgnoreNotFound(l.m.ChangeStatus(ctx, pod, func(pod *corev1.Pod) {
			pods.SetCondition(pod, corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionFalse, Reason: "NodeNotReady"}, now)
		}))
	}))
}

func condition(node *corev1.Node, kind corev1.NodeConditionType) corev1.NodeCondition {
	if i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind }); i >= 0 {
		return node.Status.Conditions[i]
	}
	return corev1.NodeCondition{}
}

func markUnknown(node *corev1.Node, now time.Time) {
	for _, kind := range []corev1.NodeConditionType{corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeReady} {
		unknown := corev1.NodeCondition{
			Type: kind, Status: corev1.ConditionUnknown, Reason: "NodeStatusUnknown", Message: "The node's agent stopped posting node status.",
			LastHeartbeatTime: condition(node, kind).LastHeartbeatTime, LastTransitionTime: metav1.NewTime(now),
		}
		node.Status.Conditions = append(slices.DeleteFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind }), unknown)
	}
}

// wantedTaints returns a node's taints with those that we manage set right.
func wantedTaints(node *corev1.Node, lost, mayEvict bool, now time.Time) []corev1.Taint {
	holds := func(kind corev1.NodeConditionType) bool { return condition(node, kind).Status == corev1.ConditionTrue }
	ready, taints := condition(node, corev1.NodeReady).Status, slices.Clone(node.Spec.Taints)
	for _, t := range []struct {
		key    string
		effect corev1.TaintEffect
		wanted bool
	}{
		{corev1.TaintNodeNotReady, corev1.TaintEffectNoSchedule, ready == corev1.ConditionFalse},
		{corev1.TaintNodeNotReady, corev1.TaintEffectNoExecute, ready == corev1.ConditionFalse && mayEvict},
		{corev1.TaintNodeUnreachable, corev1.TaintEffectNoSchedule, ready == corev1.ConditionUnknown},
		{corev1.TaintNodeUnreachable, corev1.TaintEffectNoExecute, ready == corev1.ConditionUnknown && lost && mayEvict},
		{corev1.TaintNodeMemoryPressure, corev1.TaintEffectNoSchedule, holds(corev1.NodeMemoryPressure)},
		{corev1.TaintNodeDiskPressure, corev1.TaintEffectNoSchedule, holds(corev1.NodeDiskPressure)},
		{corev1.TaintNodePIDPressure, corev1.TaintEffectNoSchedule, holds(corev1.NodePIDPressure)},
		{corev1.TaintNodeNetworkUnavailable, corev1.TaintEffectNoSchedule, holds(corev1.NodeNetworkUnavailable)},
		{corev1.TaintNodeUnschedulable, corev1.TaintEffectNoSchedule, node.Spec.Unschedulable},
	} {
		is := func(taint corev1.Taint) bool { return taint.Key == t.key && taint.Effect == t.effect }
		if !t.wanted {
			taints = slices.DeleteFunc(taints, is)
		} else if !slices.ContainsFunc(taints, is) {
			taints = append(taints, corev1.Taint{Key: t.key, Effect: t.effect, TimeAdded: new(metav1.NewTime(now))})
		}
	}
	return taints
}
