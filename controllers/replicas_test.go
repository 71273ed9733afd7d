package controllers_test

import (
	"context"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/controllers"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/wherrytest"
)

func TestReplicationControllerAdoptsAndReleases(t *testing.T) {
	s := newSpace(t)
	create[*corev1.Pod](s, "stray", "metadata: {labels: {app: web}}\n"+plainPod)
	s.awaitPods(1)
	rc := create[*corev1.ReplicationController](s, "web", "spec: {replicas: 1, %s}", template("web", ""))
	await(s, "stray", "to be adopted", func(pod *corev1.Pod) bool { return metav1.IsControlledBy(pod, rc) })
	await(s, "web", "to count it", func(rc *corev1.ReplicationController) bool { return rc.Status.ReadyReplicas == 1 })

	edit(s, "stray", func(pod *corev1.Pod) { pod.Labels = nil })
	await(s, "stray", "to be released", func(pod *corev1.Pod) bool { return len(pod.OwnerReferences) == 0 })
	s.awaitPods(2)
}

func rolledOut(d *appsv1.Deployment) bool {
	n, s := *d.Spec.Replicas, d.Status
	return s.ObservedGeneration == d.Generation && s.UpdatedReplicas == n && s.Replicas == n && s.AvailableReplicas == n &&
		progressing("NewReplicaSetAvailable")(d)
}

func progressing(reason string) func(*appsv1.Deployment) bool {
	return func(d *appsv1.Deployment) bool {
		return slices.ContainsFunc(d.Status.Conditions, func(c appsv1.DeploymentCondition) bool { return c.Reason == reason })
	}
}

func (s space) setImage(image string) {
	edit(s, "web", func(d *appsv1.Deployment) { d.Spec.Template.Spec.Containers[0].Image = image })
}

// sizes returns the size of each ReplicaSet, by image and revision.
func (s space) sizes() map[string]int32 {
	sizes := map[string]int32{}
	for _, rs := range list[*appsv1.ReplicaSet](s) {
		sizes[rs.Spec.Template.Spec.Containers[0].Image+"@"+rs.Annotations["deployment.kubernetes.io/revision"]] = *rs.Spec.Replicas
	}
	return sizes
}

func TestRollingUpdateKeepsItsBoundsAndItsHistory(t *testing.T) {
	s := newSpace(t)
	create[*appsv1.Deployment](s, "web", "spec: {replicas: 5, revisionHistoryLimit: 1, strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 1}}, %s}", selected("a"))
	await(s, "web", "to roll out", rolledOut)
	s.watchPods(func(all []*corev1.Pod) {
		if active, ready := pods.Count(all, pods.Active), pods.Count(all, pods.Availability{}.Has); active > 6 || ready < 4 {
			t.Errorf("%d pods are active and %d ready, want at most 6 and at least 4", active, ready)
		}
	})
	for _, step := range []struct {
		image string
		want  map[string]int32
	}{
		{"b", map[string]int32{"a@1": 0, "b@2": 5}},
		{"a", map[string]int32{"b@2": 0, "a@3": 5}},
		{"c", map[string]int32{"a@3": 0, "c@4": 5}},
	} {
		s.setImage(step.image)
		await(s, "web", "to roll out", rolledOut)
		awaitEqual(s, step.want, s.sizes)
	}
	await(s, "web", "to show its revision", func(d *appsv1.Deployment) bool { return d.Annotations["deployment.kubernetes.io/revision"] == "4" })
}

func TestStalledRolloutTimesOutAndScalesInProportion(t *testing.T) {
	s := newSpace(t)
	create[*appsv1.Deployment](s, "web", "spec: {replicas: 10, progressDeadlineSeconds: 2, strategy: {rollingUpdate: {maxSurge: 3, maxUnavailable: 2}}, %s}", selected("a"))
	await(s, "web", "to roll out", rolledOut)
	s.setImage("unready")
	await(s, "web", "to time out", progressing("ProgressDeadlineExceeded"))
	awaitEqual(s, map[string]int32{"a@1": 8, "unready@2": 5}, s.sizes)

	edit(s, "web", func(d *appsv1.Deployment) { d.Spec.Replicas, d.Spec.Paused = new(int32(30)), true })
	awaitEqual(s, map[string]int32{"a@1": 20, "unready@2": 13}, s.sizes)

	s.setImage("a")
	edit(s, "web", func(d *appsv1.Deployment) { d.Spec.Replicas, d.Spec.Paused = new(int32(3)), false })
	await(s, "web", "to roll back", rolledOut)
}

func TestRecreateNeverMixesVersions(t *testing.T) {
	s := newSpace(t)
	s.watchPods(func(all []*corev1.Pod) {
		live := pods.Filter(all, func(pod *corev1.Pod) bool { return !podinfo.Ended(pod) })
		if slices.ContainsFunc(live, func(pod *corev1.Pod) bool { return pod.Spec.Containers[0].Image != live[0].Spec.Containers[0].Image }) {
			t.Error("pods of two versions exist at once")
		}
	})
	create[*appsv1.Deployment](s, "web", "spec: {replicas: 4, strategy: {type: Recreate}, %s}", selected("a"))
	await(s, "web", "to roll out", rolledOut)
	s.setImage("b")
	await(s, "web", "to roll out", rolledOut)
}

// badLink delays what watches deliver, and loses the reply to every third creation of a pod.
type badLink struct {
	http.RoundTripper
	creations *atomic.Int32
}

func (l badLink) RoundTrip(r *http.Request) (*http.Response, error) {
	response, err := l.RoundTripper.RoundTrip(r)
	switch {
	case err != nil || !strings.HasSuffix(r.URL.Path, "/pods"):
	case r.URL.Query().Has("watch"):
		response.Body = slowBody{response.Body}
	case r.Method == http.MethodPost && l.creations.Add(1)%3 == 0:
		response.Body.Close()
		return nil, io.ErrUnexpectedEOF
	}
	return response, err
}

type slowBody struct{ io.ReadCloser }

func (b slowBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	time.Sleep(15 * time.Millisecond)
	return n, err
}

// runControllers returns a function that stops them, and fails the test if that is slow.
func runControllers(t *testing.T, config *rest.Config) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := controllers.Run(ctx, config, controllers.Options{Network: wherrytest.Network}); err != nil {
			t.Errorf("running the controllers: %v", err)
		}
	}()
	stop = func() {
		cancel()
		select {
		case <-done:
		case <-time.After(5 * time.Second):
			t.Error("the controllers do not stop")
		}
	}
	t.Cleanup(stop)
	return stop
}

func TestLaggingCacheAndLostRepliesMakeNoSurplusPods(t *testing.T) {
	t.Parallel()
	config := wherrytest.Start(t, wherrytest.WithoutControllers(), wherrytest.WithNodes(1))
	var creations atomic.Int32
	bad := rest.CopyConfig(config)
	bad.Wrap(func(next http.RoundTripper) http.RoundTripper { return badLink{next, &creations} })
	runControllers(t, bad)

	s := newSpaceIn(t, config)
	create[*appsv1.ReplicaSet](s, "web", "spec: {replicas: 12, %s}", selected("web"))
	await(s, "web", "to be ready", func(rs *appsv1.ReplicaSet) bool {
		return rs.Status.ReadyReplicas == 12 && len(rs.Status.Conditions) == 0
	})
	if n := creations.Load(); n != 12 {
		t.Errorf("%d pods were created, want 12", n)
	}
}
