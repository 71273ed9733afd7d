package apiserver_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/wherrytest"
)

// Most tests share one cluster, each in a namespace of its own.
var (
	cluster *wherrytest.Cluster
	admin   *kubernetes.Clientset
)

func TestMain(m *testing.M) {
	var err error
	if cluster, err = wherrytest.New(context.Background()); err == nil {
		admin = kubernetes.NewForConfigOrDie(cluster.Config)
		m.Run()
		err = cluster.Stop()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// ok fails the test on an error, and otherwise returns the value before it: ok(get())(t).
func ok[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		must(t, err)
		return value
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// errOf keeps only the error of a call.
func errOf[T any](_ T, err error) error { return err }

func refused(t *testing.T, err error, reason metav1.StatusReason, mention string) {
	t.Helper()
	if err == nil || apierrors.ReasonForError(err) != reason || !strings.Contains(err.Error(), mention) {
		t.Errorf("got %v, want a %s that mentions %q", err, reason, mention)
	}
}

func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !met(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never happened that %s", what)
		}
	}
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

var (
	create = metav1.CreateOptions{}
	get    = metav1.GetOptions{}
	update = metav1.UpdateOptions{}
	remove = metav1.DeleteOptions{}
)

// newNamespace also lets the test run in parallel.
func newNamespace(t *testing.T) string {
	t.Helper()
	t.Parallel()
	name := ok(admin.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{GenerateName: "test-"}, create))(t).Name
	eventually(t, "the default account exists", func() bool {
		return errOf(admin.CoreV1().ServiceAccounts(name).Get(t.Context(), "default", get)) == nil
	})
	return name
}

// newPod is a pod that no scheduler will touch.
func newPod(name string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{SchedulerName: "nobody", Containers: []corev1.Container{{Name: "main", Image: "image:1"}}}}
}

func clientFor(t *testing.T, user string, groups ...string) *kubernetes.Clientset {
	t.Helper()
	return kubernetes.NewForConfigOrDie(ok(cluster.ConfigFor(user, groups...))(t))
}

func withToken(base *rest.Config, token string) *rest.Config {
	config := rest.AnonymousClientConfig(base)
	config.BearerToken = token
	return config
}

// An answer is a raw HTTP response.
type answer struct {
	code int
	body string
}

// send makes a request whose body is YAML. headers are pairs of name and value.
func send(t *testing.T, config *rest.Config, method, path, body string, headers ...string) answer {
	t.Helper()
	request := ok(http.NewRequestWithContext(t.Context(), method, config.Host+path, strings.NewReader(body)))(t)
	if body != "" {
		request.Header.Set("Content-Type", "application/yaml")
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response, err := ok(rest.HTTPClientFor(config))(t).Do(request)
	must(t, err)
	defer response.Body.Close()
	return answer{response.StatusCode, string(ok(io.ReadAll(response.Body))(t))}
}

func (a answer) want(t *testing.T, code int, mentions ...string) answer {
	t.Helper()
	if a.code != code {
		t.Fatalf("got %d, want %d: %.600s", a.code, code, a.body)
	}
	for _, mention := range mentions {
		if !strings.Contains(a.body, mention) {
			t.Errorf("the answer lacks %q: %.1500s", mention, a.body)
		}
	}
	return a
}

func post(t *testing.T, path, manifest string) answer {
	t.Helper()
	return send(t, cluster.Config, http.MethodPost, path, manifest)
}

func fetch(t *testing.T, path string, headers ...string) answer {
	t.Helper()
	return send(t, cluster.Config, http.MethodGet, path, "", headers...)
}

func patch(t *testing.T, path, kind, body string) answer {
	t.Helper()
	return send(t, cluster.Config, http.MethodPatch, path, body, "Content-Type", "application/"+kind)
}
