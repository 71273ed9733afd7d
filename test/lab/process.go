package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Process is a long-running program on a host.
type Process struct {
	process *os.Process
	done    chan struct{}
	err     error // set before done is closed
	output  transcript
}

// Start runs a program on the host until it exits, ctx ends or the host loses power.
// To set its environment, start it through env.
func (h *Host) Start(ctx context.Context, args ...string) (*Process, error) {
	// The program is a grandchild in another PID namespace. A shell writes one byte to a socket and then
	// becomes the program; the kernel attaches the writer's id, as this machine numbers it.
	ours, theirs, err := credentialSockets()
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	p := &Process{done: make(chan struct{}), output: transcript{grown: make(chan struct{})}}
	cmd := h.Command(ctx, slices.Concat([]string{"sh", "-c", `echo >&3 && exec "$@" 3>&-`, "sh"}, args)...)
	cmd.ExtraFiles = []*os.File{theirs}
	cmd.Stdout, cmd.Stderr = &p.output, &p.output
	err = cmd.Start()
	theirs.Close()
	if err != nil {
		return nil, fmt.Errorf("starting %v on %s: %w", args, h.Name(), err)
	}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	pid, err := writerPID(ours)
	if err == nil {
		p.process, err = os.FindProcess(pid)
	}
	if err != nil {
		_ = cmd.Cancel()
		<-p.done
		return nil, fmt.Errorf("starting %v on %s: %w: %s", args, h.Name(), err, p.Output())
	}
	return p, nil
}

func credentialSockets() (*net.UnixConn, *os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("making a socket pair: %w", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "ours"), os.NewFile(uintptr(fds[1]), "theirs")
	defer ours.Close()
	if err := unix.SetsockoptInt(fds[0], unix.SOL_SOCKET, unix.SO_PASSCRED, 1); err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return conn.(*net.UnixConn), theirs, nil
}

func writerPID(conn *net.UnixConn) (int, error) {
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	control := make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	n, length, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return 0, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:length])
	if err != nil || n == 0 || len(messages) == 0 {
		return 0, errors.New("the program did not start")
	}
	credentials, err := unix.ParseUnixCredentials(&messages[0])
	if err != nil {
		return 0, err
	}
	return int(credentials.Pid), nil
}

// PID is the program's id on this machine, for reading /proc.
func (p *Process) PID() int { return p.process.Pid }

// Signal signals the program and nothing else.
func (p *Process) Signal(signal syscall.Signal) error { return p.process.Signal(signal) }

// Wait returns nil once the program has exited with status 0, or else an *exec.ExitError or ctx's error.
func (p *Process) Wait(ctx context.Context) error {
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Output is all that the program has written to standard output and standard error so far.
func (p *Process) Output() string {
	text, _ := p.output.read()
	return string(text)
}

// WaitForOutput returns as soon as the program has written the text.
func (p *Process) WaitForOutput(ctx context.Context, want string) error {
	for exited := false; ; {
		text, grown := p.output.read()
		if bytes.Contains(text, []byte(want)) {
			return nil
		}
		if exited {
			return fmt.Errorf("the program exited without writing %q:\n%s", want, text)
		}
		select {
		case <-grown:
		case <-p.done:
			exited = true
		case <-ctx.Done():
			return fmt.Errorf("waiting for %q: %w:\n%s", want, ctx.Err(), text)
		}
	}
}

// A transcript is output that can be read while it grows.
type transcript struct {
	mu    sync.Mutex
	text  []byte
	grown chan struct{}
}

func (t *transcript) Write(b []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, b...)
	close(t.grown)
	t.grown = make(chan struct{})
	return len(b), nil
}

func (t *transcript) read() ([]byte, <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text, t.grown
}
