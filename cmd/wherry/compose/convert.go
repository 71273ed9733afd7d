package compose

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
	"sigs.k8s.io/yaml"
)

// Host is what a conversion must know of the machine on which the command runs.
type Host struct {
	// Node is the machine's name in the cluster, and empty if it is no node.
	Node string
	Addr netip.Addr
	// Images holds, by service, those that are on the machine. While it is nil, whatever needs one is not judged.
	Images map[string]Image
}

// A Stack is a project as objects.
type Stack struct {
	Namespace string
	// Notes name what was understood and has no effect, or another than under Docker.
	Notes []string

	// support holds what the workloads need and that can be made again, unlike claims.
	support   []client.Object
	claims    []*claim
	workloads []*workload
}

// A workload is the Deployment or Job of one service.
type workload struct {
	service  types.ServiceConfig
	object   client.Object
	template *corev1.PodTemplateSpec
	// inputs are the Secrets and ConfigMaps that it mounts.
	inputs []client.Object
	// awaited is set if another service waits for this one to finish.
	awaited bool
	// keptUp is set if the service names no restart policy, and is restarted although Docker would not.
	keptUp bool
}

// Objects returns all, in an order in which they can be created.
func (s *Stack) Objects() []client.Object {
	objects := slices.Clone(s.support)
	for _, c := range s.claims {
		objects = append(objects, c.object)
	}
	for _, w := range s.workloads {
		objects = append(objects, w.object)
	}
	return objects
}

// claim returns the claim of a name, or nil.
func (s *Stack) claim(name string) *claim {
	if i := slices.IndexFunc(s.claims, func(c *claim) bool { return c.object.Name == name }); i >= 0 {
		return s.claims[i]
	}
	return nil
}

// LeftToUp names what applying the objects does not do by itself.
func (s *Stack) LeftToUp() (notes []string) {
	for _, w := range s.workloads {
		if w.service.Build != nil {
			notes = append(notes, sourceOf(w.object)+".build: only up builds the image "+w.template.Spec.Containers[0].Image)
		}
		if len(w.service.DependsOn) > 0 {
			notes = append(notes, sourceOf(w.object)+".depends_on: only up starts services in order")
		}
	}
	for _, c := range s.claims {
		notes = append(notes, sourceOf(c.object)+": only up fills it, from the image or from a Docker volume")
	}
	return notes
}

// WriteYAML writes the namespace and the objects as kubectl apply takes them.
func (s *Stack) WriteYAML(out io.Writer) error {
	for _, obj := range slices.Insert(s.Objects(), 0, client.Object(&corev1.Namespace{Name: s.Namespace})) {
		fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(obj)
		if err != nil {
			return err
		}
		gvk, err := apiutil.GVKForObject(obj, scheme.Scheme)
		if err != nil {
			return err
		}
		fields["apiVersion"], fields["kind"] = gvk.ToAPIVersionAndKind()
		delete(fields, "status")
		text, err := yaml.Marshal(fields)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(out, "---\n%s", text); err != nil {
			return err
		}
	}
	return nil
}

// A Refusal lists every key that cannot be translated, each with the reason.
type Refusal []string

func (r Refusal) Error() string {
	return "this project cannot be translated:\n  " + strings.Join(r, "\n  ")
}

type converter struct {
	*Stack
	project *types.Project
	host    Host
	refusal Refusal
	// made holds the objects by kind and name.
	made map[string]client.Object
}

// Convert translates the enabled services and what they use. What it cannot translate is in a Refusal.
func Convert(project *types.Project, namespace string, host Host) (*Stack, error) {
	if len(project.Services) == 0 {
		return nil, errors.New("the project has no service that is enabled: choose some with --profile")
	}
	c := &converter{Stack: &Stack{Namespace: namespace}, project: project, host: host, made: map[string]client.Object{}}
	for _, name := range sortedKeys(project.Jobs) {
		c.refuse("jobs."+name, `write it as a service with restart: "no"`)
	}
	for _, name := range project.ServiceNames() {
		c.service(project.Services[name])
	}
	if len(c.refusal) > 0 {
		return nil, c.refusal
	}
	var keptUp []string
	for _, w := range c.workloads {
		if w.keptUp {
			keptUp = append(keptUp, w.service.Name)
		}
	}
	if len(keptUp) > 0 {
		c.note(strings.Join(keptUp, ", "), `with no restart key, a service is started again whenever it ends, unlike under Docker; give restart: "no" to one that must run only once`)
	}
	return c.Stack, nil
}

func sortedKeys[M ~map[string]V, V any](m M) []string { return slices.Sorted(maps.Keys(m)) }

func appendOnce[S ~[]string](list S, item string) S {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

func (c *converter) refuse(key, format string, args ...any) {
	c.refusal = appendOnce(c.refusal, key+": "+fmt.Sprintf(format, args...))
}

func (c *converter) note(key, format string, args ...any) {
	c.Notes = appendOnce(c.Notes, key+": "+fmt.Sprintf(format, args...))
}

func (c *converter) meta(source, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace: c.Namespace, Name: ObjectName(name),
		Labels: map[string]string{ProjectLabel: projectID(c.project.Name)}, Annotations: map[string]string{sourceAnnotation: source},
	}
}

// register returns the object that stands for obj's source, and whether that is new. It refuses a second
// source of the same name: a made-up name would change, and lose its data, when the first went away.
func register[T client.Object](c *converter, obj T) (T, bool) {
	earlier, ok := c.made[nameOf(obj)].(T)
	if !ok {
		c.made[nameOf(obj)] = obj
		return obj, true
	}
	if sourceOf(earlier) != sourceOf(obj) {
		c.refuse(sourceOf(obj), "it would be %s, and so would %s: rename one", nameOf(obj), sourceOf(earlier))
	}
	return earlier, false
}

func (c *converter) addSupport(obj client.Object) client.Object {
	obj, isNew := register(c, obj)
	if isNew {
		c.support = append(c.support, obj)
	}
	return obj
}

func sourceOf(obj client.Object) string { return obj.GetAnnotations()[sourceAnnotation] }

// nameOf returns kind/name, as kubectl takes it.
func nameOf(obj client.Object) string {
	gvk, _ := apiutil.GVKForObject(obj, scheme.Scheme) // All kinds here are built in.
	return strings.ToLower(gvk.Kind) + "/" + obj.GetName()
}
