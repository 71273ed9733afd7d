package autoscaler

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/podtest"
)

func sizerOf(count int) sizer {
	s := sizer{current: int32(count), tolerance: tolerance{defaultTolerance, defaultTolerance}, now: podtest.Epoch}
	for i := range count {
		pod := podtest.Parse[corev1.Pod]("{metadata: {name: p%d}, spec: {containers: [{name: main, resources: {requests: {cpu: 200m}}}]}}", i)
		pod.Status.StartTime = new(metav1.NewTime(podtest.Epoch.Add(-time.Minute)))
		s.pods = append(s.pods, podtest.SetReady(pod, true, pod.Status.StartTime.Time))
	}
	return s
}

func TestDoubtOnlyDampsAChange(t *testing.T) {
	for _, test := range []struct {
		name string
		// values are for the first of four pods, against a target of 1. The first starting of them are unready.
		values   []float64
		starting int
		want     int32
	}{
		{"double", []float64{2, 2, 2, 2}, 0, 8},
		{"half", []float64{.5, .5, .5, .5}, 0, 2},
		{"within tolerance", []float64{1.05, 1.05, 1.1, 1.1}, 0, 4},
		{"unsampled pods count as idle going up", []float64{3, 3}, 0, 6},
		{"and do not turn it round", []float64{1.5}, 0, 4},
		{"unsampled pods count as busy going down", []float64{.1, .1}, 0, 3},
		{"the work of starting is no load", []float64{9, 9, 1, 1}, 2, 4},
	} {
		s, samples := sizerOf(4), map[string]podSample{}
		for i, value := range test.values {
			samples[s.pods[i].Name] = podSample{value, podtest.Epoch}
			podtest.SetReady(s.pods[i], i >= test.starting, podtest.Epoch.Add(-time.Minute))
		}
		if got, _, err := s.perPod(samples, func(*corev1.Pod) (float64, error) { return 1, nil }); got != test.want || err != nil {
			t.Errorf("%s: got %d and %v, want %d", test.name, got, err, test.want)
		}
	}
}

func TestBehaviourPacesTheSizes(t *testing.T) {
	for _, test := range []struct {
		behavior string
		proposal int32
		// want has the size after each period, starting from 10.
		want []int32
	}{
		{"", 100, []int32{20, 40, 50}},
		{"", 0, append(slices.Repeat([]int32{10}, 20), 2)},
		{"scaleUp: {selectPolicy: Disabled}", 100, []int32{10, 10}},
		{"scaleUp: {selectPolicy: Min, stabilizationWindowSeconds: 30}", 100, []int32{10, 10, 14, 18}},
		{"scaleDown: {stabilizationWindowSeconds: 0, policies: [{type: Percent, value: 25, periodSeconds: 30}]}", 0, []int32{7, 7, 5, 5, 3}},
	} {
		spec := podtest.Parse[autoscalingv2.HorizontalPodAutoscalerSpec]("{minReplicas: 2, maxReplicas: 50, behavior: {%s}}", test.behavior)
		current, now := int32(10), podtest.Epoch
		var past memory
		var got []int32
		for range test.want {
			size, _, _ := past.decide(spec, current, test.proposal, now)
			past.changes = append(past.changes, sample{now, size - current})
			got, current, now = append(got, size), size, now.Add(period)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("{%s} toward %d: got %v, want %v", test.behavior, test.proposal, got, test.want)
		}
	}
}

