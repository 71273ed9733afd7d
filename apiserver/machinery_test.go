package apiserver_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

const deployment = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  paused: true
  selector: {matchLabels: {app: web}}
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: a, image: "a:1"}]}}
`

func TestEveryPatchType(t *testing.T) {
	path := "/apis/apps/v1/namespaces/" + newNamespace(t) + "/deployments"
	post(t, path, deployment).want(t, http.StatusCreated, `"generation":1`, `"replicas":1`)
	path += "/web"
	patch(t, path, "json-patch+json", `[{"op":"replace","path":"/spec/replicas","value":2}]`).want(t, http.StatusOK, `"replicas":2`, `"generation":2`)
	patch(t, path, "merge-patch+json", `{"metadata":{"labels":{"a":"b"}}}`).want(t, http.StatusOK, `"a":"b"`, `"generation":2`)
	patch(t, path, "strategic-merge-patch+json", `{"spec":{"template":{"spec":{"containers":[{"name":"b","image":"b:1"}]}}}}`).want(t, http.StatusOK, `"a:1"`, `"b:1"`)
	patch(t, path+"/scale", "merge-patch+json", `{"spec":{"replicas":5}}`).want(t, http.StatusOK, `"kind":"Scale"`, `"selector":"app=web"`)
	patch(t, path+"/scale", "merge-patch+json", `{"spec":{"replicas":-1}}`).want(t, http.StatusUnprocessableEntity, "spec.replicas")
	patch(t, path+"/status", "merge-patch+json", `{"spec":{"replicas":9},"status":{"collisionCount":7}}`).want(t, http.StatusOK, `"replicas":5`, `"collisionCount":7`)
	patch(t, path, "merge-patch+json", `{"status":{"collisionCount":8}}`).want(t, http.StatusOK, `"collisionCount":7`)
}

func TestServerSideApplyMergesByListKey(t *testing.T) {
	path := "/api/v1/namespaces/" + newNamespace(t) + "/services/web?fieldManager="
	service := func(port string) string {
		return `{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {ports: [` + port + `]}}`
	}
	version := regexp.MustCompile(`"resourceVersion":"\d+"`)

	patch(t, path+"one", "apply-patch+yaml", service(`{name: a, port: 1}`)).want(t, http.StatusCreated)
	both := patch(t, path+"two", "apply-patch+yaml", service(`{name: b, port: 2}`)).want(t, http.StatusOK, `"port":1`, `"port":2`)
	patch(t, path+"two", "apply-patch+yaml", service(`{name: b, port: 2}`)).want(t, http.StatusOK, version.FindString(both.body))
	patch(t, path+"two", "apply-patch+yaml", service(`{name: c, port: 1}`)).want(t, http.StatusConflict, `conflict with \"one\"`)
	if left := patch(t, path+"two", "apply-patch+yaml", service(`{name: c, port: 3}`)).want(t, http.StatusOK); strings.Contains(left.body, `"port":2`) {
		t.Errorf("a port that its manager dropped is still there: %s", left.body)
	}
}

func TestStrictValidationNamesUnknownAndDuplicateFields(t *testing.T) {
	path := "/api/v1/namespaces/" + newNamespace(t) + "/configmaps?fieldValidation=Strict"
	post(t, path, "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, date: {}}").want(t, http.StatusBadRequest, `unknown field \"date\"`)
	post(t, path, "{apiVersion: v1, kind: ConfigMap, metadata: {name: a, name: b}}").want(t, http.StatusBadRequest, "already set")
}

