// Package version says which build of Wherry this is, and which Kubernetes it answers as.
package version

import (
	"regexp"
	"runtime"
	"strings"

	"k8s.io/apimachinery/pkg/version"
)

// Kubernetes is the release whose API types are linked in.
const Kubernetes = "1.38.0"

// The Makefile sets these from git.
var (
	tag       = "devel"
	commit    = "unknown"
	treeState = "unknown"
)

// Wherry is the project's own version.
func Wherry() string { return tag }

var notMetadata = regexp.MustCompile(`[^0-9A-Za-z]+`)

// Info is the answer to /version. Wherry's own version follows a plus sign: after a hyphen it would
// mark a pre-release, which the version constraints of charts refuse.
func Info() version.Info {
	parts := strings.Split(Kubernetes, ".")
	return version.Info{
		Major: parts[0], Minor: parts[1],
		GitVersion: "v" + Kubernetes + "+wherry." + notMetadata.ReplaceAllString(tag, "."),
		GitCommit:  commit, GitTreeState: treeState,
		GoVersion: runtime.Version(), Compiler: runtime.Compiler, Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
}
