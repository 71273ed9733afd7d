package lab

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"wherry.dev/wherry/internal/hostnet/netns"
)

// Host is one machine of a lab. It sees this machine's files, apart from /run, /var/lib and /var/log.
type Host struct {
	lab    *Lab
	number int
}

// Name is the host's host name.
func (h *Host) Name() string { return "host-" + h.id() }

// Addr is the host's address on the switch.
func (h *Host) Addr() netip.Addr {
	if h.number == 0 {
		return netip.AddrFrom4([4]byte{198, 51, 100, 1})
	}
	return netip.AddrFrom4([4]byte{198, 51, 100, byte(10 + h.number)})
}

// VarLib returns where a path under the host's /var/lib is on this machine. HOME is /var/lib/home.
func (h *Host) VarLib(elem ...string) string {
	return filepath.Join(h.lab.dir, h.id(), "lib", filepath.Join(elem...))
}

// Command returns a command that runs on the host and is killed, with its children, when ctx ends.
// Its Process is only a wrapper: use Start for a program that must get signals. Append to Env to add to it.
func (h *Host) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, h.lab.script, append([]string{"run", h.id()}, args...)...)
	cmd.Env = append(os.Environ(), "LAB_DIR="+h.lab.dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// Run runs a command on the host and returns its standard output without the final newline.
// An error quotes its standard error.
func (h *Host) Run(ctx context.Context, args ...string) (string, error) {
	return output(h.Command(ctx, args...), h.Name()+": "+strings.Join(args, " "))
}

// PowerOff kills every process on the host at once. Its disk stays.
func (h *Host) PowerOff(ctx context.Context) error { return h.lab.do(ctx, "off", h.id()) }

// PowerOn boots the host and waits for its Docker Engine.
func (h *Host) PowerOn(ctx context.Context) error { return h.lab.do(ctx, "on", h.id()) }

// Cut unplugs the host from the switch.
func (h *Host) Cut(ctx context.Context) error { return h.lab.do(ctx, "cut", h.id()) }

// Mend plugs the host in again.
func (h *Host) Mend(ctx context.Context) error { return h.lab.do(ctx, "mend", h.id()) }

// DialContext connects from inside the host, and suits http.Transport and rest.Config. The address
// must be numeric or localhost, since a name would be looked up outside the lab.
func (h *Host) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	pid, err := h.InitPID()
	if err != nil {
		return nil, err
	}
	if port, ok := strings.CutPrefix(address, "localhost:"); ok {
		address = "127.0.0.1:" + port
	}
	return netns.Dial(ctx, fmt.Sprintf("/proc/%d/ns/net", pid), network, address)
}

// InitPID returns the id, on this machine, of the host's first process, from which all its daemons descend.
func (h *Host) InitPID() (int, error) {
	text, err := os.ReadFile(filepath.Join(h.lab.dir, h.id(), "pid"))
	if err != nil {
		return 0, fmt.Errorf("%s is off: %w", h.Name(), err)
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

func (h *Host) id() string { return strconv.Itoa(h.number) }