func TestEncodings(t *testing.T) {
	ns := newNamespace(t)
	config := rest.CopyConfig(cluster.Config)
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf
	secret := &corev1.Secret{ObjectMeta: named("a"), StringData: map[string]string{"key": "value"}}
	if got := ok(kubernetes.NewForConfigOrDie(config).CoreV1().Secrets(ns).Create(t.Context(), secret, create))(t); string(got.Data["key"]) != "value" || got.StringData != nil {
		t.Errorf("stringData was not merged into data: %v", got)
	}
	path := "/api/v1/namespaces/" + ns + "/secrets"
	fetch(t, path+"/a", "Accept", "application/yaml").want(t, http.StatusOK, "kind: Secret\n", "key: dmFsdWU=")
	fetch(t, path, "Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").want(t, http.StatusOK, `"cells":["a","Opaque",1,`)
	fetch(t, path, "Accept", "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io").want(t, http.StatusOK, `"name":"a"`)
	fetch(t, path).want(t, http.StatusOK, `"kind":"SecretList"`, `"items":[{"metadata"`)
	send(t, cluster.Config, http.MethodPost, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", `{spec: {nonResourceAttributes: {path: /, verb: get}}}`,
		"Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").want(t, http.StatusNotAcceptable)
}

func TestPagesAreOneSnapshot(t *testing.T) {
	secrets := admin.CoreV1().Secrets(newNamespace(t))
	for _, name := range []string{"a", "b", "c"} {
		ok(secrets.Create(t.Context(), &corev1.Secret{ObjectMeta: named(name)}, create))(t)
	}
	first := ok(secrets.List(t.Context(), metav1.ListOptions{Limit: 2}))(t)
	must(t, secrets.Delete(t.Context(), "c", remove))
	rest := ok(secrets.List(t.Context(), metav1.ListOptions{Limit: 2, Continue: first.Continue}))(t)
	if len(first.Items) != 2 || *first.RemainingItemCount != 1 || len(rest.Items) != 1 || rest.Continue != "" {
		t.Errorf("got the pages %v and %v", first, rest)
	}
}

func TestFinalizersAndPreconditions(t *testing.T) {
	maps := admin.CoreV1().ConfigMaps(newNamespace(t))
	held := ok(maps.Create(t.Context(), &corev1.ConfigMap{Name: "a", Finalizers: []string{"example.com/hold"}}, create))(t)
	refused(t, errOf(maps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: named("a")}, create)), metav1.StatusReasonAlreadyExists, `configmaps "a"`)
	refused(t, maps.Delete(t.Context(), "a", *metav1.NewPreconditionDeleteOptions("another")), metav1.StatusReasonConflict, "UID")
	must(t, maps.Delete(t.Context(), "a", remove))
	refused(t, errOf(maps.Update(t.Context(), held, update)), metav1.StatusReasonConflict, "has been modified")

	held = ok(maps.Get(t.Context(), "a", get))(t)
	held.Finalizers = nil
	ok(maps.Update(t.Context(), held, update))(t)
	refused(t, errOf(maps.Get(t.Context(), "a", get)), metav1.StatusReasonNotFound, `configmaps "a"`)
}

func TestFieldSelectors(t *testing.T) {
	pods := admin.CoreV1().Pods(newNamespace(t))
	bound := newPod("bound")
	bound.Spec.NodeName = "somewhere"
	ok(pods.Create(t.Context(), bound, create))(t)
	ok(pods.Create(t.Context(), newPod("free"), create))(t)
	if got := ok(pods.List(t.Context(), metav1.ListOptions{FieldSelector: "spec.nodeName=,status.phase=Pending"}))(t).Items; len(got) != 1 || got[0].Name != "free" {
		t.Errorf("selected %v", got)
	}
	refused(t, errOf(pods.List(t.Context(), metav1.ListOptions{FieldSelector: "spec.nope=a"})), metav1.StatusReasonBadRequest, "spec.nope")
}

func TestBothEventAPIsShareOneStore(t *testing.T) {
	ns := newNamespace(t)
	legacy, modern := "/api/v1/namespaces/"+ns+"/events", "/apis/events.k8s.io/v1/namespaces/"+ns+"/events"
	post(t, legacy, `{metadata: {name: a}, involvedObject: {kind: Pod, name: p, namespace: `+ns+`}, message: hello}`).want(t, http.StatusCreated)
	fetch(t, modern+"?fieldSelector=regarding.name=p").want(t, http.StatusOK, `"apiVersion":"events.k8s.io/v1"`, `"note":"hello"`)
	patch(t, modern+"/a", "merge-patch+json", `{"metadata":{"labels":{"seen":"yes"}}}`).want(t, http.StatusOK)
	fetch(t, legacy+"?labelSelector=seen").want(t, http.StatusOK, `"message":"hello"`)
	fetch(t, modern+"?watch=1&timeoutSeconds=1").want(t, http.StatusOK, `"type":"ADDED"`, `"note":"hello"`)
	send(t, cluster.Config, http.MethodDelete, modern, "").want(t, http.StatusOK)
	fetch(t, legacy+"/a").want(t, http.StatusNotFound)
}

