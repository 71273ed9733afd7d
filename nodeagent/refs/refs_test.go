package refs_test

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/nodeagent/refs"
	"wherry.dev/wherry/wherrytest"
)

func TestReadersHearOfChangesUntilTheyClose(t *testing.T) {
	config := wherrytest.Start(t)
	client := corev1client.NewForConfigOrDie(config)
	cache, changed := &refs.Cache{Client: client}, make(chan struct{}, 10)
	defer cache.Wait()
	reader, other := cache.Reader("default", func() { changed <- struct{}{} }), cache.Reader("default", func() {})
	defer reader.Close()
	for _, r := range []*refs.Reader{other, reader} {
		if _, err := r.ConfigMap(t.Context(), "c"); !apierrors.IsNotFound(err) {
			t.Fatalf("before it exists: %v", err)
		}
	}
	other.Close()
	after := func(err error) (*corev1.ConfigMap, error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		select {
		case <-changed:
		case <-time.After(time.Minute):
			t.Fatal("the reader was not told")
		}
		return reader.ConfigMap(t.Context(), "c")
	}
	_, err := client.ConfigMaps("default").Create(t.Context(), &corev1.ConfigMap{Name: "c", Data: map[string]string{"k": "v"}}, metav1.CreateOptions{})
	if got, err := after(err); err != nil || got.Data["k"] != "v" {
		t.Errorf("once it exists: %v, %v", got, err)
	}
	if _, err := after(client.ConfigMaps("default").Delete(t.Context(), "c", metav1.DeleteOptions{})); !apierrors.IsNotFound(err) {
		t.Errorf("once it is deleted: %v", err)
	}

	// An optional Secret that cannot be read must not pass for one that is absent.
	strangers := &refs.Cache{Client: corev1client.NewForConfigOrDie(rest.AnonymousClientConfig(config))}
	defer strangers.Wait()
	stranger := strangers.Reader("default", func() {})
	defer stranger.Close()
	if _, err := stranger.Secret(t.Context(), "s"); err == nil || apierrors.IsNotFound(err) {
		t.Errorf("without the right to read: %v", err)
	}
}
