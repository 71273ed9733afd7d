package apiserver_test

import (
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/discovery"
)

const crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"

// defineWidgets serves widgets in a group, and returns their path in a namespace.
func defineWidgets(t *testing.T, group, ns string) string {
	t.Helper()
	post(t, crds, fmt.Sprintf(`
metadata: {name: widgets.%[1]s}
spec:
  group: %[1]s
  scope: Namespaced
  names: {plural: widgets, kind: Widget}
  versions:
  - name: v1
    served: true
    storage: true
    selectableFields: [{jsonPath: .spec.size}]
    subresources: {status: {}, scale: {specReplicasPath: .spec.size, statusReplicasPath: .status.size}}
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            x-kubernetes-validations: [{rule: self.size <= 10, message: widgets are small}]
            properties: {size: {type: integer, default: 3, description: How big it is.}}
          status: {type: object, properties: {size: {type: integer}}}`, group)).want(t, http.StatusCreated)
	path := "/apis/" + group + "/v1/namespaces/" + ns + "/widgets"
	eventually(t, "widgets are served", func() bool { return fetch(t, path).code == http.StatusOK })
	return path
}

func TestCustomResourcesInFull(t *testing.T) {
	path := defineWidgets(t, "full.example", newNamespace(t))
	const widget = "{apiVersion: full.example/v1, kind: Widget, metadata: {name: a}, spec: {%s}}"
	post(t, path, fmt.Sprintf(widget, "size: 11")).want(t, http.StatusUnprocessableEntity, "widgets are small")
	post(t, path+"?fieldValidation=Strict", fmt.Sprintf(widget, "colour: red")).want(t, http.StatusBadRequest, "spec.colour")
	patch(t, path+"/a?fieldManager=a", "apply-patch+yaml", fmt.Sprintf(widget, "")).want(t, http.StatusCreated, `"size":3`)
	patch(t, path+"/a/status", "merge-patch+json", `{"status":{"size":1}}`).want(t, http.StatusOK)
	patch(t, path+"/a/scale", "merge-patch+json", `{"spec":{"replicas":4}}`).want(t, http.StatusOK, `"spec":{"replicas":4},"status":{"replicas":1}`)
	fetch(t, path+"?fieldSelector=spec.size=4").want(t, http.StatusOK, `"name":"a"`)
}

func TestADefinitionComesAndGoesEverywhere(t *testing.T) {
	defineWidgets(t, "brief.example", newNamespace(t))
	views := map[string]func() answer{
		"plain discovery":      func() answer { return fetch(t, "/apis") },
		"aggregated discovery": func() answer { return fetch(t, "/apis", "Accept", discovery.AcceptV2) },
		"APIServices":          func() answer { return fetch(t, "/apis/apiregistration.k8s.io/v1/apiservices") },
		"OpenAPI v2":           func() answer { return fetch(t, "/openapi/v2") },
		"OpenAPI v3":           func() answer { return fetch(t, "/openapi/v3") },
	}
	for name, view := range views {
		eventually(t, "it is in "+name, func() bool { return strings.Contains(view().body, "brief.example") })
	}
	fetch(t, "/openapi/v3/apis/brief.example/v1").want(t, http.StatusOK, "How big it is.")
	send(t, cluster.Config, http.MethodDelete, crds+"/widgets.brief.example", "").want(t, http.StatusOK)
	for name, view := range views {
		eventually(t, "it is gone from "+name, func() bool { return !strings.Contains(view().body, "brief.example") })
	}
}

func TestCustomResourcesAreCollected(t *testing.T) {
	ns := newNamespace(t)
	path := defineWidgets(t, "owned.example", ns)
	const widget = "{apiVersion: owned.example/v1, kind: Widget, metadata: {name: %s, ownerReferences: [%s]}}"
	owner := post(t, path, fmt.Sprintf(widget, "owner", "")).want(t, http.StatusCreated)
	uid := regexp.MustCompile(`"uid":"([^"]+)"`).FindStringSubmatch(owner.body)[1]
	post(t, path, fmt.Sprintf(widget, "dependent", "{apiVersion: owned.example/v1, kind: Widget, name: owner, uid: "+uid+"}")).want(t, http.StatusCreated)
	post(t, path, fmt.Sprintf(widget, "bystander", "")).want(t, http.StatusCreated)

	send(t, cluster.Config, http.MethodDelete, path+"/owner", "").want(t, http.StatusOK)
	eventually(t, "the dependent is gone", func() bool { return fetch(t, path+"/dependent").code == http.StatusNotFound })
	fetch(t, path+"/bystander").want(t, http.StatusOK)

	must(t, admin.CoreV1().Namespaces().Delete(t.Context(), ns, remove))
	eventually(t, "the namespace is gone", func() bool { return fetch(t, "/api/v1/namespaces/"+ns).code == http.StatusNotFound })
	fetch(t, path+"/bystander").want(t, http.StatusNotFound)
}

