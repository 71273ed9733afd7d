package images

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/engine"
)

// A builder has one image under every name. Its archive is its id.
type builder struct {
	id     string
	err    error
	tagged int64
	unsure bool
}

func (b builder) Find(context.Context, string) (cluster.BuiltImage, error) {
	return cluster.BuiltImage{Node: "server", Digest: fmt.Sprintf("sha256:%064x", b.id), Tagged: time.Unix(b.tagged, 0), Unsure: b.unsure}, b.err
}

func (b builder) Open(context.Context, string, string) (io.ReadCloser, error) {
	return io.NopCloser(strings.NewReader(b.id)), nil
}

func (s shelf) Load(_ context.Context, archive io.Reader, _, ref string) error {
	id, err := io.ReadAll(archive)
	s.local[ref] = string(id)
	return err
}

func TestWhichImageANameStandsFor(t *testing.T) {
	s := shelf{local: map[string]string{"mine:1": "mine"}, remote: map[string]string{"public:1": "pulled"}}
	dir := t.TempDir()
	away, none := builder{err: errors.New("the builder is away")}, builder{err: engine.ErrNotFound}
	for i, step := range []struct {
		image   string
		policy  corev1.PullPolicy
		builder builder
		want    string
	}{
		{"app:1", "IfNotPresent", away, "nor can it be copied: the builder is away"},
		{"app:1", "IfNotPresent", builder{id: "first"}, "first"},
		{"app:1", "IfNotPresent", builder{id: "second"}, "second"},
		{"app:1", "IfNotPresent", away, "second"},
		{"app:1", "IfNotPresent", none, "second"},
		{"app:1", "Always", builder{id: "third"}, "denied"},
		{"app:1", "Never", builder{id: "third"}, "imagePullPolicy is Never"},
		{"app:1", "IfNotPresent", builder{id: "fifth", tagged: 5}, "fifth"},
		{"app:1", "IfNotPresent", builder{id: "fourth", tagged: 4, unsure: true}, "fifth"},
		{"app:1", "IfNotPresent", builder{id: "sixth", tagged: 6, unsure: true}, "sixth"},
		{"app:1", "IfNotPresent", builder{id: "fourth", tagged: 4}, "fourth"},
		{"mine:1", "IfNotPresent", builder{id: "third"}, "mine"},
		{"public:1", "IfNotPresent", away, "pulled"},
		{"public:1", "IfNotPresent", builder{id: "patched"}, "patched"},
		{"public:1", "IfNotPresent", away, "patched"},
		{"public:1", "IfNotPresent", none, "pulled"},
		{"public:1", "IfNotPresent", away, "pulled"},
	} {
		r := request(step.image, step.policy)
		r.Builders = step.builder
		// Each step is that of a restarted agent.
		img, err := open(t, s, dir).Ensure(t.Context(), r)
		if img.ID != step.want && (err == nil || !strings.Contains(err.Error(), step.want)) {
			t.Errorf("step %d, %+v: got %q, %v", i, step, img.ID, err)
		}
	}
	if err := open(t, s, dir).CleanUp(t.Context(), time.Now(), nil, func() bool { return false }); err != nil || len(s.local) != 1 {
		t.Errorf("a clean-up left %v (%v), want only the user's image", s.local, err)
	}
}

func TestTheListOfImagesIsBounded(t *testing.T) {
	all := []engine.Image{{Size: 1000}}
	for size := range int64(100) {
		all = append(all, engine.Image{Size: size, Tags: strings.Fields("g f e d c b a")})
	}
	if got := largest(all); len(got) != mostListed || fmt.Sprint(got[0].Names, got[0].SizeBytes) != "[a b c d e] 99" {
		t.Errorf("got %d images, first %v", len(got), got[0])
	}
}
