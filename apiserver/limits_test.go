package apiserver_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

func nested(levels int) string {
	return strings.Repeat(`{"a":`, levels) + "1" + strings.Repeat("}", levels)
}

func TestNothingIsStoredTooDeepToBeReadAgain(t *testing.T) {
	path := "/apis/deep.example/v1/namespaces/" + newNamespace(t) + "/wells"
	post(t, crds, `{metadata: {name: wells.deep.example}, spec: {group: deep.example, scope: Namespaced, names: {plural: wells, kind: Well},
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`).want(t, http.StatusCreated)
	eventually(t, "wells are served", func() bool { return fetch(t, path).code == http.StatusOK })
	well := func(content string) string {
		return `{"apiVersion":"deep.example/v1","kind":"Well","metadata":{"name":"a"},"a":` + content + "}"
	}

	for _, format := range []string{"application/json", "application/yaml", ""} {
		send(t, cluster.Config, http.MethodPost, path, well(nested(9997)), "Content-Type", format).want(t, http.StatusBadRequest, "1000 levels")
	}
	lists := func(inner string) string { return strings.Repeat("[", 600) + inner + strings.Repeat("]", 600) }
	post(t, path, "{a: &a "+lists("x")+", b: "+lists("*a")+"}").want(t, http.StatusBadRequest, "1000 levels")

	post(t, path, well(nested(600))).want(t, http.StatusCreated)
	deepen := fmt.Sprintf(`[{"op":"replace","path":%q,"value":%s}]`, strings.Repeat("/a", 600), nested(600))
	patch(t, path+"/a", "json-patch+json", deepen).want(t, http.StatusBadRequest, "1000 levels")
	patch(t, path+"/a", "merge-patch+json", `{"text":"\"`+strings.Repeat("[", 2000)+`"}`).want(t, http.StatusOK)
	fetch(t, path).want(t, http.StatusOK, `"name":"a"`)
}

func TestAWatchFromAMalformedVersionIsABadRequest(t *testing.T) {
	fetch(t, "/api/v1/configmaps?watch=1&resourceVersion=abc").want(t, http.StatusBadRequest, "invalid resource version")
}

func TestAQuantityTooLargeToAddIsRefused(t *testing.T) {
	post(t, "/api/v1/namespaces/"+newNamespace(t)+"/pods",
		`{metadata: {name: a}, spec: {containers: [{name: a, image: a, resources: {requests: {cpu: "1e99999"}}}]}}`).want(t, http.StatusUnprocessableEntity, "less than 1e308")
}

func TestABodyOfAnotherKindIsNotDecoded(t *testing.T) {
	const pod = `{apiVersion: v1, kind: Pod, spec: {overhead: {cpu: "1e-9999999"}}}`
	post(t, "/apis/authentication.k8s.io/v1/selfsubjectreviews", pod).want(t, http.StatusBadRequest, "must hold a SelfSubjectReview")
	maps := "/api/v1/namespaces/" + newNamespace(t) + "/configmaps"
	post(t, maps, `{metadata: {name: a}}`).want(t, http.StatusCreated)
	patch(t, maps+"/a", "merge-patch+json", `{"kind":"Pod"}`).want(t, http.StatusUnprocessableEntity, "must hold a ConfigMap")
}
