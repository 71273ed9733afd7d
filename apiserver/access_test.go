package apiserver_test

import (
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// bound returns a user who has a ClusterRole within one namespace.
func bound(t *testing.T, ns, role string) *rest.Config {
	t.Helper()
	user := ns + "-" + role
	ok(admin.RbacV1().RoleBindings(ns).Create(t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: named(role), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: role}, Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user}},
	}, create))(t)
	config := ok(cluster.ConfigFor(user))(t)
	eventually(t, "the role is in force", func() bool {
		return send(t, config, http.MethodGet, "/api/v1/namespaces/"+ns+"/pods", "").code == http.StatusOK
	})
	return config
}

func tokenOf(t *testing.T, ns, account string, spec authenticationv1.TokenRequestSpec) string {
	t.Helper()
	return ok(admin.CoreV1().ServiceAccounts(ns).CreateToken(t.Context(), account, &authenticationv1.TokenRequest{Spec: spec}, create))(t).Status.Token
}

// These say who may read and who may write what, with a resource's group left out. All else is refused.
const (
	anyoneReads  = "clustertrustbundles "
	anyoneWrites = "selfsubjectreviews selfsubjectaccessreviews selfsubjectrulesreviews "
	viewerReads  = `configmaps endpoints endpointslices events limitranges serviceaccounts controllerrevisions networkpolicies pods/log
		pods pods/status services services/status persistentvolumeclaims persistentvolumeclaims/status resourcequotas resourcequotas/status
		replicationcontrollers replicationcontrollers/scale replicationcontrollers/status daemonsets daemonsets/status
		deployments deployments/scale deployments/status replicasets replicasets/scale replicasets/status statefulsets statefulsets/scale statefulsets/status
		horizontalpodautoscalers horizontalpodautoscalers/status cronjobs cronjobs/status jobs jobs/status ingresses ingresses/status
		poddisruptionbudgets poddisruptionbudgets/status `
	editorReaches = "secrets leases pods/attach pods/exec pods/portforward pods/proxy services/proxy "
	editorWrites  = editorReaches + `pods pods/eviction services configmaps events persistentvolumeclaims serviceaccounts serviceaccounts/token
		replicationcontrollers replicationcontrollers/scale daemonsets deployments deployments/scale replicasets replicasets/scale statefulsets statefulsets/scale
		horizontalpodautoscalers cronjobs jobs ingresses networkpolicies poddisruptionbudgets `
	nodeReads  = "nodes services endpointslices networkpolicies ingresses ingressclasses runtimeclasses certificatesigningrequests"
	nodeWrites = "nodes events tokenreviews subjectaccessreviews certificatesigningrequests"
)

// Each request is for an object that is another's or does not exist, or has a body that cannot be read.
// So it is answered with 403, or else gets past authorization and changes nothing.
func TestEachCallerAgainstEachResource(t *testing.T) {
	ns := newNamespace(t)
	ok(admin.CoreV1().Pods(ns).Create(t.Context(), newPod("x"), create))(t)
	callers := map[string]struct {
		config        *rest.Config
		reads, writes string
	}{
		"default service account": {withToken(cluster.Config, tokenOf(t, ns, "default", authenticationv1.TokenRequestSpec{})), anyoneReads, anyoneWrites},
		"viewer":                  {bound(t, ns, "view"), viewerReads, anyoneWrites},
		"editor":                  {bound(t, ns, "edit"), viewerReads + editorReaches, anyoneWrites + editorWrites},
		"node":                    {ok(cluster.ConfigFor("system:node:stranger", "system:nodes"))(t), nodeReads, anyoneWrites + nodeWrites},
	}
	_, lists, _ := admin.ServerGroupsAndResources() // Other tests add and remove groups.
	tried := 0
	for _, list := range lists {
		if strings.Contains(list.GroupVersion, "example") {
			continue
		}
		for _, r := range list.APIResources {
			for method, url := range probes(list.GroupVersion, ns, r) {
				tried++
				try := func(config *rest.Config) int { return send(t, config, method, url, "[").code }
				if code := try(rest.AnonymousClientConfig(cluster.Config)); code != http.StatusUnauthorized {
					t.Errorf("anonymous %s %s: got %d", method, url, code)
				}
				// A pod's images are for its own node alone.
				if code := try(cluster.Config); (code == http.StatusForbidden) != (r.Name == "pods/image") {
					t.Errorf("administrator %s %s: got %d", method, url, code)
				}
				for name, caller := range callers {
					granted := caller.writes
					if method == http.MethodGet {
						granted = caller.reads
					}
					want := slices.Contains(strings.Fields(granted), r.Name)
					if name == "node" && strings.HasPrefix(list.GroupVersion, "metrics.k8s.io/") {
						want = false // Its resources only share their names with Nodes and pods.
					}
					if got := try(caller.config) != http.StatusForbidden; got != want {
						t.Errorf("%s %s %s: allowed is %t, want %t", name, method, url, got, want)
					}
				}
			}
		}
	}
	if tried < 150 {
		t.Errorf("only %d requests were tried", tried)
	}
}

// probes returns a read and a write of a resource, by method, as far as it has them.
func probes(groupVersion, ns string, r metav1.APIResource) map[string]string {
	base := path.Join("/apis", groupVersion)
	if groupVersion == "v1" {
		base = "/api/v1"
	}
	if r.Namespaced {
		base += "/namespaces/" + ns
	}
	resource, subresource, _ := strings.Cut(r.Name, "/")
	object := path.Join(base, resource, "x", subresource)
	urls := map[string]string{}
	if slices.Contains(r.Verbs, "get") {
		urls[http.MethodGet] = object
	}
	switch creates := slices.Contains(r.Verbs, "create"); {
	case creates && subresource == "":
		urls[http.MethodPost] = path.Join(base, resource)
	case creates:
		urls[http.MethodPost] = object
	case slices.Contains(r.Verbs, "update"):
		urls[http.MethodPut] = object
	}
	return urls
}

