package images

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distribution/reference"
	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/engine"
)

const hub = "docker.io/library/"

// shelf holds the ids of images by name, on the host and in a registry that wants the password "right" for "private".
type shelf struct {
	engine.Images
	local, remote map[string]string
}

func (s shelf) Image(_ context.Context, ref string) (engine.Image, error) {
	if id, ok := s.local[strings.TrimPrefix(ref, hub)]; ok {
		return engine.Image{ID: id}, nil
	}
	return engine.Image{}, engine.ErrNotFound
}

func (s shelf) Pull(_ context.Context, ref string, auth engine.Credential, _ func(_, _ int64)) error {
	name := strings.TrimPrefix(ref, hub)
	if s.remote[name] == "" || name == "private:1" && auth.Password != "right" {
		return errors.New("denied")
	}
	s.local[name] = s.remote[name]
	return nil
}

func (s shelf) RemoveImage(_ context.Context, ref string) error {
	delete(s.local, strings.TrimPrefix(ref, hub))
	return nil
}

func open(t *testing.T, s shelf, dir string) *Store {
	store, err := Open(s, filepath.Join(dir, "ledger"), "")
	if err != nil {
		t.Fatal(err)
	}
	return store
}

func request(image string, policy corev1.PullPolicy, configs ...string) Request {
	return Request{Image: image, Policy: policy, Builders: builder{err: engine.ErrNotFound}, Event: func(_, _ string) {}, Secrets: func(context.Context) (secrets []*corev1.Secret) {
		for _, config := range configs {
			secrets = append(secrets, &corev1.Secret{Data: map[string][]byte{corev1.DockerConfigJsonKey: []byte(config)}})
		}
		return secrets
	}}
}

func TestPullPolicies(t *testing.T) {
	backingOff := func(r Request) Request { r.BackOff = errors.New("denied"); return r }
	for _, tc := range []struct {
		Request
		want string
	}{
		{request("both", "IfNotPresent"), "old"},
		{request("both", "Always"), "new"},
		{request("both", "Never"), "old"},
		{request("built:1", "Always"), "set imagePullPolicy to IfNotPresent"},
		{request("private:1", "Never"), ReasonNeverPull},
		{request("private:1", "IfNotPresent"), ReasonPullFailed},
		{request("private:1", "IfNotPresent", `{"auths": {"docker.io": {"password": "wrong"}}}`, `{"auths": {"docker.io": {"auth": "dTpyaWdodA=="}}}`), "secret"},
		{request("private:1", "IfNotPresent", `{"auths": {"quay.io": {"password": "right"}}}`), ReasonPullFailed},
		{request("private:1", "IfNotPresent", `{"auths": right`), "is not a Docker configuration"},
		{request("UPPER", "Always"), ReasonInvalid},
		{backingOff(request("both", "Always")), ReasonBackOff},
		{backingOff(request("built:1", "IfNotPresent")), "mine"},
	} {
		s := shelf{local: map[string]string{"both:latest": "old", "built:1": "mine"}, remote: map[string]string{"both:latest": "new", "private:1": "secret"}}
		img, err := open(t, s, t.TempDir()).Ensure(t.Context(), tc.Request)
		got := img.ID
		if failed, ok := errors.AsType[*Error](err); ok {
			got = failed.Reason + ": " + err.Error()
		}
		if !strings.Contains(got, tc.want) || strings.Contains(got, "right") {
			t.Errorf("%s, %s: got %q, want %q", tc.Image, tc.Policy, got, tc.want)
		}
	}
}

func TestCredentialsGoOnlyToTheirRegistry(t *testing.T) {
	for _, tc := range []struct {
		key, image string
		want       bool
	}{
		{"https://index.docker.io/v1/", "nginx", true},
		{"example.com", "example.com/a", true},
		{"*.example.com", "r.example.com/a", true},
		{"example.com:5000/team", "example.com:5000/team/a", true},
		{"example.com/team", "example.com/teammate/a", false},
		{"example.com", "example.com:5000/a", false},
		{"example.com", "example.com.example.org/a", false},
		{"*.example.com", "a.b.example.com/a", false},
		{"example.*", "example.com:5000/a", false},
		{"example.com", "nginx", false},
	} {
		named, err := reference.ParseDockerRef(tc.image)
		if err != nil || matches(tc.key, named) != tc.want {
			t.Errorf("%s for %s: want %v (%v)", tc.key, tc.image, tc.want, err)
		}
	}
}

func TestCleanUpRemovesOnlyIdleImagesThatWherryPulled(t *testing.T) {
	s := shelf{
		local:  map[string]string{"theirs:1": "a"},
		remote: map[string]string{"theirs:1": "a2", "idle:1": "b", "busy:1": "c", "rebuilt:1": "d"},
	}
	dir := t.TempDir()
	store := open(t, s, dir)
	for name := range s.remote {
		if _, err := store.Ensure(t.Context(), request(name, "Always")); err != nil {
			t.Fatal(err)
		}
	}
	s.local["rebuilt:1"] = "by hand"
	expect := func(when string, store *Store, enough bool, want ...string) {
		t.Helper()
		err := store.CleanUp(t.Context(), time.Now(), map[string]bool{"c": true}, func() bool { return enough })
		if diff := cmp.Diff(want, slices.Sorted(maps.Keys(s.local))); diff != "" || err != nil {
			t.Errorf("%s: error %v, images (-want +got):\n%s", when, err, diff)
		}
	}
	expect("just after the pulls", store, false, "busy:1", "idle:1", "rebuilt:1", "theirs:1")
	expect("with enough room", open(t, s, dir), true, "busy:1", "idle:1", "rebuilt:1", "theirs:1")
	expect("after a restart", open(t, s, dir), false, "busy:1", "rebuilt:1", "theirs:1")
}

func TestOnlyPulledImagesAreRememberedForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := open(t, shelf{local: map[string]string{"built:1": "a", "built:2": "b"}, remote: map[string]string{"pulled:1": "c"}}, t.TempDir())
		for _, name := range []string{"pulled:1", "built:1", "built:2"} {
			if _, err := store.Ensure(t.Context(), request(name, "IfNotPresent")); err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Hour)
		}
		if got := slices.Sorted(maps.Keys(store.used)); !slices.Equal(got, []string{"b", "c"}) {
			t.Errorf("remembered %q", got)
		}
	})
}
