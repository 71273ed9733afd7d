package deployment

import (
	"fmt"
	"math"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// Reasons of the Progressing condition. Clients such as kubectl, Helm and Argo CD match on them.
const (
	reasonUpdated     = "ReplicaSetUpdated"
	reasonComplete    = "NewReplicaSetAvailable"
	reasonTimedOut    = "ProgressDeadlineExceeded"
	reasonPaused      = "DeploymentPaused"
	reasonResumed     = "DeploymentResumed"
	reasonCreateError = "ReplicaSetCreateError"
)

type condition = appsv1.DeploymentCondition

func (r rollout) status(createErr error, now time.Time) appsv1.DeploymentStatus {
	all := r.all()
	s := appsv1.DeploymentStatus{
		ObservedGeneration: r.Generation, CollisionCount: r.Status.CollisionCount, Conditions: slices.Clone(r.Status.Conditions),
		Replicas:            sum(all, existing),
		ReadyReplicas:       sum(all, func(rs *appsv1.ReplicaSet) int32 { return rs.Status.ReadyReplicas }),
		AvailableReplicas:   sum(all, func(rs *appsv1.ReplicaSet) int32 { return rs.Status.AvailableReplicas }),
		TerminatingReplicas: new(sum(all, terminating)),
	}
	s.UpdatedReplicas = s.Replicas - sum(r.old, existing)
	s.UnavailableReplicas = max(sum(all, size)-s.AvailableReplicas, 0)

	availability := condition{Status: corev1.ConditionTrue, Reason: "MinimumReplicasAvailable", Message: "Deployment has minimum availability."}
	if s.AvailableReplicas < *r.Spec.Replicas-r.maxUnavailable() {
		availability = condition{Status: corev1.ConditionFalse, Reason: "MinimumReplicasUnavailable", Message: "Deployment does not have minimum availability."}
	}
	setCondition(&s, appsv1.DeploymentAvailable, availability, now)
	setCondition(&s, appsv1.DeploymentProgressing, r.progress(&s, createErr, now), now)
	setCondition(&s, appsv1.DeploymentReplicaFailure, r.failure(), now)
	return s
}

func (r rollout) progress(s *appsv1.DeploymentStatus, createErr error, now time.Time) condition {
	was, subject := find(&r.Status, appsv1.DeploymentProgressing), fmt.Sprintf("Deployment %q", r.Name)
	if r.current != nil {
		subject = fmt.Sprintf("ReplicaSet %q", r.current.Name)
	}
	moving := condition{Status: corev1.ConditionTrue, Reason: reasonUpdated, Message: subject + " is progressing.", LastUpdateTime: metav1.NewTime(now).Rfc3339Copy()}
	isNew := r.current != nil && r.current.Annotations[revisionAnnotation] != r.Annotations[revisionAnnotation]
	switch {
	case ptr.Deref(r.Spec.ProgressDeadlineSeconds, math.MaxInt32) == math.MaxInt32:
		return condition{}
	case r.Spec.Paused && was.Reason == reasonTimedOut:
		return was
	case r.Spec.Paused:
		return condition{Status: corev1.ConditionUnknown, Reason: reasonPaused, Message: "Deployment is paused"}
	case createErr != nil:
		return condition{Status: corev1.ConditionFalse, Reason: reasonCreateError, Message: createErr.Error()}
	case r.complete():
		return condition{Status: corev1.ConditionTrue, Reason: reasonComplete, Message: subject + " has successfully progressed."}
	case was.Reason == reasonPaused:
		return condition{Status: corev1.ConditionUnknown, Reason: reasonResumed, Message: "Deployment is resumed"}
	case was.Reason == reasonComplete && !isNew && r.current != nil && s.Replicas == s.UpdatedReplicas:
		return was // Scaling, or a pod that fails later, is no rollout.
	case was.Reason == "" || was.Reason == reasonComplete || isNew || advanced(&r.Status, s):
		return moving
	case was.Reason == reasonTimedOut && r.current == nil && r.Generation != r.Status.ObservedGeneration:
		return moving // A mended template that must wait for the old pods to go.
	case was.Reason != reasonTimedOut && !now.Before(deadline(r.Deployment, was)):
		return condition{Status: corev1.ConditionFalse, Reason: reasonTimedOut, Message: subject + " has timed out progressing."}
	}
	return was
}

func advanced(before, after *appsv1.DeploymentStatus) bool {
	return after.UpdatedReplicas > before.UpdatedReplicas || after.Replicas-after.UpdatedReplicas < before.Replicas-before.UpdatedReplicas ||
		after.ReadyReplicas > before.ReadyReplicas || after.AvailableReplicas > before.AvailableReplicas
}

func (r rollout) failure() condition {
	for _, rs := range slices.Backward(r.all()) {
		for _, c := range rs.Status.Conditions {
			if c.Type == appsv1.ReplicaSetReplicaFailure {
				return condition{Status: c.Status, Reason: c.Reason, Message: c.Message}
			}
		}
	}
	return condition{}
}

func deadline(d *appsv1.Deployment, progressing condition) time.Time {
	return progressing.LastUpdateTime.Add(time.Duration(*d.Spec.ProgressDeadlineSeconds) * time.Second)
}

// untilDeadline returns when a rollout will have stalled, or zero if none is under way.
func untilDeadline(d *appsv1.Deployment, s *appsv1.DeploymentStatus, now time.Time) time.Duration {
	if c := find(s, appsv1.DeploymentProgressing); c.Reason == reasonUpdated || c.Reason == reasonResumed {
		return max(deadline(d, c).Sub(now), time.Millisecond)
	}
	return 0
}

func find(s *appsv1.DeploymentStatus, kind appsv1.DeploymentConditionType) condition {
	if i := slices.IndexFunc(s.Conditions, func(c condition) bool { return c.Type == kind }); i >= 0 {
		return s.Conditions[i]
	}
	return condition{}
}

// setCondition fills in a condition's times and stores it. The zero condition removes that of the type.
func setCondition(s *appsv1.DeploymentStatus, kind appsv1.DeploymentConditionType, c condition, now time.Time) {
	was := find(s, kind)
	c.Type, c.LastTransitionTime = kind, was.LastTransitionTime
	if c.Status != was.Status {
		c.LastTransitionTime = metav1.NewTime(now)
	}
	if c.LastUpdateTime.IsZero() {
		c.LastUpdateTime = was.LastUpdateTime
		if c.Status != was.Status || c.Reason != was.Reason {
			c.LastUpdateTime = metav1.NewTime(now)
		}
	}
	i := slices.IndexFunc(s.Conditions, func(c condition) bool { return c.Type == kind })
	switch {
	case c.Status == "" && i >= 0:
		s.Conditions = slices.Delete(s.Conditions, i, i+1)
	case c.Status != "" && i >= 0:
		s.Conditions[i] = c
	case c.Status != "":
		s.Conditions = append(s.Conditions, c)
	}
}
