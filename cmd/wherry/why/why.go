// Package why finds the root cause of an object's trouble. It reads the API once, into a world, and all that
// follows is a function of that world.
package why

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/cmd/wherry/terminal"
)

// A Reason names a kind of cause, for programs that read findings.
type Reason string

// The reasons.
const (
	MissingImage     Reason = "MissingImage"
	MissingSecret    Reason = "MissingSecret"
	MissingConfigMap Reason = "MissingConfigMap"
	MissingClaim     Reason = "MissingClaim"
	MissingService   Reason = "MissingService"
	UnboundClaim     Reason = "UnboundClaim"
	CrashLoop        Reason = "CrashLoop"
	OutOfMemory      Reason = "OutOfMemory"
	FailingProbe     Reason = "FailingProbe"
	CannotStart      Reason = "CannotStart"
	Starting         Reason = "Starting"
	Failed           Reason = "Failed"
	NoNodeFits       Reason = "NoNodeFits"
	Quota            Reason = "Quota"
	CannotCreate     Reason = "CannotCreate"
	Paused           Reason = "Paused"
	SelectorMismatch Reason = "SelectorMismatch"
	PortMismatch     Reason = "PortMismatch"
	NotServed        Reason = "NotServed"
	BlockingPolicy   Reason = "BlockingPolicy"
	StuckFinalizer   Reason = "StuckFinalizer"
	DeadNode         Reason = "DeadNode"
	NodeTrouble      Reason = "NodeTrouble"
	NotReady         Reason = "NotReady"
)

// A Finding is one root cause.
type Finding struct {
	Namespace string `json:"namespace,omitempty"`
	// Path leads from the object that was asked about to the one at fault, each as kind/name.
	Path   []string `json:"path"`
	Reason Reason   `json:"reason"`
	Cause  string   `json:"cause"`
	// Logs are the last lines of the container at fault, with control characters spelled out.
	Logs []string `json:"logs,omitempty"`
	Fix  string   `json:"fix"`
	// Alike counts the further objects, such as other replicas, that have the same trouble.
	Alike int `json:"alike,omitempty"`

	logsOf logSource
}

type logSource struct {
	pod, container string
	previous       bool
}

func found(reason Reason, cause, fix string) []Finding {
	return []Finding{{Reason: reason, Cause: cause, Fix: fix}}
}

// A Report is the answer to one question.
type Report struct {
	Findings []Finding `json:"findings"`
	// Notes say what may matter although nothing is plainly wrong, and what could not be read.
	Notes []string `json:"notes,omitempty"`
}

// An object is of any kind. Those that the world lists have their own types, and all others are unstructured.
type object interface {
	metav1.Object
	runtime.Object
}

// One explains an object. The kind is as kubectl takes it, such as deploy or certificates.cert-manager.io.
func (c *Client) One(ctx context.Context, namespace, kind, name string) (Report, error) {
	obj, err := c.get(ctx, namespace, kind, name)
	if err != nil {
		return Report{}, err
	}
	if obj.GetObjectKind().GroupVersionKind().GroupKind().String() == "Namespace" && obj.GetDeletionTimestamp() == nil {
		return c.All(ctx, name)
	}
	w, err := c.observe(ctx, obj.GetNamespace())
	if err != nil {
		return Report{}, err
	}
	if i := slices.IndexFunc(w.objects, func(o object) bool { return o.GetUID() == obj.GetUID() }); i >= 0 {
		obj = w.objects[i]
	}
	return c.report(ctx, w.explain(obj), append(w.notesOn(obj), w.unread...)), nil
}

// All explains all that is unhealthy in a namespace, or in all if it is empty, and the nodes.
func (c *Client) All(ctx context.Context, namespace string) (Report, error) {
	w, err := c.observe(ctx, namespace)
	if err != nil {
		return Report{}, err
	}
	return c.report(ctx, w.explainAll(), w.unread), nil
}

func (c *Client) report(ctx context.Context, findings []Finding, notes []string) Report {
	for i := range findings {
		findings[i].Logs = c.lastLines(ctx, findings[i].Namespace, findings[i].logsOf)
		// A cause quotes what a container wrote, and JSON leaves some control characters as they are.
		findings[i].Cause = terminal.Escape(findings[i].Cause)
	}
	return Report{Findings: append([]Finding{}, findings...), Notes: notes}
}

// explainAll starts from each object that nothing in the world controls, and tells each cause once.
func (w *world) explainAll() []Finding {
	known := map[types.UID]bool{}
	for _, obj := range w.objects {
		known[obj.GetUID()] = true
	}
	var all []Finding
	told := map[[4]string]bool{}
	for _, obj := range w.objects {
		if owner := metav1.GetControllerOfNoCopy(obj); owner != nil && known[owner.UID] && !w.stuck(obj) {
			continue
		}
		for _, f := range w.explain(obj) {
			if key := [4]string{f.Namespace, f.Path[len(f.Path)-1], string(f.Reason), f.Cause}; !told[key] {
				told[key] = true
				all = append(all, f)
			}
		}
	}
	return all
}

// explain returns the causes of an object's trouble, and nothing if it has none.
func (w *world) explain(obj object) []Finding {
	// Nothing keeps owners from forming a circle.
	if w.visiting[obj.GetUID()] {
		return nil
	}
	w.visiting[obj.GetUID()] = true
	defer delete(w.visiting, obj.GetUID())

	findings := w.causes(obj)
	for i := range findings {
		findings[i].Path = slices.Insert(findings[i].Path, 0, nameOf(obj))
		findings[i].Namespace = cmp.Or(findings[i].Namespace, obj.GetNamespace())
	}
	return findings
}

// explainEach tells of each reason once, since replicas mostly fail alike.
func explainEach[T object](w *world, objects []T) []Finding {
	var findings []Finding
	for _, obj := range objects {
		for _, f := range w.explain(obj) {
			alike := func(other Finding) bool {
				return other.Reason == f.Reason && other.Cause == f.Cause && other.Namespace == f.Namespace
			}
			if i := slices.IndexFunc(findings, alike); i >= 0 {
				findings[i].Alike += 1 + f.Alike
			} else {
				findings = append(findings, f)
			}
		}
	}
	return findings
}

func nameOf(obj object) string {
	return strings.ToLower(obj.GetObjectKind().GroupVersionKind().Kind) + "/" + obj.GetName()
}

// kubectl returns a command that acts in an object's namespace.
func kubectl(obj metav1.Object, format string, args ...any) string {
	command := "kubectl "
	if namespace := obj.GetNamespace(); namespace != "" {
		command += "-n " + namespace + " "
	}
	return command + fmt.Sprintf(format, args...)
}

// lastWarning returns an object's latest warning with one of the reasons, or with any if none is given.
func (w *world) lastWarning(obj object, reasons ...string) *corev1.Event {
	return w.lastEvent(obj, func(e *corev1.Event) bool {
		return e.Type == corev1.EventTypeWarning && (len(reasons) == 0 || slices.Contains(reasons, e.Reason))
	})
}

func (w *world) lastEvent(obj object, wanted func(*corev1.Event) bool) (last *corev1.Event) {
	for _, e := range w.events[obj.GetUID()] {
		if wanted(e) && (last == nil || !timeOf(e).Before(timeOf(last))) {
			last = e
		}
	}
	return last
}

func timeOf(e *corev1.Event) time.Time {
	if e.Series != nil {
		return e.Series.LastObservedTime.Time
	}
	return cmp.Or(e.LastTimestamp.Time, e.EventTime.Time, e.CreationTimestamp.Time)
}