func TestAV1ClientKeepsWhatOnlyV2CanSay(t *testing.T) {
	ns := newNamespace(t)
	post(t, "/apis/autoscaling/v2/namespaces/"+ns+"/horizontalpodautoscalers", `
metadata: {name: a}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: a}
  maxReplicas: 2
  metrics: [{type: Pods, pods: {metric: {name: queue}, target: {type: AverageValue, averageValue: "3"}}}]`).want(t, http.StatusCreated)
	patch(t, "/apis/autoscaling/v1/namespaces/"+ns+"/horizontalpodautoscalers/a", "merge-patch+json", `{"spec":{"targetCPUUtilizationPercentage":40}}`).want(t, http.StatusOK)
	got := ok(admin.AutoscalingV2().HorizontalPodAutoscalers(ns).Get(t.Context(), "a", get))(t)
	if m := got.Spec.Metrics; len(m) != 2 || m[0].Pods.Metric.Name != "queue" || *m[1].Resource.Target.AverageUtilization != 40 || len(got.Annotations) > 0 {
		t.Errorf("got %v", got)
	}
}

func TestOversizedInputIsRefused(t *testing.T) {
	ns := newNamespace(t)
	configMaps := "/api/v1/namespaces/" + ns + "/configmaps"
	bomb := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("a%d: &a%d [%s]\n", i, i, strings.TrimSuffix(strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 9), ", "))
	}
	post(t, configMaps, bomb).want(t, http.StatusRequestEntityTooLarge, "aliases")
	post(t, configMaps, "a: "+strings.Repeat("[", 10001)+strings.Repeat("]", 10001)).want(t, http.StatusBadRequest, "depth")
	post(t, configMaps, "a: "+strings.Repeat("x", 3<<20)).want(t, http.StatusRequestEntityTooLarge)
	post(t, configMaps, "{metadata: {name: a}, data: {a: "+strings.Repeat("x", 1<<20+1)+"}}").want(t, http.StatusUnprocessableEntity, "1048576")
	large := post(t, "/apis/apps/v1/namespaces/"+ns+"/controllerrevisions", "{metadata: {name: a}, data: {a: "+strings.Repeat("x", 2<<20)+"}}")
	if large.want(t, http.StatusRequestEntityTooLarge, "1572864"); strings.Contains(large.body, "etcd") {
		t.Errorf("the refusal quotes the store: %s", large.body)
	}
}

// A few large strings can multiply as well as many small lists can.
func TestAliasesOfLargeStringsAreRefused(t *testing.T) {
	ns := newNamespace(t)
	bomb := "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a, ", 500) + "]\n"
	post(t, "/api/v1/namespaces/"+ns+"/configmaps", bomb).want(t, http.StatusRequestEntityTooLarge, "aliases")
	patch(t, "/api/v1/namespaces/"+ns+"/configmaps/a?fieldManager=a", "apply-patch+yaml", bomb).want(t, http.StatusRequestEntityTooLarge, "aliases")
	post(t, "/api/v1/namespaces/"+ns+"/configmaps", "{metadata: {name: &n a}, data: {a: *n}}").want(t, http.StatusCreated, `"a":"a"`)
}

