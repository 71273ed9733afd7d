package docker

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/engine"
)

// OwnerLabel is on every container that Wherry makes. Its value tells one node of one cluster from any other.
const OwnerLabel = "wherry.dev/owner"

const (
	// Log shippers and cAdvisor know these four.
	podUIDLabel    = "io.kubernetes.pod.uid"
	podLabel       = "io.kubernetes.pod.name"
	namespaceLabel = "io.kubernetes.pod.namespace"
	containerLabel = "io.kubernetes.container.name"

	attemptLabel     = "wherry.dev/attempt"
	crashesLabel     = "wherry.dev/crashes"
	sandboxLabel     = "wherry.dev/sandbox"
	imageLabel       = "wherry.dev/image"
	imageIDLabel     = "wherry.dev/image-id"
	imageDigestLabel = "wherry.dev/image-digest"

	// sandboxName is in upper case, which the name of a pod's container cannot be.
	sandboxName = "POD"
)

// labels sets every key, even to nothing, since Docker would fill a gap from the image's own labels.
func (e *Engine) labels(m engine.Meta) map[string]string {
	return map[string]string{
		OwnerLabel:       e.opts.Owner,
		podUIDLabel:      string(m.PodUID),
		podLabel:         m.Pod,
		namespaceLabel:   m.Namespace,
		containerLabel:   cmp.Or(m.Name, sandboxName),
		attemptLabel:     strconv.Itoa(int(m.Attempt)),
		crashesLabel:     strconv.Itoa(int(m.Crashes)),
		sandboxLabel:     m.Sandbox,
		imageLabel:       m.Image,
		imageIDLabel:     m.ImageID,
		imageDigestLabel: m.ImageDigest,
	}
}

func metaOf(labels map[string]string) engine.Meta {
	number := func(key string) int32 {
		n, _ := strconv.ParseInt(labels[key], 10, 32)
		return int32(n)
	}
	m := engine.Meta{
		PodUID: types.UID(labels[podUIDLabel]), Namespace: labels[namespaceLabel], Pod: labels[podLabel],
		Name: labels[containerLabel], Attempt: number(attemptLabel), Crashes: number(crashesLabel),
		Sandbox: labels[sandboxLabel],
		Image:   labels[imageLabel], ImageID: labels[imageIDLabel], ImageDigest: labels[imageDigestLabel],
	}
	if m.Name == sandboxName {
		m.Name = ""
	}
	return m
}

// podOf refuses a UID that would not be a plain file name, since a pod's folder is named after it.
func podOf(labels map[string]string) (types.UID, bool) {
	uid := labels[podUIDLabel]
	return types.UID(uid), uid != "" && !strings.ContainsAny(uid, `/.*?[\`)
}

// nameOf is predictable, so that repeating a create whose reply was lost cannot make a second container.
func nameOf(m engine.Meta) string {
	return fmt.Sprintf("wherry_%s_%s_%s_%s_%d", cmp.Or(m.Name, sandboxName), m.Pod, m.Namespace, m.PodUID, m.Attempt)
}

func (e *Engine) ownedBy(pod types.UID) client.Filters {
	filter := client.Filters{}.Add("label", OwnerLabel+"="+e.opts.Owner)
	if pod != "" {
		filter.Add("label", podUIDLabel+"="+string(pod))
	}
	return filter
}

// isOurs looks past the labels, which `docker commit` copies into an image and so into a stranger's containers.
// Such a container has neither our name nor our image, while one of ours that was renamed still has the image.
func isOurs(c container.Summary) bool {
	_, ok := podOf(c.Labels)
	m := metaOf(c.Labels)
	return ok && (c.ImageID == m.ImageID || slices.Contains(c.Names, "/"+nameOf(m)))
}
