package registry

import (
	"net/url"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/conversion/queryparams"
	"k8s.io/apimachinery/pkg/runtime"
)

// Whatever a query is read as, a client that sends those options again must mean the same.
func FuzzQueriesSurviveARoundTrip(f *testing.F) {
	f.Add("container=a&follow=true&tailLines=10&sinceTime=2020-01-01T00:00:00Z")
	f.Add("command=sh&command=-c&command=a+b%26c&tty=1&stdin=false")
	f.Add("ports=80,443&ports=65536&limitBytes=x")
	f.Fuzz(func(t *testing.T, text string) {
		query, _ := url.ParseQuery(text)
		for _, empty := range []runtime.Object{&corev1.PodLogOptions{}, &corev1.PodExecOptions{}, &corev1.PodPortForwardOptions{}} {
			first, second := empty.DeepCopyObject(), empty.DeepCopyObject()
			if decodeQuery(query, first) != nil {
				continue
			}
			if logs, ok := first.(*corev1.PodLogOptions); ok && logs.SinceTime != nil {
				// Clients send whole seconds of the common era.
				logs.SinceTime = nil
			}
			again, err := queryparams.Convert(first)
			if err != nil || decodeQuery(again, second) != nil || !equality.Semantic.DeepEqual(first, second) {
				t.Errorf("%q is read as %v, and then as %v (%v)", text, first, second, err)
			}
		}
	})
}
