package scheduler

import (
	"testing"

	"k8s.io/apimachinery/pkg/types"
)

func TestAPodIsParsedOncePerVersionAndForgottenWhenDeleted(t *testing.T) {
	s := &scheduler{parsed: map[types.UID]*pod{}}
	small, resized := testPod("web", cpu(1)), testPod("web", cpu(2))
	if first := s.parseOnce(small); s.parseOnce(small) != first {
		t.Error("one version was parsed twice")
	}
	if got := s.parseOnce(resized).requests; !got.equal(requests(resized)) {
		t.Errorf("the resized pod requests %v", got)
	}
	if s.forgetPod(resized.DeepCopy()); len(s.parsed) > 0 {
		t.Error("a deleted pod is still held")
	}
}