func TestEachMetricsAPIIsRead(t *testing.T) {
	const usage = `{"metadata": {"name": "p%d"}, "timestamp": "2030-03-01T12:00:00Z", "window": "15s", "containers": [{"name": "main", "usage": {"cpu": "300m"}}]}`
	items := map[string]string{
		"/apis/metrics.k8s.io/v1beta1/namespaces/ns/pods?labelSelector=app": fmt.Sprintf(usage+","+usage, 0, 1),
		"/apis/custom.metrics.k8s.io/v1beta1/namespaces/ns/pods/*/requests?labelSelector=app": `{"describedObject": {"name": "p0"}, "value": "10"},
			{"describedObject": {"name": "p1"}, "value": "40"}`,
		"/apis/external.metrics.k8s.io/v1beta1/namespaces/ns/backlog?labelSelector=queue=mail": `{"value": "30"}, {"value": "40"}`,
		"/apis/custom.metrics.k8s.io/v1beta2/namespaces/ns/services/web/hits?labelSelector=":   `{"value": "90"}`,
		"/apis/custom.metrics.k8s.io/v1beta2/namespaces/ns/metrics/hits?labelSelector=":        `{"value": "80"}`,
	}
	discovered := map[string]string{"/api": `{"versions": ["v1"]}`, "/apis": "{}", "/api/v1": `{"groupVersion": "v1", "resources": [
		{"name": "services", "kind": "Service", "namespaced": true}, {"name": "namespaces", "kind": "Namespace"}]}`}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if document, ok := discovered[r.URL.Path]; ok {
			fmt.Fprint(w, document)
		} else if found, ok := items[r.URL.Path+"?labelSelector="+r.URL.Query().Get("labelSelector")]; ok {
			fmt.Fprintf(w, `{"items": [%s]}`, found)
		} else {
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	m, err := control.NewManager(t.Context(), &rest.Config{Host: server.URL})
	if err == nil {
		err = m.Kinds.Refresh()
	}
	if err != nil {
		t.Fatal(err)
	}
	g := gauge{sizer: sizerOf(2), namespace: "ns", selector: "app", kinds: m.Kinds, api: m.Kinds.Discovery.RESTClient()}
	const hits = "metric: {name: hits}, describedObject: {apiVersion: v1, "
	const backlog = "metric: {name: backlog, selector: {matchLabels: {queue: mail}}}"
	for spec, want := range map[string]int32{
		"resource: {name: cpu, target: {averageUtilization: 50}}":                       6,
		"containerResource: {name: cpu, container: main, target: {averageValue: 200m}}": 3,
		"pods: {metric: {name: requests}, target: {averageValue: 10}}":                  5,
		"external: {" + backlog + ", target: {averageValue: 10}}":                       7,
		"object: {" + hits + "kind: Service, name: web}, target: {value: 30}}":          6,
		"object: {" + hits + "kind: Namespace, name: ns}, target: {averageValue: 10}}":  8,
		"external: {" + backlog + ", target: {value: 35}}":                              4,
	} {
		if got, err := g.read(t.Context(), *podtest.Parse[autoscalingv2.MetricSpec]("%s", spec)); got.size != want || err != nil {
			t.Errorf("%s: got %d and %v, want %d", spec, got.size, err, want)
		}
	}
	for _, selector := range []string{`{matchLabels: {queue: "mail,b=c"}}`, "{matchExpressions: [{key: queue, operator: Like}]}"} {
		for _, source := range []string{"external", "pods"} {
			spec := podtest.Parse[autoscalingv2.MetricSpec]("%s: {metric: {name: requests, selector: %s}, target: {averageValue: 10}}", source, selector)
			if _, err := g.read(t.Context(), *spec); err == nil || !strings.Contains(err.Error(), "selector is malformed") {
				t.Errorf("%s with the selector %s: got %v, want it refused", source, selector, err)
			}
		}
	}
}

func TestAMalformedSelectorGivesTheSameErrorEachTime(t *testing.T) {
	selector, messages := &metav1.LabelSelector{MatchLabels: map[string]string{"a": "!", "b": "?", "c": "*"}}, sets.New[string]()
	for range 50 {
		messages.Insert(fmt.Sprint(new(values).fetch(t.Context(), nil, "labelSelector", selector)))
	}
	if len(messages) != 1 {
		t.Errorf("got the errors %q", sets.List(messages))
	}
}

func TestAnAutoscalerMadeAgainStartsAfresh(t *testing.T) {
	var r reconciler
	hpa := &autoscaler{}
	hpa.UID = "first"
	first, _ := r.recall(hpa)
	if again, _ := r.recall(hpa); again != first {
		t.Error("an autoscaler forgot its past")
	}
	hpa.UID = "second"
	if second, _ := r.recall(hpa); second == first {
		t.Error("a new autoscaler began with the past of an old one")
	}
}

func TestAutoscalersThatBeginTogetherKeepPhasesOfTheirOwn(t *testing.T) {
	var r reconciler
	var phases []time.Duration
	for i := range 500 {
		hpa := &autoscaler{}
		hpa.Name = fmt.Sprint(i)
		_, phase := r.recall(hpa)
		phases = append(phases, phase)
		if _, next := r.recall(hpa); next < period || next > period+period/10 {
			t.Fatalf("the second pass asked for a third in %v", next)
		}
	}
	if first, last := slices.Min(phases), slices.Max(phases); last > period || last-first < period*2/3 {
		t.Errorf("the second passes come after %v to %v", first, last)
	}
}
