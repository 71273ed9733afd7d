package server

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/pods"
	"wherry.dev/wherry/nodeagent/podspec"
)

type logRequest struct {
	engine.LogOptions
	previous bool
	limit    int64
	stream   string
}

func parseLogRequest(query url.Values, now time.Time) (logRequest, error) {
	var errs []error
	flag := func(name string) bool { return query.Get(name) == "true" || query.Get(name) == "1" }
	number := func(name string, least int64) *int64 {
		if query.Get(name) == "" {
			return nil
		}
		n, err := strconv.ParseInt(query.Get(name), 10, 64)
		if err != nil || n < least {
			errs = append(errs, fmt.Errorf("%s must be a whole number of at least %d", name, least))
		}
		return &n
	}
	r := logRequest{
		Follow: flag("follow"), Timestamps: flag("timestamps"), TailLines: number("tailLines", 0),
		previous: flag("previous"), limit: math.MaxInt64, stream: query.Get("stream"),
	}
	if limit := number("limitBytes", 1); limit != nil {
		r.limit = *limit
	}
	if seconds := number("sinceSeconds", 1); seconds != nil {
		r.Since = now.Add(-podspec.Seconds(*seconds))
	}
	if text := query.Get("sinceTime"); text != "" {
		var err error
		if r.Since, err = time.Parse(time.RFC3339, text); err != nil {
			errs = append(errs, errors.New("sinceTime must be a time in RFC 3339 form"))
		}
	}
	if r.Since.Unix() <= 0 {
		r.Since = time.Time{}
	}
	return r, errors.Join(errs...)
}

// logSource picks the attempt whose log is meant. For a container that waits to restart, that is the one that crashed.
func logSource(pod *corev1.Pod, name string, previous bool) (string, error) {
	if _, ok := podspec.Find(pod, name); !ok {
		return "", fmt.Errorf("container %q is not valid for pod %q", name, pod.Name)
	}
	cs := pods.StatusOf(pod, name)
	switch last, waiting := cs.LastTerminationState.Terminated, cs.State.Waiting; {
	case previous && last == nil:
		return "", fmt.Errorf("previous terminated container %q in pod %q not found", name, pod.Name)
	case previous:
		return pods.EngineID(last.ContainerID), nil
	case cs.ContainerID != "":
		return pods.EngineID(cs.ContainerID), nil
	case waiting != nil:
		return "", fmt.Errorf("container %q in pod %q is waiting to start: %s", name, pod.Name, waiting.Reason)
	}
	return "", fmt.Errorf("container %q in pod %q is waiting to start: ContainerCreating", name, pod.Name)
}

func (s *Server) logs(w http.ResponseWriter, r *http.Request) {
	pod := s.pod(w, r)
	if pod == nil {
		return
	}
	request, err := parseLogRequest(r.URL.Query(), time.Now())
	var id string
	if err == nil {
		id, err = logSource(pod.Pod, r.PathValue("container"), request.previous)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if !slices.ContainsFunc(pod.Containers, func(c engine.Container) bool { return c.ID == id }) {
		http.Error(w, "the container was removed from the node, and its log with it", http.StatusBadRequest)
		return
	}

	w.Header().Set("Content-Type", "text/plain")
	out := &logWriter{w: w, left: request.limit, flush: request.Follow}
	if request.Follow {
		_, _ = out.Write(nil) // The caller hears at once that it is connected, even if the container is quiet.
	}
	var stdout, stderr io.Writer = out, out
	switch request.stream {
	case corev1.LogStreamStdout:
		stderr = nil
	case corev1.LogStreamStderr:
		stdout = nil
	}
	switch err := s.Streams.Logs(r.Context(), id, request.LogOptions, stdout, stderr); {
	case err == nil || out.left == 0:
	case !out.begun:
		http.Error(w, "reading the log: "+err.Error(), http.StatusInternalServerError)
	default:
		panic(http.ErrAbortHandler) // A log that was cut short must not look complete.
	}
}

type logWriter struct {
	w            http.ResponseWriter
	left         int64
	flush, begun bool
}

func (l *logWriter) Write(p []byte) (int, error) {
	l.begun = true
	n, err := l.w.Write(p[:min(int64(len(p)), l.left)])
	if err == nil && l.flush {
		err = http.NewResponseController(l.w).Flush()
	}
	if l.left -= int64(n); err == nil && l.left == 0 {
		err = io.ErrShortWrite
	}
	return n, err
}