func TestPathsThatAreNoResources(t *testing.T) {
	t.Parallel()
	anonymous, someone := rest.AnonymousClientConfig(cluster.Config), ok(cluster.ConfigFor("someone"))(t)
	for path, want := range map[string][2]int{
		"/healthz": {200, 200}, "/livez": {200, 200}, "/readyz": {200, 200}, "/version": {200, 200},
		"/api": {401, 200}, "/apis": {401, 200}, "/openapi/v3": {401, 200},
		"/": {401, 403}, "/metrics": {401, 403}, "/debug/pprof/heap": {401, 403}, "/openid/v1/jwks": {401, 403},
	} {
		if got := [2]int{send(t, anonymous, http.MethodGet, path, "").code, send(t, someone, http.MethodGet, path, "").code}; got != want {
			t.Errorf("%s: anonymous and a user without roles get %v, want %v", path, got, want)
		}
	}
	send(t, withToken(cluster.Config, "wrong"), http.MethodGet, "/version", "").want(t, http.StatusUnauthorized)
	send(t, anonymous, http.MethodGet, "/api", "", "X-Remote-User", "admin", "X-Remote-Group", "system:masters").want(t, http.StatusUnauthorized)
}

func TestNobodyGrantsMoreThanTheyHold(t *testing.T) {
	ns := newNamespace(t)
	owner := bound(t, ns, "admin")
	base := "/apis/rbac.authorization.k8s.io/v1/namespaces/" + ns
	role := func(name, resource string) answer {
		return send(t, owner, http.MethodPost, base+"/roles", fmt.Sprintf(`{metadata: {name: %s}, rules: [{apiGroups: [""], resources: [%s], verbs: [delete]}]}`, name, resource))
	}
	binding := func(role string) answer {
		return send(t, owner, http.MethodPost, base+"/rolebindings", "{metadata: {generateName: a}, roleRef: {kind: ClusterRole, name: "+role+"}, subjects: [{kind: User, name: friend}]}")
	}
	role("held", "pods").want(t, http.StatusCreated)
	role("more", "resourcequotas").want(t, http.StatusForbidden, "not currently held")
	send(t, owner, http.MethodPatch, base+"/roles/held", `[{"op":"add","path":"/rules/0/resources/-","value":"nodes"}]`, "Content-Type", "application/json-patch+json").want(t, http.StatusForbidden)
	binding("view").want(t, http.StatusCreated)
	binding("cluster-admin").want(t, http.StatusForbidden, "not currently held")

	post(t, base+"/roles", "{metadata: {name: binder}, rules: [{apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [cluster-admin], verbs: [bind]}]}").want(t, http.StatusCreated)
	post(t, base+"/rolebindings", "{metadata: {name: binder}, roleRef: {kind: Role, name: binder}, subjects: [{kind: User, name: "+ns+"-admin}]}").want(t, http.StatusCreated)
	eventually(t, "the right to bind counts", func() bool { return binding("cluster-admin").code == http.StatusCreated })
}

func TestReadingEverythingIsNotRunningCommands(t *testing.T) {
	ns := newNamespace(t)
	post(t, "/apis/rbac.authorization.k8s.io/v1/clusterroles", `{metadata: {name: read-all}, rules: [{apiGroups: ["*"], resources: ["*"], verbs: [get, list]}]}`).want(t, http.StatusCreated)
	reader := bound(t, ns, "read-all")
	send(t, reader, http.MethodGet, "/api/v1/namespaces/"+ns+"/pods/a/exec?command=id", "").want(t, http.StatusForbidden, "cannot create")

	post(t, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
		"{metadata: {name: read-all}, roleRef: {kind: ClusterRole, name: read-all}, subjects: [{kind: User, name: monitor}]}").want(t, http.StatusCreated)
	monitor := ok(cluster.ConfigFor("monitor"))(t)
	const proxy = "/api/v1/nodes/absent/proxy"
	eventually(t, "the monitor may read from nodes", func() bool { return send(t, monitor, http.MethodGet, proxy+"/metrics", "").code == http.StatusNotFound })
	for _, stream := range []string{"/exec/a/b/c", "/attach/a/b/c", "/portForward/a/b", "/%65xec/a/b/c", "/pods/%2E%2E/exec/a/b/c"} {
		send(t, monitor, http.MethodGet, proxy+stream, "").want(t, http.StatusForbidden, "cannot create")
		fetch(t, proxy+stream).want(t, http.StatusNotFound)
	}
}

func TestImpersonationAndSelfKnowledge(t *testing.T) {
	ns := newNamespace(t)
	viewer := bound(t, ns, "view")
	asViewer := rest.CopyConfig(cluster.Config)
	asViewer.Impersonate.UserName = ns + "-view"
	if got := ok(kubernetes.NewForConfigOrDie(asViewer).AuthenticationV1().SelfSubjectReviews().Create(t.Context(), &authenticationv1.SelfSubjectReview{}, create))(t); got.Status.UserInfo.Username != ns+"-view" {
		t.Errorf("the impersonator is %v", got.Status.UserInfo)
	}
	send(t, asViewer, http.MethodGet, "/api/v1/namespaces/"+ns+"/secrets", "").want(t, http.StatusForbidden)
	send(t, viewer, http.MethodGet, "/api", "", "Impersonate-User", "wherry-admin").want(t, http.StatusForbidden)
	send(t, viewer, http.MethodPost, "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", "spec: {namespace: "+ns+"}").want(t, http.StatusCreated, `"pods/log"`, `"/healthz"`)
}
