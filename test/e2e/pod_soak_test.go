//go:build soak

package e2e

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"wherry.dev/wherry/internal/podinfo"
)

// podHostState lists all that pods could leave on a host.
const podHostState = `docker ps -aq; docker volume ls -q; grep -c . /proc/mounts; ip -br link | cut -d' ' -f1; ip route
	find /var/lib/wherry/agent/pods /var/log/pods /var/log/containers; ps -e -o comm | grep -c 'idle\|sleep\|shim'`

// describeContainers asks twice, since Docker keeps its list apart from the containers themselves.
const describeContainers = `docker ps -a --no-trunc; docker ps -aq | xargs -r docker inspect -f '{{json .State}}' 2>&1 || true`

func (p *podTest) empty() {
	p.Helper()
	p.must(p.pods().DeleteCollection(p.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	p.eventually("all pods to go", func() (bool, string) {
		list, err := p.pods().List(p.Context(), metav1.ListOptions{})
		return err == nil && len(list.Items) == 0, fmt.Sprint(err, len(list.Items))
	})
}

func TestPodChurnWithKillsLeavesTheHostAsItBegan(t *testing.T) {
	const rounds, batch = 50, 10
	c := newPodCluster(t)
	p := c.podTest
	dir, volume := p.hostDir()
	p.setConfigMap("c", map[string]string{"k": "v"})
	p.output("first", `containers: [{name: app, args: ["true"]}]`)
	p.empty()
	began := p.sh(podHostState)

	random := rand.New(rand.NewPCG(1, 2))
	killSoon := func() {
		time.Sleep(time.Duration(random.IntN(2500)) * time.Millisecond)
		c.kill()
		c.start()
	}
	for round := range rounds {
		var jobs []string
		for n := range batch {
			name, script := fmt.Sprintf("p%d-%d", round, n), "IDLE"
			if n%2 == 0 {
				jobs, script = append(jobs, name), "true"
			}
			p.create(name, `
restartPolicy: Never
containers:
- name: app
  args: ['echo `+name+` >> /h/runs; `+script+`']
  volumeMounts: [{name: host, mountPath: /h}, {name: c, mountPath: /k, subPath: k}, {name: memory, mountPath: /m}]
volumes: [`+volume+`, {name: c, configMap: {name: c}}, {name: memory, emptyDir: {medium: Memory}}]
terminationGracePeriodSeconds: 2`)
		}
		if killSoon(); round%2 == 0 { // The other rounds delete pods that are still starting.
			for _, name := range jobs {
				p.equal("the phase of "+name, string(p.await(name, "finished", podinfo.Ended).Status.Phase), "Succeeded")
			}
		}
		for n := range batch {
			var grace *int64
			if n%3 == 0 {
				grace = new(int64(0))
			}
			if err := p.pods().Delete(t.Context(), fmt.Sprintf("p%d-%d", round, n), metav1.DeleteOptions{GracePeriodSeconds: grace}); !apierrors.IsNotFound(err) {
				p.must(err)
			}
		}
		killSoon()
		p.empty()
	}
	p.eventually("the host to be as it began:\n"+began, func() (bool, string) {
		now := p.sh(podHostState)
		return now == began, now + "\n" + p.sh(describeContainers)
	})
	p.equal("pods that ran twice", p.sh(`sort "$1/runs" | uniq -d`, dir), "")
}

func TestPodsByTheHundredAreMeasuredQuicklyAndLeaveNoGoroutines(t *testing.T) {
	c := newPodCluster(t)
	p := c.podTest
	goroutines := func() int {
		_, after, _ := strings.Cut(string(p.proxy("metrics")), "\ngo_goroutines ")
		n, err := strconv.Atoi(strings.Fields(after)[0])
		p.must(err)
		return n
	}
	const spec = `containers: [{name: app, livenessProbe: {tcpSocket: {port: 1}, initialDelaySeconds: 9999}}]`
	var took []time.Duration
	for n := range 15 {
		w, err := p.pods().Watch(t.Context(), metav1.ListOptions{FieldSelector: fmt.Sprint("metadata.name=one", n)})
		p.must(err)
		began := time.Now()
		p.create(fmt.Sprint("one", n), spec)
		for event := range w.ResultChan() {
			if isReady(event.Object.(*corev1.Pod)) {
				break
			}
		}
		w.Stop()
		took = append(took, time.Since(began))
	}
	slices.Sort(took)
	t.Logf("created to Ready: least %s, median %s", took[0], took[len(took)/2])
	p.empty()
	idle, began := goroutines(), time.Now()

	for n := range 100 {
		p.create(fmt.Sprint("p", n), spec)
	}
	for n := range 100 {
		p.ready(fmt.Sprint("p", n))
	}
	t.Logf("100 pods were Ready after %s", time.Since(began))
	began = time.Now()
	var summary statsapi.Summary
	p.must(json.Unmarshal(p.proxy("stats/summary"), &summary))
	t.Logf("a scrape took %s", time.Since(began))
	if time.Since(began) > time.Second || len(summary.Pods) != 100 || c.docker.sizeScans.Load() > 0 {
		t.Errorf("it covered %d pods and asked Docker for %d measurements", len(summary.Pods), c.docker.sizeScans.Load())
	}
	for _, pod := range summary.Pods {
		if *pod.Memory.WorkingSetBytes == 0 {
			t.Errorf("%s uses no memory", pod.PodRef.Name)
		}
	}
	p.empty()
	p.eventually(fmt.Sprint("about ", idle, " goroutines"), func() (bool, string) {
		n := goroutines()
		return n < idle+30, strconv.Itoa(n)
	})
}

func TestPodRestartsThoughDockerSendsNoEvents(t *testing.T) {
	c := newPodCluster(t)
	c.docker.deaf.Store(true)
	c.kill()
	c.start()
	c.create("p", `containers: [{name: app}]`)
	pod := c.ready("p")
	time.Sleep(10 * time.Second) // The slow listing may take as long as the test's patience.
	c.sh(`docker kill "$1"`, podContainerID(pod))
	c.restarted("p", 1)
}
