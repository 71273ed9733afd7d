package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"path"
	"path/filepath"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/podspec"
)

const (
	tokenTimeout = 30 * time.Second
	// A token is renewed by four fifths of its life, and within a day.
	longestTokenUse = 24 * time.Hour
)

// asProjected restates a ConfigMap, Secret or downward API volume as a projection with one source.
func asProjected(v *corev1.Volume) (*corev1.ProjectedVolumeSource, error) {
	one := func(mode *int32, user *int64, source corev1.VolumeProjection) (*corev1.ProjectedVolumeSource, error) {
		return &corev1.ProjectedVolumeSource{DefaultMode: mode, DefaultUser: user, Sources: []corev1.VolumeProjection{source}}, nil
	}
	switch c, s, d := v.ConfigMap, v.Secret, v.DownwardAPI; {
	case v.Projected != nil:
		return v.Projected, nil
	case c != nil:
		return one(c.DefaultMode, c.DefaultUser, corev1.VolumeProjection{
			ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: c.LocalObjectReference, Items: c.Items, Optional: c.Optional},
		})
	case s != nil:
		return one(s.DefaultMode, s.DefaultUser, corev1.VolumeProjection{
			Secret: &corev1.SecretProjection{Name: s.SecretName, Items: s.Items, Optional: s.Optional},
		})
	case d != nil:
		return one(d.DefaultMode, d.DefaultUser, corev1.VolumeProjection{DownwardAPI: &corev1.DownwardAPIProjection{Items: d.Items}})
	}
	return nil, errors.New("this kind of volume is not supported")
}

// A projection gathers the files of one volume.
type projection struct {
	*corev1.ProjectedVolumeSource
	fsGroup *int64
	files   map[string]file
}

func (p projection) add(name string, data []byte, mode *int32, user *int64) {
	f := file{
		data: data, mode: fs.FileMode(ptr.Deref(cmp.Or(mode, p.DefaultMode), 0o644)).Perm(),
		user: int(ptr.Deref(cmp.Or(user, p.DefaultUser), -1)),
	}
	if p.fsGroup != nil {
		f.mode |= 0o440
	}
	p.files[path.Clean(name)] = f
}

// addKeys adds the chosen keys of an object, or all of them if none is chosen.
func (p projection) addKeys(object string, data map[string][]byte, items []corev1.KeyToPath, optional *bool) error {
	if len(items) == 0 {
		for key, value := range data {
			p.add(key, value, nil, nil)
		}
	}
	for _, item := range items {
		if value, ok := data[item.Key]; ok {
			p.add(item.Path, value, item.Mode, item.User)
		} else if !ptr.Deref(optional, false) {
			return fmt.Errorf("%s has no key %q", object, item.Key)
		}
	}
	return nil
}

func (s *Set) project(ctx context.Context, pod *corev1.Pod, dir string, v *corev1.Volume) error {
	spec, err := asProjected(v)
	if err != nil {
		return err
	}
	p := projection{spec, podspec.SecurityContext(pod).FSGroup, map[string]file{}}
	for _, source := range spec.Sources {
		if err := s.gather(ctx, pod, p, source); err != nil {
			return err
		}
	}
	if err := mountTmpfs(filepath.Dir(dir), "mode=700"); err != nil {
		return err
	}
	if err := s.label(filepath.Dir(dir)); err != nil {
		return err
	}
	return writeAtomically(dir, p.files, int(ptr.Deref(p.fsGroup, -1)))
}

func (s *Set) gather(ctx context.Context, pod *corev1.Pod, p projection, source corev1.VolumeProjection) error {
	unlessOptional := func(err error, optional *bool) error {
		if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
			return nil
		}
		return err
	}
	switch {
	case source.ConfigMap != nil:
		cm, err := s.Objects.ConfigMap(ctx, source.ConfigMap.Name)
		if err != nil {
			return unlessOptional(err, source.ConfigMap.Optional)
		}
		data := map[string][]byte{}
		maps.Copy(data, cm.BinaryData)
		for key, value := range cm.Data {
			data[key] = []byte(value)
		}
		return p.addKeys("ConfigMap "+cm.Name, data, source.ConfigMap.Items, source.ConfigMap.Optional)
	case source.Secret != nil:
		secret, err := s.Objects.Secret(ctx, source.Secret.Name)
		if err != nil {
			return unlessOptional(err, source.Secret.Optional)
		}
		return p.addKeys("Secret "+secret.Name, secret.Data, source.Secret.Items, source.Secret.Optional)
	case source.DownwardAPI != nil:
		for _, item := range source.DownwardAPI.Items {
			var value string
			var err error
			if item.FieldRef != nil {
				value, err = podspec.Field(pod, item.FieldRef.FieldPath)
			} else if item.ResourceFieldRef != nil {
				value, err = podspec.ResourceField(pod, "", item.ResourceFieldRef, s.Allocatable())
			}
			if err != nil {
				return err
			}
			p.add(item.Path, []byte(value), item.Mode, item.User)
		}
	case source.ServiceAccountToken != nil:
		spec := source.ServiceAccountToken
		token, err := s.token(ctx, pod, tokenKey{spec.Audience, ptr.Deref(spec.ExpirationSeconds, 3600)})
		if err != nil {
			return err
		}
		// A token is closed to others whenever it is known who must read it.
		var mode *int32
		user := cmp.Or(spec.User, p.DefaultUser, podspec.SoleUser(pod))
		if user != nil || p.fsGroup != nil {
			mode = new(int32(0o600))
		}
		p.add(spec.Path, token, mode, user)
	}
	return nil
}

type tokenKey struct {
	audience string
	seconds  int64
}

type token struct {
	value   []byte
	renewAt time.Time
}

func (s *Set) token(ctx context.Context, pod *corev1.Pod, key tokenKey) ([]byte, error) {
	if t := s.tokens[key]; time.Now().Before(t.renewAt) {
		return t.value, nil
	}
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		ExpirationSeconds: &key.seconds,
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}}
	if key.audience != "" {
		request.Spec.Audiences = []string{key.audience}
	}
	ctx, cancel := context.WithTimeout(ctx, tokenTimeout)
	defer cancel()
	account := cmp.Or(pod.Spec.ServiceAccountName, "default")
	reply, err := s.Client.ServiceAccounts(pod.Namespace).CreateToken(ctx, account, request, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("requesting a token for service account %s: %w", account, err)
	}
	// The server may grant less than was asked. The floor guards against a clock that disagrees with the server's.
	life := max(min(podspec.Seconds(key.seconds), time.Until(reply.Status.ExpirationTimestamp.Time)), time.Minute)
	// Agents that restart together get all their pods' tokens together, and must not renew them so for good.
	use := min(life/5*4, longestTokenUse)
	use -= rand.N(use / 8)
	if s.tokens == nil {
		s.tokens = map[tokenKey]token{}
	}
	// Tokens expire by the wall clock, which unlike the monotonic one runs while the host sleeps.
	s.tokens[key] = token{[]byte(reply.Status.Token), time.Now().Add(use).Round(0)}
	return s.tokens[key].value, nil
}

func (s *Set) nextRenewal() (next time.Time) {
	for _, t := range s.tokens {
		if next.IsZero() || t.renewAt.Before(next) {
			next = t.renewAt
		}
	}
	return next
}
