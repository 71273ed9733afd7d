package replicaset

import (
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"wherry.dev/wherry/controllers/internal/pods"
)

// A plan is the next move toward the spec. The zero plan means there is nothing to do.
type plan struct {
	Create    int
	Delete    []*corev1.Pod
	RecheckIn time.Duration
}

func decide(rs *appsv1.ReplicaSet, owned []*corev1.Pod, now time.Time) plan {
	active := pods.Filter(owned, pods.Active)
	missing := int(*rs.Spec.Replicas) - len(active)
	switch {
	case rs.DeletionTimestamp != nil || missing == 0:
		return plan{}
	case missing < 0:
		return plan{Delete: pods.LeastMissed(active, min(-missing, pods.Burst), availability(rs, now))}
	}
	if wait := pods.RejectionPause(owned, *rs.Spec.Replicas, now); wait > 0 {
		return plan{RecheckIn: wait}
	}
	return plan{Create: min(missing, pods.Burst)}
}

func availability(rs *appsv1.ReplicaSet, now time.Time) pods.Availability {
	return pods.Availability{MinReadySeconds: rs.Spec.MinReadySeconds, Now: now}
}

func status(rs *appsv1.ReplicaSet, owned []*corev1.Pod, createErr, deleteErr error, now time.Time) appsv1.ReplicaSetStatus {
	active, template := pods.Filter(owned, pods.Active), labels.SelectorFromValidatedSet(rs.Spec.Template.Labels)
	s := appsv1.ReplicaSetStatus{
		ObservedGeneration:   rs.Generation,
		Replicas:             int32(len(active)),
		FullyLabeledReplicas: pods.Count(active, func(pod *corev1.Pod) bool { return template.Matches(labels.Set(pod.Labels)) }),
		ReadyReplicas:        pods.Count(active, pods.Ready),
		AvailableReplicas:    pods.Count(active, availability(rs, now).Has),
		TerminatingReplicas:  new(pods.Count(owned, pods.Terminating)),
		Conditions:           slices.Clone(rs.Status.Conditions),
	}
	isFailure := func(c appsv1.ReplicaSetCondition) bool { return c.Type == appsv1.ReplicaSetReplicaFailure }
	reason, err := "FailedCreate", createErr
	if err == nil {
		reason, err = "FailedDelete", deleteErr
	}
	if err == nil {
		s.Conditions = slices.DeleteFunc(s.Conditions, isFailure)
	} else if !slices.ContainsFunc(s.Conditions, isFailure) {
		// The first message stays: each new one would be a change, and bring on the next attempt at once.
		s.Conditions = append(s.Conditions, appsv1.ReplicaSetCondition{
			Type: appsv1.ReplicaSetReplicaFailure, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(now),
			Reason: reason, Message: err.Error(),
		})
	}
	return s
}
