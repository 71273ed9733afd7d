package apiserver_test

import (
	"net/http"
	"testing"
)

// The server refuses these itself, since an agent of an earlier release would not see them, and would run the pod.
func TestPodFieldsThatNoNodeHonoursAreRefused(t *testing.T) {
	pods := "/api/v1/namespaces/" + newNamespace(t) + "/pods?dryRun=All"
	pod := func(spec, container string) answer {
		return post(t, pods, "{metadata: {name: a}, spec: {containers: [{name: a, image: a, "+container+"}], "+spec+"}}")
	}
	pod("podNetwork: Default", "securityContext: {cgroupOptions: {}}").want(t, http.StatusCreated)
	for _, test := range []struct{ spec, container, blamed string }{
		{"podNetwork: Isolated", "", "spec.podNetwork: Forbidden"},
		{"podNetwork: Other", "", "spec.podNetwork: Unsupported"},
		{"podNetwork: Default, hostNetwork: true", "", "spec.podNetwork: Forbidden"},
		{"securityContext: {seccompProfile: {type: OCI, oci: {ref: a}}}", "", "seccompProfile.oci"},
		{"resources: {limits: {pids: 200}}", "", "pids"},
		{"initContainers: [{name: b, image: a, hostCgroupNamespace: true}]", "", "initContainers[0].hostCgroupNamespace"},
		{"", "hostCgroupNamespace: false", "containers[0].hostCgroupNamespace"},
		{"", "securityContext: {cgroupOptions: {mountMode: ReadWrite}}", "cgroupOptions.mountMode"},
		{"", "resources: {limits: {swap: 1Gi}}", "swap"},
	} {
		pod(test.spec, test.container).want(t, http.StatusUnprocessableEntity, test.blamed)
	}
}

func TestSchedulingAsAGroupIsRefused(t *testing.T) {
	const spec = "{metadata: {name: a}, spec: {scheduling: {schedulingPolicy: {gang: {}}}}}"
	ns := newNamespace(t)
	for _, path := range []string{"/apis/apps/v1/namespaces/" + ns + "/deployments", "/apis/batch/v1/namespaces/" + ns + "/jobs"} {
		post(t, path, spec).want(t, http.StatusUnprocessableEntity, "spec.scheduling: Forbidden")
	}
}

func TestAFailureRulesNameIsAUniqueLabel(t *testing.T) {
	jobs := "/apis/batch/v1/namespaces/" + newNamespace(t) + "/jobs?dryRun=All"
	job := func(second string) answer {
		const rule = "{action: FailJob, onExitCodes: {operator: In, values: [3]}, name: "
		return post(t, jobs, "{metadata: {name: a}, spec: {template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}, "+
			"podFailurePolicy: {rules: ["+rule+"first}, "+rule+second+"}]}}}")
	}
	job("second").want(t, http.StatusCreated)
	for _, bad := range []string{"first", "''", "Not_A_Label"} {
		job(bad).want(t, http.StatusUnprocessableEntity, "rules[1].name")
	}
}
