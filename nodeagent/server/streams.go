package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	utilexec "k8s.io/utils/exec"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/probe"
)

const (
	streamIdleTimeout     = 4 * time.Hour
	streamCreationTimeout = 30 * time.Second
)

// session is a stream to one container.
type session struct {
	streams engine.Streams
	id      string
}

func (s *Server) session(w http.ResponseWriter, r *http.Request) (session, *remotecommand.Options, bool) {
	pod := s.pod(w, r)
	if pod == nil {
		return session{}, nil, false
	}
	c, running := pod.Running(r.PathValue("container"))
	if !running {
		http.Error(w, fmt.Sprintf("container %q in pod %q is not running", r.PathValue("container"), pod.Name), http.StatusBadRequest)
		return session{}, nil, false
	}
	opts, err := remotecommand.NewOptions(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
	}
	return session{s.Streams, c.ID}, opts, err == nil
}

func (s *Server) exec(w http.ResponseWriter, r *http.Request) {
	if session, opts, ok := s.session(w, r); ok {
		w, r, done := untilHangUp(w, r)
		defer done()
		remotecommand.ServeExec(w, r, session, "", "", "", r.URL.Query()["command"], opts, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
	}
}

func (s *Server) attach(w http.ResponseWriter, r *http.Request) {
	if session, opts, ok := s.session(w, r); ok {
		w, r, done := untilHangUp(w, r)
		defer done()
		remotecommand.ServeAttach(w, r, session, "", "", "", opts, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
	}
}

func (s session) ExecInContainer(ctx context.Context, _, _, _ string, args []string, in io.Reader, out, errOut io.WriteCloser, tty bool, resize <-chan remotecommand.TerminalSize, _ time.Duration) error {
	err := s.streams.Exec(ctx, s.id, engine.Command{Args: args, Stdio: stdio(ctx, in, out, errOut, tty, resize)})
	if code, ok := errors.AsType[engine.ExitError](err); ok {
		return utilexec.CodeExitError{Err: err, Code: int(code)}
	}
	return unlessEnded(ctx, err)
}

func (s session) AttachContainer(ctx context.Context, _, _, _ string, in io.Reader, out, errOut io.WriteCloser, tty bool, resize <-chan remotecommand.TerminalSize) error {
	return unlessEnded(ctx, s.streams.Attach(ctx, s.id, stdio(ctx, in, out, errOut, tty, resize)))
}

// unlessEnded keeps a caller's leaving out of the log. The connection is closed by then, so no one reads it as success.
func unlessEnded(ctx context.Context, err error) error {
	if errors.Is(context.Cause(ctx), errHungUp) {
		return nil
	}
	return err
}

func stdio(ctx context.Context, in io.Reader, out, errOut io.Writer, tty bool, resize <-chan remotecommand.TerminalSize) engine.Stdio {
	s := engine.Stdio{In: in, Out: out, Err: errOut, TTY: tty}
	if resize == nil {
		return s
	}
	sizes := make(chan engine.TerminalSize)
	s.Resize = sizes
	go func() {
		for size := range resize { // It is closed with the connection.
			select {
			case sizes <- engine.TerminalSize(size):
			case <-ctx.Done():
			}
		}
	}()
	return s
}

func (s *Server) portForward(w http.ResponseWriter, r *http.Request) {
	pod := s.pod(w, r)
	if pod == nil {
		return
	}
	opts, err := portforward.NewV4Options(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	w, r, done := untilHangUp(w, r)
	defer done()
	portforward.ServePortForward(w, r, forwarder{s.Pods, pod.Namespace, r.Context()}, pod.Name, string(pod.UID), opts, streamIdleTimeout, streamCreationTimeout, portforward.SupportedProtocols)
}

type forwarder struct {
	pods      Pods
	namespace string
	// connection ends with the caller's connection, which the context that the library passes may not.
	connection context.Context
}

// PortForward dials from inside the pod, so it reaches ports that listen only on the pod's loopback.
func (f forwarder) PortForward(_ context.Context, name, uid string, port int32, stream io.ReadWriteCloser) error {
	ctx := f.connection
	defer stream.Close()
	// The pod is looked up for each connection, since its sandbox may have been replaced.
	pod := f.pods.Lookup(f.namespace, name)
	if pod == nil || string(pod.UID) != uid || pod.Sandbox.ID == "" {
		return errors.New("the pod is not running")
	}
	conn, err := probe.DialIn(ctx, podspec.NetNS(pod.Pod, pod.Sandbox), net.JoinHostPort("localhost", strconv.Itoa(int(port))))
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	go func() {
		_, _ = io.Copy(conn, stream)
		_ = conn.(*net.TCPConn).CloseWrite()
		// What the caller sends to a closed port would otherwise hold up its other connections.
		_, _ = io.Copy(io.Discard, stream)
	}()
	// Either side may drop a connection. Reporting that would make kubectl end the whole session.
	_, _ = io.Copy(stream, conn)
	return nil
}

var errHungUp = errors.New("the caller hung up")

// untilHangUp ties a request's context and its hijacked connection together, which net/http ceases to do:
// when either ends, so does the other.
func untilHangUp(w http.ResponseWriter, r *http.Request) (http.ResponseWriter, *http.Request, func()) {
	ctx, cancel := context.WithCancelCause(r.Context())
	return &hijacker{w, ctx, cancel}, r.WithContext(ctx), func() { cancel(nil) }
}

type hijacker struct {
	http.ResponseWriter
	ctx    context.Context
	cancel context.CancelCauseFunc
}

func (h *hijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(h.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	context.AfterFunc(h.ctx, func() { conn.Close() })
	watched := &watchedConn{conn, buffers.Reader, h.cancel}
	return watched, bufio.NewReadWriter(bufio.NewReader(watched), buffers.Writer), nil
}

type watchedConn struct {
	net.Conn
	buffered io.Reader
	cancel   context.CancelCauseFunc
}

func (c *watchedConn) Read(p []byte) (int, error) {
	n, err := c.buffered.Read(p)
	if err != nil {
		c.Close()
		c.cancel(errHungUp)
	}
	return n, err
}
