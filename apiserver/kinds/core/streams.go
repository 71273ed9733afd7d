package core

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilproxy "k8s.io/apimachinery/pkg/util/proxy"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericrest "k8s.io/apiserver/pkg/registry/generic/rest"
	"k8s.io/apiserver/pkg/registry/rest"
	streamproxy "k8s.io/apiserver/pkg/util/proxy"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/nodeclient"
	"wherry.dev/wherry/apiserver/registry"
)

// streams serves the subresources of a pod that its node's agent answers.
type streams struct {
	registry *registry.Registry
	agents   *nodeclient.Client
}

func addStreams(v *registry.Version, agents *nodeclient.Client) {
	s := streams{registry: v.Registry, agents: agents}
	methods := []string{http.MethodGet, http.MethodPost}
	registry.AddQuery[*corev1.PodLogOptions](v)
	v.Serve("pods/log", logs{s})
	registry.AddConnection(v, registry.Connection[*corev1.PodExecOptions]{
		Path: "pods/exec", Methods: methods,
		Connect: func(ctx context.Context, name string, o *corev1.PodExecOptions, responder rest.Responder) (http.Handler, error) {
			return s.terminal(ctx, "exec", name, o, responder)
		},
	})
	registry.AddConnection(v, registry.Connection[*corev1.PodAttachOptions]{
		Path: "pods/attach", Methods: methods,
		Connect: func(ctx context.Context, name string, o *corev1.PodAttachOptions, responder rest.Responder) (http.Handler, error) {
			return s.terminal(ctx, "attach", name, &corev1.PodExecOptions{Container: o.Container, Stdin: o.Stdin, Stdout: o.Stdout, Stderr: o.Stderr, TTY: o.TTY}, responder)
		},
	})
	registry.AddConnection(v, registry.Connection[*corev1.PodPortForwardOptions]{Path: "pods/portforward", Methods: methods, Connect: s.portForward})
	addBuiltImages(v, agents)
}

// locate returns the agent that runs a pod, aimed at /endpoint/NAMESPACE/POD.
func (s streams) locate(ctx context.Context, endpoint, name string) (*corev1.Pod, nodeclient.Target, error) {
	pod, err := registry.Get[*corev1.Pod](ctx, s.registry, request.NamespaceValue(ctx), name)
	if err != nil {
		return nil, nodeclient.Target{}, err
	}
	if pod.Spec.NodeName == "" {
		return pod, nodeclient.Target{}, apierrors.NewBadRequest(fmt.Sprintf("pod %s does not have a host assigned", name))
	}
	target, err := s.agents.Target(ctx, pod.Spec.NodeName, path.Join("/", endpoint, pod.Namespace, pod.Name))
	return pod, target, err
}

// locateContainer is locate for one container, which need not be named if the pod has only one.
func (s streams) locateContainer(ctx context.Context, endpoint, name, container string) (nodeclient.Target, error) {
	pod, target, err := s.locate(ctx, endpoint, name)
	if err != nil {
		return target, err
	}
	if container == "" && len(pod.Spec.Containers) == 1 {
		container = pod.Spec.Containers[0].Name
	}
	var names []string
	for c := range podspec.Containers(&pod.Spec) {
		if c.Name == container {
			target.URL = target.URL.JoinPath(container)
			return target, nil
		}
		names = append(names, c.Name)
	}
	if container == "" {
		return target, apierrors.NewBadRequest(fmt.Sprintf("a container name must be specified for pod %s, choose one of: %v", name, names))
	}
	return target, apierrors.NewBadRequest(fmt.Sprintf("container %s is not valid for pod %s", container, name))
}

func (s streams) terminal(ctx context.Context, endpoint, name string, o *corev1.PodExecOptions, responder rest.Responder) (http.Handler, error) {
	target, err := s.locateContainer(ctx, endpoint, name, o.Container)
	if err != nil {
		return nil, err
	}
	query := url.Values{corev1.ExecCommandParam: o.Command}
	for param, on := range map[string]bool{corev1.ExecStdinParam: o.Stdin, corev1.ExecStdoutParam: o.Stdout, corev1.ExecStderrParam: o.Stderr, corev1.ExecTTYParam: o.TTY} {
		if on {
			query.Set(param, "1")
		}
	}
	target.URL.RawQuery = query.Encode()
	// Agents speak SPDY and the older WebSocket protocols; the newest is translated here.
	translator := streamproxy.NewStreamTranslatorHandler(target.URL, target.Transport, 0, streamproxy.Options{Stdin: o.Stdin, Stdout: o.Stdout, Stderr: o.Stderr, Tty: o.TTY})
	return streamproxy.NewTranslatingHandler(upgrade(target, responder), translator, wsstream.IsWebSocketRequestWithStreamCloseProtocol), nil
}

