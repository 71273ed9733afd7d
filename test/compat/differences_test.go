package compat

import (
	"regexp"
	"slices"
)

// A difference is one that is meant. docs/compatibility.md explains those of design.
type difference struct {
	// request and problem are patterns for the name of a trial and for what differs.
	request, problem string
}

var differences = []difference{
	// Of version: the reference is 1.34, and Wherry serves the API of 1.38.
	{`initContainers\[\d]\.restartPolicy`, `Unsupported value`},
	{`Pod/image-volume`, ``},
	{`Pod/sa-ctb-name-test`, ``},
	{`HorizontalPodAutoscaler/`, `^stored object[^\n]*\n\+[^\n]*"\.metadata\.generation"[^\n]*$`},
	{`CSINode/`, `^stored object[^\n]*\n\+[^\n]*"\.status"[^\n]*$`},
	{`CSINode/a spec\.drivers\[0]\.(allocatable|nodeID long)`, `^verdict`},
	{`^access \S+ \w+ events\.k8s\.io/`, `true`},
	{`^discover apiextensions`, `SCOPE VERSIONS`},

	// Of design.
	{`^discover (resource\.k8s\.io/|v1/componentstatuses)`, `not served`},
	{`^discover v1/pods/image`, ``},
	{`^discover v1/namespaces/finalize`, `get patch update`},
	{`^access system:node:\S+ \w+ (v1/(endpoints|nodes|pods|persistentvolumes)|discovery\.k8s\.io/|networking\.k8s\.io/|storage\.k8s\.io/|\S+/localsubjectaccessreviews)`, ``},
	{`spec\.volumes\[\d+]\.(iscsi|azureDisk)\.\w+ (other|odd|long|negative|large)`, `^verdict`},
	{`PersistentVolumeClaim/\S+ spec\.dataSource`, `^verdict`},
	{`PersistentVolumeClaim/`, `^stored object[^\n]*\n\+[^\n]*"\.spec\.storageClassName":\s*"local",$`},
	{`VolumeAttributesClass/`, `vac-protection`},

	// Where upstream is lax, fails, or misspells a path, Wherry refuses with the true one.
	{`LimitRange/\S* metadata`, `name or generateName is required`},
	{`StorageClass/\S+ reclaimPolicy empty`, `Unsupported value`},
	{`Job/\S+ spec\.completions absent`, `spec\.completions: Required`},
	{`^update Service/\S+ spec\.ports doubled`, `Duplicate value`},
	{``, `^field paths.*spec\.LoadBalancerSourceRanges`},
	{`attachRequired|succeededIndexes empty|topologySpreadConstraints doubled`, `^field paths`},
	{`RuntimeClass/\S+ scheduling\.tolerations|clientConfig\.service\.name|ReplicationController/\S+ spec\.selector|matchLabelKeys doubled`, `^field paths`},
}

func isListed(request, problem string) bool {
	return slices.ContainsFunc(differences, func(d difference) bool {
		return regexp.MustCompile(d.request).MatchString(request) && regexp.MustCompile("(?s)"+d.problem).MatchString(problem)
	})
}
