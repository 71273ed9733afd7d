package images

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/distribution/reference"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/engine"
)

// credentials returns what to try, the pod's own first, and what was wrong with any source that it passed over.
func (s *Store) credentials(named reference.Named, secrets []*corev1.Secret) ([]engine.Credential, error) {
	var found []engine.Credential
	var problems []error
	add := func(source string, config []byte) {
		matching, ok := credentialsFor(named, config)
		if found = append(found, matching...); !ok {
			problems = append(problems, fmt.Errorf("%s is not a Docker configuration", source))
		}
	}
	for _, secret := range secrets {
		config, ok := secret.Data[corev1.DockerConfigJsonKey]
		if !ok {
			config = slices.Concat([]byte(`{"auths":`), secret.Data[corev1.DockerConfigKey], []byte("}"))
		}
		add("pull secret "+secret.Name, config)
	}
	if s.hostConfig != "" {
		if config, err := os.ReadFile(s.hostConfig); err != nil {
			problems = append(problems, fmt.Errorf("reading the host's Docker credentials: %w", err))
		} else {
			add(s.hostConfig, config)
		}
	}
	if len(found) == 0 {
		found = []engine.Credential{{}}
	}
	return found, errors.Join(problems...)
}

// credentialsFor returns the entries of a Docker config.json that match an image, the most specific first.
// It gives no parse error, which might quote a password.
func credentialsFor(named reference.Named, config []byte) (found []engine.Credential, ok bool) {
	var parsed struct {
		Auths map[string]struct{ Username, Password, Auth, IdentityToken string }
	}
	if json.Unmarshal(config, &parsed) != nil {
		return nil, false
	}
	longestFirst := func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) }
	for _, key := range slices.SortedFunc(maps.Keys(parsed.Auths), longestFirst) {
		if !matches(key, named) {
			continue
		}
		entry := parsed.Auths[key]
		c := engine.Credential{Username: entry.Username, Password: entry.Password, IdentityToken: entry.IdentityToken}
		if entry.Auth != "" {
			pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(entry.Auth, "="))
			if err != nil {
				return nil, false
			}
			c.Username, c.Password, _ = strings.Cut(string(pair), ":")
		}
		found = append(found, c)
	}
	return found, true
}

// matches reports whether a key such as https://*.example.com:5000/team covers an image. A * stands for one
// label of the host name.
func matches(key string, named reference.Named) bool {
	key = strings.TrimPrefix(strings.TrimPrefix(key, "https://"), "http://")
	host, prefix, _ := strings.Cut(strings.TrimSuffix(key, "/")+"/", "/")
	prefix = strings.TrimPrefix(strings.TrimPrefix(prefix, "v1/"), "v2/")
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		host = "docker.io"
	}
	// As path elements, labels and the port are beyond the reach of a neighbour's *.
	elements := strings.NewReplacer(".", "/", ":", "/:").Replace
	sameHost, _ := path.Match(elements(host), elements(reference.Domain(named)))
	return (sameHost || host == reference.Domain(named)) && strings.HasPrefix(reference.Path(named)+"/", prefix)
}
