// Package vm boots the guests that hack/guest-image makes, under QEMU. A guest has its own kernel and systemd, and so
// shows what a lab host cannot. It has no route out, and the one way in is SSH from this machine's loopback.
package vm

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/crypto/ssh"
)

// Options describe a guest.
type Options struct {
	// Image is a folder that hack/guest-image has filled. The guest's writes do not reach it.
	Image string
	// Dir is a folder for the guest's own files, such as console.log.
	Dir        string
	KernelArgs []string
	// Accelerator is QEMU's. The default, tcg, is slow and works anywhere.
	Accelerator string
}

// A Guest is a running machine. Its methods may be called concurrently, apart from Reboot and Close.
type Guest struct {
	qemu    *exec.Cmd
	exited  chan struct{}
	stderr  bytes.Buffer
	address string
	key     ssh.Signer
	client  *ssh.Client
}

// Boot returns once the guest takes commands.
func Boot(ctx context.Context, opts Options) (*Guest, error) {
	g := &Guest{exited: make(chan struct{})}
	_, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	if g.key, err = ssh.NewSignerFromKey(private); err != nil {
		return nil, err
	}
	free, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	g.address = free.Addr().String()
	free.Close()

	g.qemu = exec.Command("qemu-system-x86_64", "-nodefaults", "-display", "none",
		"-machine", "q35", "-accel", cmp.Or(opts.Accelerator, "tcg"), "-smp", "2", "-m", "2G",
		"-kernel", filepath.Join(opts.Image, "vmlinuz"), "-initrd", filepath.Join(opts.Image, "initrd.img"),
		"-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off "+strings.Join(opts.KernelArgs, " "),
		"-drive", "if=virtio,format=raw,snapshot=on,file="+strings.ReplaceAll(filepath.Join(opts.Image, "disk.img"), ",", ",,"),
		"-nic", "user,model=virtio-net-pci,restrict=on,ipv6=off,hostfwd=tcp:"+g.address+"-:22",
		"-smbios", "type=11,value=io.systemd.credential:ssh.authorized_keys.root="+string(bytes.TrimSpace(ssh.MarshalAuthorizedKey(g.key.PublicKey()))),
		"-device", "virtio-rng-pci", "-serial", "file:"+filepath.Join(opts.Dir, "console.log"))
	g.qemu.Env, g.qemu.Stderr = append(os.Environ(), "TMPDIR="+opts.Dir), &g.stderr
	g.qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := g.qemu.Start(); err != nil {
		return nil, fmt.Errorf("starting QEMU: %w", err)
	}
	go func() {
		_ = g.qemu.Wait() // What it wrote says more.
		close(g.exited)
	}()
	if err := g.connect(ctx, ""); err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

const readBootID = "cat /proc/sys/kernel/random/boot_id"

// connect waits for another boot than the given one.
func (g *Guest) connect(ctx context.Context, lastBoot string) error {
	for {
		err := g.dial()
		if err == nil {
			var boot string
			if boot, err = g.Run(ctx, nil, readBootID); err == nil && boot != lastBoot {
				return nil
			}
			g.client.Close()
		}
		select {
		case <-ctx.Done():
			return errors.Join(fmt.Errorf("waiting for the guest to boot: %w", ctx.Err()), err)
		case <-g.exited:
			return fmt.Errorf("QEMU exited: %s", &g.stderr)
		case <-time.After(time.Second):
		}
	}
}

func (g *Guest) dial() error {
	conn, err := net.Dial("tcp", g.address)
	if err != nil {
		return err
	}
	// QEMU accepts at once, even if nothing in the guest will ever answer.
	timeout := time.AfterFunc(15*time.Second, func() { conn.Close() })
	defer timeout.Stop()
	// The guest makes its key at its first boot, so there is none to expect.
	session, channels, requests, err := ssh.NewClientConn(conn, g.address, &ssh.ClientConfig{
		User: "root", Auth: []ssh.AuthMethod{ssh.PublicKeys(g.key)}, HostKeyCallback: ssh.InsecureIgnoreHostKey(),
	})
	if err == nil {
		g.client = ssh.NewClient(session, channels, requests)
	}
	return err
}

// Run runs a shell script as root, and returns its trimmed output. An error quotes its standard error.
func (g *Guest) Run(ctx context.Context, stdin io.Reader, script string) (string, error) {
	session, err := g.client.NewSession()
	if err != nil {
		return "", err
	}
	defer session.Close()
	defer context.AfterFunc(ctx, func() { session.Close() })()
	var stderr bytes.Buffer
	session.Stdin, session.Stderr = stdin, &stderr
	out, err := session.Output("set -e\n" + script)
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", script, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(bytes.TrimSpace(out)), err
}

// DialContext makes a TCP connection from inside the guest, and suits http.Transport and rest.Config.
func (g *Guest) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return g.client.DialContext(ctx, network, address)
}

// Reboot shuts the guest down in good order, and returns once it is back.
func (g *Guest) Reboot(ctx context.Context) error {
	boot, err := g.Run(ctx, nil, readBootID+"; systemd-run --quiet --on-active=1 systemctl reboot")
	if err != nil {
		return err
	}
	g.client.Close()
	return g.connect(ctx, boot)
}

// Close pulls the plug, and with that the guest's disk is gone.
func (g *Guest) Close() {
	_ = g.qemu.Process.Kill() // It may have exited.
	<-g.exited
}
