package lab

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
)

// GuestGateway is a host's address on the network of its guests, which leads no further than the host does.
const GuestGateway = "192.0.2.1"

// CheckLibvirt says why this machine cannot run libvirtd on a lab host.
func CheckLibvirt() error {
	for _, program := range []string{"libvirtd", "virtlogd", "virsh", "qemu-system-x86_64", "qemu-img", "dnsmasq"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("this needs %s, which hack/install libvirt installs", program)
		}
	}
	return Check()
}

const startLibvirt = `
mkdir -p "$0/etc" "$0/pool" /var/log/libvirt
cat >"$0/etc/libvirtd.conf" <<END
unix_sock_dir = "$0"
auth_unix_rw = "none"
END
cat >"$0/etc/qemu.conf" <<END
user = "+0"
group = "+0"
security_driver = "none"
cgroup_controllers = []
namespaces = []
max_core = 0
END
mount --bind "$0/etc" /etc/libvirt
# Debian's build looks its own user up, whatever the configuration says.
{ cat /etc/passwd; echo libvirt-qemu:x:64055:64055::/:/bin/false; } >"$0/passwd"
{ cat /etc/group; echo libvirt-qemu:x:64055:; } >"$0/group"
mount --bind "$0/passwd" /etc/passwd
mount --bind "$0/group" /etc/group
{ virtlogd --daemon; libvirtd --daemon; } >/var/log/libvirt.log 2>&1 || { cat /var/log/libvirt.log >&2; exit 1; }
cat >"$0/network.xml" <<END
<network><name>default</name><forward mode="open"/><dns enable="no"/>
  <ip address="$1" prefix="24"><dhcp><range start="${1}0" end="${1}99"/></dhcp></ip></network>
END
export LIBVIRT_DEFAULT_URI="qemu:///system?socket=$0/libvirt-sock"
virsh net-create "$0/network.xml"
virsh pool-create-as default dir --target "$0/pool"`

// StartLibvirt runs libvirtd on the host, with a network and a storage pool named default. The pool is the folder
// pool in dir. It returns the path of the socket, which this machine can reach too.
func (h *Host) StartLibvirt(ctx context.Context, dir string) (socket string, err error) {
	_, err = h.Run(ctx, "sh", "-ec", startLibvirt, dir, GuestGateway)
	return filepath.Join(dir, "libvirt-sock"), err
}