const admissionAPI = "/apis/admissionregistration.k8s.io/v1/"

// only is a selector and rule for the ConfigMaps of one namespace.
func only(ns, rulesKey string) string {
	return fmt.Sprintf(`namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %s}}, %s: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}]`, ns, rulesKey)
}

// awaitAdmission waits until the creation of a ConfigMap gets an answer that mentions a text.
func awaitAdmission(t *testing.T, ns, name, mention string) {
	t.Helper()
	eventually(t, "admission says "+mention, func() bool {
		return strings.Contains(post(t, "/api/v1/namespaces/"+ns+"/configmaps?dryRun=All", "metadata: {name: "+name+"}").body, mention)
	})
}

// webhookFor configures a server as the webhook for the ConfigMaps of a namespace.
func webhookFor(ns string, server *httptest.Server, path string) string {
	ca := base64.StdEncoding.EncodeToString(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	return fmt.Sprintf(`{metadata: {name: %s}, webhooks: [{name: a.b.example, admissionReviewVersions: [v1], sideEffects: None, timeoutSeconds: 30,
  clientConfig: {url: "%s/%s", caBundle: %s}, %s}]}`, ns, server.URL, path, ca, only(ns, "rules"))
}

func TestWebhooksMutateAndRefuse(t *testing.T) {
	ns := newNamespace(t)
	hook := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			t.Error(err)
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		if r.URL.Path == "/mutating" {
			review.Response.PatchType, review.Response.Patch = new(admissionv1.PatchTypeJSONPatch), []byte(`[{"op":"add","path":"/data","value":{"by":"the-webhook"}}]`)
		} else if review.Request.Name == "bad" {
			review.Response.Allowed, review.Response.Result = false, &metav1.Status{Message: "not that name"}
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(review)
	}))
	defer hook.Close()
	for _, kind := range []string{"mutating", "validating"} {
		post(t, admissionAPI+kind+"webhookconfigurations", webhookFor(ns, hook, kind)).want(t, http.StatusCreated)
	}
	awaitAdmission(t, ns, "good", "the-webhook")
	awaitAdmission(t, ns, "bad", "not that name")
}

func TestPoliciesMutateAndRefuse(t *testing.T) {
	ns := newNamespace(t)
	post(t, "/api/v1/namespaces/"+ns+"/secrets", "metadata: {name: bad}").want(t, http.StatusCreated)
	match := "matchConstraints: {" + only(ns, "resourceRules") + "}"
	for resource, spec := range map[string]string{
		"validatingadmissionpolicies":       match + `, paramKind: {apiVersion: v1, kind: Secret}, validations: [{expression: "object.metadata.name != params.metadata.name", message: not that name}]`,
		"validatingadmissionpolicybindings": "policyName: " + ns + ", validationActions: [Deny], paramRef: {name: bad, parameterNotFoundAction: Allow}",
		"mutatingadmissionpolicies":         match + `, reinvocationPolicy: Never, mutations: [{patchType: ApplyConfiguration, applyConfiguration: {expression: 'Object{data: {"by": "the-policy"}}'}}]`,
		"mutatingadmissionpolicybindings":   "policyName: " + ns,
	} {
		post(t, admissionAPI+resource, "{metadata: {name: "+ns+"}, spec: {"+spec+"}}").want(t, http.StatusCreated)
	}
	awaitAdmission(t, ns, "good", "the-policy")
	awaitAdmission(t, ns, "bad", "not that name")
}

func TestAPolicyIsTypeChecked(t *testing.T) {
	ns := newNamespace(t)
	post(t, admissionAPI+"validatingadmissionpolicies", "{metadata: {name: "+ns+"}, spec: {matchConstraints: {"+only(ns, "resourceRules")+`}, validations: [{expression: "object.dta.size() > 0"}]}}`).want(t, http.StatusCreated)
	eventually(t, "the status names the mistake", func() bool {
		return strings.Contains(fetch(t, admissionAPI+"validatingadmissionpolicies/"+ns).body, "undefined field 'dta'")
	})
}
