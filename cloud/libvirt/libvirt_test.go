package libvirt

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
	"wherry.dev/wherry/test/lab"
)

// packet reads one message of libvirt's protocol, which starts with its length.
func packet(from net.Conn) ([]byte, error) {
	length := make([]byte, 4)
	if _, err := io.ReadFull(from, length); err != nil {
		return nil, err
	}
	message := append(length, make([]byte, binary.BigEndian.Uint32(length)-4)...)
	_, err := io.ReadFull(from, message[4:])
	return message, err
}

// relay passes one call at a time through the faults.
func relay(faults *cloudtest.Faults, client net.Conn, socket string) {
	defer client.Close()
	server, err := net.Dial("unix", socket)
	if err != nil {
		return
	}
	defer server.Close()
	for {
		var request, answer []byte
		if request, err = packet(client); err != nil {
			return
		}
		// The data of an upload gets no answer until its end.
		const statusOffset, continues = 24, 2
		if faults.Call(func() {
			if _, err = server.Write(request); err == nil && binary.BigEndian.Uint32(request[statusOffset:]) != continues {
				answer, err = packet(server)
			}
		}) != 0 || err != nil {
			return
		}
		_, _ = client.Write(answer)
	}
}

func TestWithARealLibvirtd(t *testing.T) {
	if err := lab.CheckLibvirt(); err != nil {
		t.Skip(err)
	}
	// A socket's path must be short.
	dir, err := os.MkdirTemp("", "libvirt-")
	cloudtest.Must(t, err)
	defer os.RemoveAll(dir)
	l, err := lab.Up(t.Context(), filepath.Join(dir, "lab"), 1)
	cloudtest.Must(t, err)
	defer func() { cloudtest.Must(t, l.Down()) }()
	socket, err := l.Hosts[0].StartLibvirt(t.Context(), dir)
	cloudtest.Must(t, err)
	virsh := func(args ...string) string {
		t.Helper()
		out, err := l.Hosts[0].Run(t.Context(), append([]string{"virsh", "-q", "-c", "qemu:///system?socket=" + socket}, args...)...)
		cloudtest.Must(t, err)
		return out
	}
	virsh("vol-create-as", "default", "base", "1M", "--format", "qcow2")

	faults := &cloudtest.Faults{}
	listener, err := net.Listen("unix", filepath.Join(dir, "relay"))
	cloudtest.Must(t, err)
	defer listener.Close()
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(faults, client, socket)
		}
	}()
	peer := cloudtest.Peer{
		Faults: faults,
		Spec:   v1alpha1.MachineSpec{Libvirt: &v1alpha1.LibvirtMachine{CPUs: 1, MemoryMiB: 128, BaseImage: "base", DiskGiB: 1, Network: "default"}},
		New: func() cloud.Provider {
			p, err := New(Config{URI: "qemu:///system?socket=" + listener.Addr().String(), Emulate: true})
			cloudtest.Must(t, err)
			return p
		},
		Stop:   func(id string) { virsh("destroy", path.Base(id)) },
		Remove: func(id string) { virsh("undefine", path.Base(id)) },
		Resources: func() []string {
			volumes, err := filepath.Glob(filepath.Join(dir, "pool", "test-*"))
			cloudtest.Must(t, err)
			return strings.Fields(strings.Repeat("volume ", len(volumes)) + strings.Repeat("domain ", len(strings.Fields(virsh("list", "--all", "--name")))))
		},
	}
	cloudtest.Contract(t, peer)

	t.Run("Ignition's config reaches QEMU", func(t *testing.T) {
		peer.Spec.Flatcar = &v1alpha1.Flatcar{}
		m := cloudtest.Machine(peer.Spec)
		_, err := cloudtest.Ensure(t.Context(), peer.New().(cloud.Maker), m)
		seed := filepath.Join(dir, "pool", seedName(m))
		content, readErr := os.ReadFile(seed)
		command, runErr := l.Hosts[0].Run(t.Context(), "ps", "-wwo", "args", "-C", "qemu-system-x86")
		cloudtest.Must(t, errors.Join(err, readErr, runErr))
		if want, _ := m.UserData(); string(content) != string(want) || !strings.Contains(command, "name=opt/org.flatcar-linux/config,file="+seed) {
			t.Errorf("the seed is %q, and QEMU runs as %s", content, command)
		}
	})
}
