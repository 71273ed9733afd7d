package images

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/nodeagent/engine"
)

const (
	// Every node watches every Node, so the list is bounded, as on Kubernetes.
	mostListed, mostNames = 50, 5
	// listDelay gathers the steps of a build into one listing, and keeps the first out of the agent's start.
	listDelay  = 2 * time.Second
	retryDelay = 30 * time.Second
)

// A Lister lists an engine's images.
type Lister interface {
	ListImages(ctx context.Context) ([]engine.Image, error)
	// AwaitImageChange returns once an image has come, gone or been named after the given time.
	AwaitImageChange(ctx context.Context, since time.Time) error
}

// Follow reports the largest images of the host, for its Node's status, whenever they may have changed.
func Follow(ctx context.Context, e Lister, report func([]corev1.ContainerImage)) {
	for delay := listDelay; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
		since := time.Now()
		all, err := e.ListImages(ctx)
		if err == nil {
			report(largest(all))
			err = e.AwaitImageChange(ctx, since)
		}
		if delay = listDelay; err != nil {
			klog.FromContext(ctx).V(1).Info("Cannot follow the host's images", "err", err)
			delay = retryDelay
		}
	}
}

// largest never returns nil, which stands for a list that is not known.
func largest(all []engine.Image) []corev1.ContainerImage {
	listed := []corev1.ContainerImage{}
	for _, img := range all {
		if names := slices.Sorted(slices.Values(img.Tags)); len(names) > 0 {
			listed = append(listed, corev1.ContainerImage{Names: names[:min(len(names), mostNames)], SizeBytes: img.Size})
		}
	}
	slices.SortFunc(listed, func(a, b corev1.ContainerImage) int {
		return cmp.Or(cmp.Compare(b.SizeBytes, a.SizeBytes), slices.Compare(a.Names, b.Names))
	})
	return listed[:min(len(listed), mostListed)]
}
