package libvirt

import (
	"errors"

	virt "github.com/digitalocean/go-libvirt"
	xml "libvirt.org/go/libvirtxml"

	"wherry.dev/wherry/cloud"
)

func (p *Provider) define(conn *virt.Libvirt, m cloud.Machine) (virt.Domain, error) {
	s, err := p.storage(conn)
	if err != nil {
		return virt.Domain{}, err
	}
	disk, err := s.makeDisk(m)
	if err != nil {
		return virt.Domain{}, err
	}
	seed, err := s.makeSeed(m)
	if err != nil {
		return virt.Domain{}, err
	}
	domain := p.domain(m, disk, seed)
	if boot := m.Spec.Libvirt.DirectBoot; boot != nil {
		kernel, kernelErr := s.describe(boot.Kernel)
		initrd, initrdErr := s.describe(boot.Initrd)
		if err := errors.Join(kernelErr, initrdErr); err != nil {
			return virt.Domain{}, err
		}
		domain.OS.Kernel, domain.OS.Initrd, domain.OS.Cmdline = kernel.Target.Path, initrd.Target.Path, boot.Cmdline
	}
	text, err := domain.Marshal()
	if err != nil {
		return virt.Domain{}, err
	}
	return conn.DomainDefineXML(text)
}

func fileDisk(path, format, device string) xml.DomainDisk {
	return xml.DomainDisk{
		Driver: &xml.DomainDiskDriver{Name: "qemu", Type: format},
		Source: &xml.DomainDiskSource{File: &xml.DomainDiskSourceFile{File: path}},
		Target: &xml.DomainDiskTarget{Dev: device, Bus: "virtio"},
	}
}

func (p *Provider) domain(m cloud.Machine, disk, seed string) *xml.Domain {
	spec := m.Spec.Libvirt
	domain := &xml.Domain{
		Type: "kvm", CPU: &xml.DomainCPU{Mode: "host-model"},
		Name: m.ResourceName(), UUID: string(m.UID), Description: "Wherry's machine " + m.Name,
		Memory: &xml.DomainMemory{Unit: "MiB", Value: uint(spec.MemoryMiB)}, VCPU: &xml.DomainVCPU{Value: uint(spec.CPUs)},
		OS:       &xml.DomainOS{Type: &xml.DomainOSType{Type: "hvm"}},
		Features: &xml.DomainFeatureList{ACPI: &xml.DomainFeature{}},
		Devices: &xml.DomainDeviceList{
			Disks: []xml.DomainDisk{fileDisk(disk, "qcow2", "vda")},
			Interfaces: []xml.DomainInterface{{
				Source: &xml.DomainInterfaceSource{Network: &xml.DomainInterfaceSourceNetwork{Network: spec.Network}},
				Model:  &xml.DomainInterfaceModel{Type: "virtio"},
			}},
			Consoles: []xml.DomainConsole{{Source: &xml.DomainChardevSource{Pty: &xml.DomainChardevSourcePty{}}}},
			// Without one, a first boot waits long for its keys.
			RNGs: []xml.DomainRNG{{Model: "virtio", Backend: &xml.DomainRNGBackend{Random: &xml.DomainRNGBackendRandom{Device: "/dev/urandom"}}}},
		},
	}
	if p.config.Emulate {
		domain.Type, domain.CPU = "qemu", nil
	}
	if m.Spec.Flatcar == nil {
		cd := fileDisk(seed, "raw", "vdb")
		cd.ReadOnly = &xml.DomainDiskReadOnly{}
		domain.Devices.Disks = append(domain.Devices.Disks, cd)
		return domain
	}
	// Flatcar reads the first key, and Ignition as others build it the second.
	domain.SysInfo = []xml.DomainSysInfo{{FWCfg: &xml.DomainSysInfoFWCfg{Entry: []xml.DomainSysInfoEntry{
		{Name: "opt/org.flatcar-linux/config", File: seed}, {Name: "opt/com.coreos/config", File: seed},
	}}}}
	return domain
}
