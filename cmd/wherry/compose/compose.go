// Package compose runs Compose projects as ordinary objects. Convert decides, as a function of the project and
// of facts about the host. Up and Down act, through the API and the docker program.
package compose

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// ProjectLabel is on every object of a project, and ServiceLabel on those of one service.
	ProjectLabel = "compose.wherry.dev/project"
	ServiceLabel = "compose.wherry.dev/service"

	// networkLabelPrefix and a network's name make the label of its members.
	networkLabelPrefix = "network.compose.wherry.dev/"

	// sourceAnnotation says which part of the file an object stands for, such as secrets.db_password.
	sourceAnnotation = "compose.wherry.dev/source"
	// inputsAnnotation changes in a pod template when an image, config or secret does.
	inputsAnnotation = "compose.wherry.dev/inputs"
	// specAnnotation tells whether a Job, which cannot be changed, is still the one that is wanted.
	specAnnotation = "compose.wherry.dev/spec"
	// fillAnnotation is on a claim until it has its first contents.
	fillAnnotation = "compose.wherry.dev/unfilled"
	// externalAnnotation is on the claim of an external volume, which down never deletes.
	externalAnnotation = "compose.wherry.dev/external"
)

// projectID returns the value of ProjectLabel. It tells my_app from my-app, which get the same namespace.
func projectID(name string) string {
	if name = strings.ToLower(name); len(content.IsLabelValue(name)) == 0 {
		return name
	}
	return ObjectName(name)
}

// ObjectName returns the nearest name that every kind of object may have.
func ObjectName(name string) string {
	const longest, hashBytes = validation.DNS1035LabelMaxLength, 4
	plain := strings.Trim(strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return '-'
	}, strings.ToLower(name)), "-")
	if plain == "" || plain[0] <= '9' {
		plain = strings.TrimSuffix("x-"+plain, "-")
	}
	if len(plain) > longest {
		return fmt.Sprintf("%s-%.*x", plain[:longest-2*hashBytes-1], hashBytes, sha256.Sum256([]byte(name)))
	}
	return plain
}