func TestEveryGroupVersionIsDescribed(t *testing.T) {
	t.Parallel()
	plain := discovery.NewDiscoveryClientForConfigOrDie(cluster.Config)
	plain.UseLegacyDiscovery = true
	described := ok(admin.OpenAPIV3().Paths())(t)
	for _, gv := range metav1.ExtractGroupVersions(ok(plain.ServerGroups())(t)) {
		path := "apis/" + gv
		if gv == "v1" {
			path = "api/v1"
		}
		if strings.Contains(gv, "example") {
			// Other tests add and remove these.
			continue
		}
		if described[path] == nil {
			t.Fatalf("%s is not in /openapi/v3", gv)
		}
		if schema := string(ok(described[path].Schema(runtime.ContentTypeJSON))(t)); !strings.Contains(schema, "x-kubernetes-group-version-kind") || strings.Contains(schema, "__internal") {
			t.Errorf("the schema of %s names no kind, or an internal version", gv)
		}
	}
	if definitions := ok(admin.OpenAPISchema())(t).Definitions.AdditionalProperties; len(definitions) < 400 {
		t.Errorf("OpenAPI v2 has only %d definitions", len(definitions))
	}
	if version := ok(admin.ServerVersion())(t).GitVersion; !regexp.MustCompile(`^v1\.38\.\d+\+wherry[.\w]*$`).MatchString(version) {
		t.Errorf("the version is %s", version)
	}
}

func TestBookmarksGoOnlyToThoseWhoAllowThem(t *testing.T) {
	ns := newNamespace(t)
	plain := ok(admin.CoreV1().LimitRanges(ns).Watch(t.Context(), metav1.ListOptions{}))(t)
	defer plain.Stop()
	// A consistent read from a cache that is behind asks etcd for progress.
	for range 8 {
		t.Cleanup(ok(admin.AppsV1().ControllerRevisions(ns).Watch(t.Context(), metav1.ListOptions{}))(t).Stop)
	}
	for i := range 10 {
		ok(admin.CoreV1().Secrets(ns).Create(t.Context(), &corev1.Secret{ObjectMeta: named(fmt.Sprint("s", i))}, create))(t)
		ok(admin.AppsV1().ControllerRevisions(ns).List(t.Context(), metav1.ListOptions{}))(t)
	}
	ok(admin.CoreV1().LimitRanges(ns).Create(t.Context(), &corev1.LimitRange{ObjectMeta: named("a")}, create))(t)
	if got := next(t, plain); got != "ADDED a" {
		t.Errorf("the first event is %s", got)
	}
}

func TestApplyCreatesAPodAndOwnsAScale(t *testing.T) {
	ns := newNamespace(t)
	patch(t, "/api/v1/namespaces/"+ns+"/pods/a?fieldManager=a", "apply-patch+yaml",
		"{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {schedulerName: nobody, containers: [{name: a, image: a}]}}").want(t, http.StatusCreated, "kube-api-access")
	path := "/apis/apps/v1/namespaces/" + ns + "/deployments/web"
	patch(t, path+"?fieldManager=chart", "apply-patch+yaml", deployment).want(t, http.StatusCreated)
	patch(t, path+"/scale?fieldManager=scaler&force=true", "apply-patch+yaml", "{apiVersion: autoscaling/v1, kind: Scale, metadata: {name: web}, spec: {replicas: 3}}").want(t, http.StatusOK)
	patch(t, path+"?fieldManager=chart", "apply-patch+yaml", deployment).want(t, http.StatusOK, `"replicas":3`)
	patch(t, path+"?fieldManager=chart", "apply-patch+yaml", deployment+"  replicas: 1").want(t, http.StatusConflict, "scaler")
}

func TestApplyWorksAcrossVersionsOfOneKind(t *testing.T) {
	ns := newNamespace(t)
	apply := func(version, spec string) answer {
		return patch(t, "/apis/autoscaling/"+version+"/namespaces/"+ns+"/horizontalpodautoscalers/a?fieldManager="+version, "apply-patch+yaml",
			"{apiVersion: autoscaling/"+version+", kind: HorizontalPodAutoscaler, metadata: {name: a}, spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: a}, "+spec+"}}")
	}
	apply("v1", "maxReplicas: 2").want(t, http.StatusCreated)
	apply("v2", "maxReplicas: 3").want(t, http.StatusConflict, "maxReplicas")
	apply("v2", "maxReplicas: 2, minReplicas: 2").want(t, http.StatusOK, `"minReplicas":2`)
}
