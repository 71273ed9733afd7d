package controllers_test

import (
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

func (s space) awaitUsed(quota string, want map[string]string) {
	s.Helper()
	awaitEqual(s, want, func() map[string]string {
		q, err := get[*corev1.ResourceQuota](s, quota)
		s.must(err)
		used := map[string]string{}
		for name, amount := range q.Status.Used {
			used[string(name)] = amount.String()
		}
		return used
	})
}

func (s space) wantRefusal(err error, mention string) {
	s.Helper()
	if !strings.Contains(complaint(err), mention) {
		s.Errorf("got the error %v, want one that says %q", err, mention)
	}
}

func TestQuotaHoldsAgainstABurstAndIsGivenBack(t *testing.T) {
	s := newSpace(t)
	create[*corev1.ResourceQuota](s, "few", "spec: {hard: {pods: 7, count/replicasets.apps: 1}}")
	s.awaitUsed("few", map[string]string{"pods": "0", "count/replicasets.apps": "0"})
	s.watchPods(func(all []*corev1.Pod) {
		if n := len(all) - int(pods.Count(all, podinfo.Ended)); n > 7 {
			t.Errorf("%d pods exist under a quota of 7", n)
		}
	})
	rs := create[*appsv1.ReplicaSet](s, "web", "spec: {replicas: 30, %s}", selected("a"))
	s.awaitPods(7)
	await(s, "web", "to say why it is short", func(rs *appsv1.ReplicaSet) bool {
		return slices.ContainsFunc(rs.Status.Conditions, func(c appsv1.ReplicaSetCondition) bool { return strings.Contains(c.Message, "exceeded quota") })
	})
	awaitEqual(s, true, func() bool {
		return slices.ContainsFunc(list[*corev1.Event](s), func(e *corev1.Event) bool { return e.Reason == "FailedCreate" && e.Count > 1 })
	})
	s.awaitUsed("few", map[string]string{"pods": "7", "count/replicasets.apps": "1"})
	s.delete(rs)
	s.awaitUsed("few", map[string]string{"pods": "0", "count/replicasets.apps": "0"})
}

func TestQuotaWeighsObjectsWithinItsScope(t *testing.T) {
	s := newSpace(t)
	create[*corev1.ResourceQuota](s, "cpu", "spec: {hard: {requests.cpu: 1}, scopes: [NotTerminating]}")
	create[*corev1.ResourceQuota](s, "idle", "spec: {hard: {pods: 5}, scopes: [BestEffort]}")
	create[*corev1.ResourceQuota](s, "rest", "spec: {hard: {services.nodeports: 1, secrets: 5, local.storageclass.storage.k8s.io/requests.storage: 1Gi}}")
	s.awaitUsed("cpu", map[string]string{"requests.cpu": "0"})
	s.awaitUsed("idle", map[string]string{"pods": "0"})
	s.awaitUsed("rest", map[string]string{"services.nodeports": "0", "secrets": "0", "local.storageclass.storage.k8s.io/requests.storage": "0"})

	s.wantRefusal(s.api.Create(t.Context(), parse[*corev1.Pod](s, "vague", plainPod)), "must specify requests.cpu for: main")
	create[*corev1.Pod](s, "brief", "spec: {activeDeadlineSeconds: 60, containers: [{name: main, image: web}]}")
	create[*corev1.Pod](s, "sized", sizedPod, "600m", "")
	s.wantRefusal(s.api.Create(t.Context(), parse[*corev1.Pod](s, "more", sizedPod, "600m", "")), "exceeded quota: cpu")
	create[*corev1.Service](s, "web", "spec: {type: NodePort, ports: [{port: 80}]}")
	create[*corev1.PersistentVolumeClaim](s, "data", claimSpec)
	create[*corev1.Secret](s, "key", "")
	s.wantRefusal(s.api.Create(t.Context(), parse[*corev1.Secret](s, "key", "")), "already exists")

	s.awaitUsed("cpu", map[string]string{"requests.cpu": "600m"})
	s.awaitUsed("idle", map[string]string{"pods": "1"})
	s.awaitUsed("rest", map[string]string{"services.nodeports": "1", "secrets": "1", "local.storageclass.storage.k8s.io/requests.storage": "1Gi"})
}

func TestPodThatCannotBeStoppedGivesItsQuotaBack(t *testing.T) {
	s := newSpace(t)
	create[*corev1.ResourceQuota](s, "one", "spec: {hard: {pods: 1, count/pods: 2}}")
	s.awaitUsed("one", map[string]string{"pods": "0", "count/pods": "0"})
	s.delete(create[*corev1.Pod](s, "stranded", sizedPod, "1m", "nodeName: lost, terminationGracePeriodSeconds: 1"))
	s.awaitUsed("one", map[string]string{"pods": "0", "count/pods": "1"})
	create[*corev1.Pod](s, "replacement", plainPod)
}