func (s streams) portForward(ctx context.Context, name string, o *corev1.PodPortForwardOptions, responder rest.Responder) (http.Handler, error) {
	_, target, err := s.locate(ctx, "portForward", name)
	if err != nil {
		return nil, err
	}
	query := url.Values{}
	for _, port := range o.Ports {
		query.Add(corev1.PortHeader, strconv.Itoa(int(port)))
	}
	target.URL.RawQuery = query.Encode()
	direct := upgrade(target, responder)
	return streamproxy.NewTranslatingHandler(direct, streamproxy.NewTunnelingHandler(direct), wsstream.IsWebSocketRequestWithTunnelingProtocol), nil
}

func upgrade(target nodeclient.Target, responder rest.Responder) http.Handler {
	return utilproxy.NewUpgradeAwareHandler(target.URL, target.Transport, false, true, utilproxy.NewErrorResponder(responder))
}

// logs serves pods/log.
type logs struct{ streams }

func (logs) New() runtime.Object                           { return &corev1.Pod{} }
func (logs) Destroy()                                      {}
func (logs) ProducesMIMETypes(string) []string             { return []string{"text/plain"} }
func (logs) ProducesObject(string) any                     { return "" }
func (logs) OverrideMetricsVerb(string) string             { return "CONNECT" }
func (logs) NewGetOptions() (runtime.Object, bool, string) { return &corev1.PodLogOptions{}, false, "" }

func (l logs) Get(ctx context.Context, name string, options runtime.Object) (runtime.Object, error) {
	o := options.(*corev1.PodLogOptions)
	if errs := check.Object(func(f check.Field) { validateLogOptions(f, o) }); len(errs) > 0 {
		return nil, apierrors.NewInvalid(schema.GroupKind{Kind: "PodLogOptions"}, name, errs)
	}
	pod, err := registry.Get[*corev1.Pod](ctx, l.registry, request.NamespaceValue(ctx), name)
	if err != nil || pod.Spec.NodeName == "" {
		// A pod that has no node has an empty log.
		return &genericrest.LocationStreamer{}, err
	}
	target, err := l.locateContainer(ctx, "containerLogs", name, o.Container)
	if err != nil {
		return nil, err
	}
	target.URL.RawQuery = logQuery(o).Encode()
	return wholeLog{&genericrest.LocationStreamer{
		Location: target.URL, Transport: target.Transport, ContentType: "text/plain", Flush: o.Follow,
		ResponseChecker: genericrest.NewGenericHttpResponseChecker(corev1.Resource("pods/log"), name),
		RedirectChecker: genericrest.PreventRedirects,
	}}, nil
}

// wholeLog never returns data along with io.EOF, since the library's WebSocket writer would drop that data.
type wholeLog struct{ *genericrest.LocationStreamer }

func (l wholeLog) InputStream(ctx context.Context, version, accept string) (io.ReadCloser, bool, string, error) {
	body, flush, contentType, err := l.LocationStreamer.InputStream(ctx, version, accept)
	if err != nil {
		return nil, false, "", err
	}
	return lateEOF{body}, flush, contentType, nil
}

type lateEOF struct{ io.ReadCloser }

func (r lateEOF) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	if n > 0 && errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

func validateLogOptions(f check.Field, o *corev1.PodLogOptions) {
	f.At("tailLines").AtLeast(o.TailLines, 0)
	f.At("limitBytes").AtLeast(o.LimitBytes, 1)
	f.At("sinceSeconds").AtLeast(o.SinceSeconds, 1)
	f.At("stream").OptionalEnum(o.Stream, corev1.LogStreamAll)
	f.At("sinceTime").Forbid(o.SinceSeconds != nil && o.SinceTime != nil, "at most one of `sinceTime` or `sinceSeconds` may be specified")
}

func logQuery(o *corev1.PodLogOptions) url.Values {
	query := url.Values{}
	for param, on := range map[string]bool{"follow": o.Follow, "previous": o.Previous, "timestamps": o.Timestamps} {
		if on {
			query.Set(param, "true")
		}
	}
	for param, number := range map[string]*int64{"sinceSeconds": o.SinceSeconds, "tailLines": o.TailLines, "limitBytes": o.LimitBytes} {
		if number != nil {
			query.Set(param, strconv.FormatInt(*number, 10))
		}
	}
	if o.SinceTime != nil {
		query.Set("sinceTime", o.SinceTime.Format(time.RFC3339))
	}
	return query
}
