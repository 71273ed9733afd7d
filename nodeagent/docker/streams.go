package docker

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/client"
	"golang.org/x/sys/unix"

	"wherry.dev/wherry/nodeagent/engine"
)

// killTimeout is short because the agent may be on its way out.
const killTimeout = 500 * time.Millisecond

func (e *Engine) hasTTY(ctx context.Context, id string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	got, err := e.inspect(ctx, id, nil)
	return got.Config.Tty, err
}

// Attach implements engine.Streams.
func (e *Engine) Attach(ctx context.Context, id string, stdio engine.Stdio) (err error) {
	// The container decides how its output is framed, whatever the caller asked for.
	if stdio.TTY, err = e.hasTTY(ctx, id); err != nil {
		return err
	}
	conn, err := e.api().ContainerAttach(ctx, id, client.ContainerAttachOptions{Stream: true, Stdin: stdio.In != nil, Stdout: true, Stderr: true})
	if err != nil {
		return plain(err)
	}
	return pump(ctx, conn.HijackedResponse, stdio, func(ctx context.Context, size client.ContainerResizeOptions) error {
		_, err := e.api().ContainerResize(ctx, id, size)
		return err
	})
}

// Exec implements engine.Streams.
func (e *Engine) Exec(ctx context.Context, id string, command engine.Command) error {
	// Output is always attached, since its end is how one learns that the process has ended.
	exec, err := e.api().ExecCreate(ctx, id, client.ExecCreateOptions{
		Cmd: command.Args, TTY: command.TTY, AttachStdin: command.In != nil, AttachStdout: true, AttachStderr: true,
	})
	if err != nil {
		return fmt.Errorf("%w: %w", engine.ErrNotStarted, plain(err))
	}
	conn, err := e.startExec(ctx, exec.ID, command)
	if err != nil {
		return plain(err)
	}
	err = pump(ctx, conn.HijackedResponse, command.Stdio, func(ctx context.Context, size client.ContainerResizeOptions) error {
		_, err := e.api().ExecResize(ctx, exec.ID, client.ExecResizeOptions(size))
		return err
	})
	if err == nil {
		err = e.awaitExit(ctx, exec.ID)
	}
	if ctx.Err() != nil {
		if command.KillOnCancel {
			e.killExec(context.WithoutCancel(ctx), exec.ID)
		}
		return ctx.Err()
	}
	return err
}

// startExec outlasts the caller's context if the process must die with it. Docker starts the process even when its
// client has hung up, and until then there is nothing to kill.
func (e *Engine) startExec(ctx context.Context, execID string, command engine.Command) (client.ExecAttachResult, error) {
	if command.KillOnCancel {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
		defer cancel()
	}
	return e.api().ExecAttach(ctx, execID, client.ExecAttachOptions{TTY: command.TTY})
}

// awaitExit polls, since Docker may close the streams a moment before it records the status.
func (e *Engine) awaitExit(ctx context.Context, execID string) error {
	for delay := 2 * time.Millisecond; ; delay = min(2*delay, time.Second) {
		switch got, err := e.api().ExecInspect(ctx, execID, client.ExecInspectOptions{}); {
		case err != nil:
			return plain(err)
		case !got.Running && got.ExitCode != 0:
			return engine.ExitError(got.ExitCode)
		case !got.Running:
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(delay):
		}
	}
}

// killExec signals the process itself, since Docker has no call for that.
func (e *Engine) killExec(ctx context.Context, execID string) {
	ctx, cancel := context.WithTimeout(ctx, killTimeout)
	defer cancel()
	for ctx.Err() == nil {
		got, err := e.api().ExecInspect(ctx, execID, client.ExecInspectOptions{})
		if err != nil || !got.Running {
			return
		}
		if got.PID > 1 {
			// The id is the host's only if the agent shares Docker's view of processes.
			if groups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", got.PID)); strings.Contains(string(groups), got.ContainerID) {
				killTree(got.PID)
			}
			return
		}
		time.Sleep(killTimeout / 10) // It is still starting.
	}
}

// killTree lets a shell reap its children before it dies. As orphans they would stay zombies under a
// process 1 that does not reap.
func killTree(pid int) {
	children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
	for child := range strings.FieldsSeq(string(children)) {
		if n, err := strconv.Atoi(child); err == nil {
			_ = unix.Kill(n, unix.SIGKILL)
		}
	}
	if len(children) > 0 {
		time.Sleep(killTimeout / 10)
	}
	_ = unix.Kill(-pid, unix.SIGKILL) // The runtime makes it the leader of a process group.
}

// pump joins a process's streams to the caller's until its output ends.
func pump(ctx context.Context, conn client.HijackedResponse, stdio engine.Stdio, resize func(context.Context, client.ContainerResizeOptions) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, conn.Close)
	if stdio.In != nil {
		// A read cannot be interrupted. This ends when the caller closes its stream.
		go func() {
			_, _ = io.Copy(conn.Conn, stdio.In)
			_ = conn.CloseWrite()
		}()
	}
	if stdio.Resize != nil {
		go func() {
			for {
				select {
				case <-ctx.Done():
					return
				case size, ok := <-stdio.Resize:
					if !ok {
						return
					}
					// This fails only if the process has gone, which the output shows.
					_ = resize(ctx, client.ContainerResizeOptions{Width: uint(size.Width), Height: uint(size.Height)})
				}
			}
		}()
	}
	return copyOutput(conn.Reader, stdio)
}

func copyOutput(from io.Reader, to engine.Stdio) (err error) {
	if to.Out == nil {
		to.Out = io.Discard
	}
	if to.Err == nil {
		to.Err = io.Discard
	}
	if to.TTY {
		_, err = io.Copy(to.Out, from)
	} else {
		_, err = stdcopy.StdCopy(to.Out, to.Err, from)
	}
	return err
}
