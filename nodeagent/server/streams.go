package server

import (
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

// A session is a stream to one container.
type session struct {
	streams engine.Streams
	id      string
	opts    *remotecommand.Options
	caller  *caller
}

func (s *Server) withSession(w http.ResponseWriter, r *http.Request, serve func(session)) {
	pod := s.pod(w, r)
	if pod == nil {
		return
	}
	c, running := pod.Running(r.PathValue("container"))
	opts, err := remotecommand.NewOptions(r)
	if !running {
		err = fmt.Errorf("container %q in pod %q is not running", r.PathValue("container"), pod.Name)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	caller := newCaller(w, r)
	defer caller.hangUp()
	serve(session{s.Streams, c.ID, opts, caller})
}

func (s *Server) exec(w http.ResponseWriter, r *http.Request) {
	s.withSession(w, r, func(s session) {
		remotecommand.ServeExec(s.caller, r, s, "", "", "", r.URL.Query()["command"], s.opts, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
	})
}

func (s *Server) attach(w http.ResponseWriter, r *http.Request) {
	s.withSession(w, r, func(s session) {
		remotecommand.ServeAttach(s.caller, r, s, "", "", "", s.opts, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
	})
}

func (s session) ExecInContainer(_ context.Context, _, _, _ string, args []string, in io.Reader, out, errOut io.WriteCloser, tty bool, resize <-chan remotecommand.TerminalSize, _ time.Duration) error {
	ctx := s.caller.ctx
	return s.outcome(s.streams.Exec(ctx, s.id, engine.Command{Args: args, Stdio: stdio(ctx, in, out, errOut, tty, resize)}))
}

func (s session) AttachContainer(_ context.Context, _, _, _ string, in io.Reader, out, errOut io.WriteCloser, tty bool, resize <-chan remotecommand.TerminalSize) error {
	ctx := s.caller.ctx
	return s.outcome(s.streams.Attach(ctx, s.id, stdio(ctx, in, out, errOut, tty, resize)))
}

// outcome puts an error in the library's terms.
func (s session) outcome(err error) error {
	if code, ok := errors.AsType[engine.ExitError](err); ok {
		return utilexec.CodeExitError{Err: err, Code: int(code)}
	}
	if s.caller.ctx.Err() != nil && s.caller.conn != nil {
		// The library would log a caller's leaving as an error. With the connection closed, no one reads this as success.
		s.caller.conn.Close()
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
	caller := newCaller(w, r)
	defer caller.hangUp()
	portforward.ServePortForward(caller, r, forwarder{s.Pods, pod.Namespace, caller}, pod.Name, string(pod.UID), opts, streamIdleTimeout, streamCreationTimeout, portforward.SupportedProtocols)
}

type forwarder struct {
	pods      Pods
	namespace string
	caller    *caller
}

// PortForward dials from inside the pod, so it reaches ports that listen only on the pod's loopback.
func (f forwarder) PortForward(_ context.Context, name, uid string, port int32, stream io.ReadWriteCloser) error {
	ctx := f.caller.ctx
	defer stream.Close()
	// The pod is looked up for each connection, since its sandbox may have been replaced.
	pod := f.pods.Lookup(ctx, f.namespace, name)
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
