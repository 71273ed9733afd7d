package core

import (
	"cmp"
	"context"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apiserver/pkg/endpoints/request"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var eventKind = registry.Kind[*corev1.Event]{
	Resource:       "events",
	ShortNames:     []string{"ev"},
	Name:           registry.AnyName,
	CreateOnUpdate: true,
	TTL:            time.Hour,
	Begin:          holdNewAPIToItsRules,
	Validate:       validateEvent,
	Fields: func(e *corev1.Event) fields.Set {
		about := e.InvolvedObject
		return fields.Set{
			"involvedObject.kind": about.Kind, "involvedObject.namespace": about.Namespace, "involvedObject.name": about.Name,
			"involvedObject.uid": string(about.UID), "involvedObject.apiVersion": about.APIVersion,
			"involvedObject.resourceVersion": about.ResourceVersion, "involvedObject.fieldPath": about.FieldPath,
			"reason": e.Reason, "type": e.Type, "reportingComponent": e.ReportingController, "source": cmp.Or(e.Source.Component, e.ReportingController),
		}
	},
	Row: eventRow,
}

func validateEvent(f check.Field, e *corev1.Event) {
	about := e.InvolvedObject.Namespace
	clusterWide := about == "" && (e.Namespace == metav1.NamespaceDefault || (e.Namespace == metav1.NamespaceSystem && !e.EventTime.IsZero()))
	f.At("involvedObject", "namespace").Want(clusterWide || about == e.Namespace || (about != "" && !e.EventTime.IsZero()), about, "does not match event.namespace")
	if e.EventTime.IsZero() {
		return
	}
	f.At("reportingComponent").Required(e.ReportingController, check.LabelKey)
	for name, value := range map[string]string{"reportingInstance": e.ReportingInstance, "action": e.Action, "reason": e.Reason} {
		f.At(name).Require(value != "")
		f.At(name).MaxBytes(len(value), 128)
	}
	f.At("message").MaxBytes(len(e.Message), 1024)
}

// holdNewAPIToItsRules applies what only events.k8s.io demands: a time, a type, and no rewriting.
func holdNewAPIToItsRules(ctx context.Context, e, old *corev1.Event) error {
	if info, ok := request.RequestInfoFrom(ctx); !ok || info.APIGroup != eventsv1.GroupName {
		return nil
	}
	errs := check.Object(func(f check.Field) {
		if e.Series != nil {
			f.At("series", "count").AtLeast(&e.Series.Count, 2)
			f.At("series", "lastObservedTime").Require(!e.Series.LastObservedTime.IsZero())
		}
		if old == nil {
			f.At("metadata", "name").Is(e.Name, check.Subdomain)
			f.At("reportingController").Required(e.ReportingController, check.LabelKey)
			f.At("eventTime").Require(!e.EventTime.IsZero())
			f.At("type").Enum(e.Type, corev1.EventTypeNormal, corev1.EventTypeWarning)
			return
		}
		f.At("involvedObject").Immutable(e.InvolvedObject, old.InvolvedObject)
		f.At("eventTime").Immutable(e.EventTime, old.EventTime)
		f.At("reason").Immutable(e.Reason, old.Reason)
		f.At("message").Immutable(e.Message, old.Message)
		f.At("type").Immutable(e.Type, old.Type)
		f.At("action").Immutable(e.Action, old.Action)
		f.At("reportingController").Immutable(e.ReportingController, old.ReportingController)
		f.At("reportingInstance").Immutable(e.ReportingInstance, old.ReportingInstance)
	})
	if len(errs) > 0 {
		return apierrors.NewInvalid(eventsv1.SchemeGroupVersion.WithKind("Event").GroupKind(), e.Name, errs)
	}
	return nil
}

func eventRow(e *corev1.Event) table.Row {
	first := cmp.Or(e.FirstTimestamp.Time, e.EventTime.Time)
	last, count := cmp.Or(e.LastTimestamp.Time, first), max(e.Count, 1)
	if e.Series != nil {
		last, count = e.Series.LastObservedTime.Time, e.Series.Count
	}
	object := strings.TrimSuffix(strings.ToLower(e.InvolvedObject.Kind)+"/"+e.InvolvedObject.Name, "/")
	source := strings.TrimSuffix(cmp.Or(e.Source.Component, e.ReportingController)+", "+cmp.Or(e.Source.Host, e.ReportingInstance), ", ")
	return table.Row{
		table.Text("Last Seen", table.Since(last)), table.Text("Type", e.Type), table.Text("Reason", e.Reason), table.Text("Object", object),
		table.Text("Subobject", e.InvolvedObject.FieldPath).Wide(), table.Text("Source", source).Wide(),
		table.Text("Message", strings.TrimSpace(e.Message)),
		table.Text("First Seen", table.Since(first)).Wide(), table.Number("Count", count).Wide(), table.Name(e).Wide(),
	}
}

// addEventsGroup serves the same objects under the field names of events.k8s.io.
func addEventsGroup(r *registry.Registry, events *registry.Store[*corev1.Event]) {
	renamed := map[string]string{"reportingController": "reportingComponent"}
	for _, name := range []string{"kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath"} {
		renamed["regarding."+name] = "involvedObject." + name
	}
	registry.AddView(r.AddVersion(eventsv1.SchemeGroupVersion, eventsv1.AddToScheme), events, registry.View[*eventsv1.Event, *corev1.Event]{
		FieldLabels: renamed,
		ToStored: func(e *eventsv1.Event) (*corev1.Event, error) {
			return &corev1.Event{
				ObjectMeta: e.ObjectMeta, InvolvedObject: e.Regarding, Related: e.Related, Reason: e.Reason, Message: e.Note, Type: e.Type, Action: e.Action,
				EventTime: e.EventTime, Series: (*corev1.EventSeries)(e.Series), ReportingController: e.ReportingController, ReportingInstance: e.ReportingInstance,
				Source: e.DeprecatedSource, FirstTimestamp: e.DeprecatedFirstTimestamp, LastTimestamp: e.DeprecatedLastTimestamp, Count: e.DeprecatedCount,
			}, nil
		},
		FromStored: func(e *corev1.Event) (*eventsv1.Event, error) {
			return &eventsv1.Event{
				ObjectMeta: e.ObjectMeta, Regarding: e.InvolvedObject, Related: e.Related, Reason: e.Reason, Note: e.Message, Type: e.Type, Action: e.Action,
				EventTime: e.EventTime, Series: (*eventsv1.EventSeries)(e.Series), ReportingController: e.ReportingController, ReportingInstance: e.ReportingInstance,
				DeprecatedSource: e.Source, DeprecatedFirstTimestamp: e.FirstTimestamp, DeprecatedLastTimestamp: e.LastTimestamp, DeprecatedCount: e.Count,
			}, nil
		},
	})
}
