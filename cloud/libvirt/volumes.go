package libvirt

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	virt "github.com/digitalocean/go-libvirt"
	"github.com/kdomanski/iso9660"
	"libvirt.org/go/libvirtxml"

	"wherry.dev/wherry/cloud"
)

func diskName(m cloud.Machine) string { return m.ResourceName() + ".qcow2" }
func seedName(m cloud.Machine) string { return m.ResourceName() + ".seed" }

// storage is a pool on a connection.
type storage struct {
	*virt.Libvirt
	pool virt.StoragePool
}

// storage rereads the pool, so that files which were copied into it count. That fails while a volume is being made.
func (p *Provider) storage(conn *virt.Libvirt) (storage, error) {
	pool, err := conn.StoragePoolLookupByName(p.config.Pool)
	if err == nil {
		_ = conn.StoragePoolRefresh(pool, 0)
	}
	return storage{conn, pool}, err
}

func (s storage) describe(name string) (described libvirtxml.StorageVolume, err error) {
	volume, err := s.StorageVolLookupByName(s.pool, name)
	if err != nil {
		return described, err
	}
	text, err := s.StorageVolGetXMLDesc(volume, 0)
	if err != nil {
		return described, err
	}
	if err = described.Unmarshal(text); err == nil && (described.Target == nil || described.Target.Format == nil || described.Capacity == nil) {
		err = fmt.Errorf("the volume %s is not a file: use a pool of the type dir", name)
	}
	return described, err
}

// replace makes a volume afresh, since a crash may have left half of one, and returns its path.
func (s storage) replace(want libvirtxml.StorageVolume, content []byte) (string, error) {
	text, err := want.Marshal()
	if err := errors.Join(err, s.delete(want.Name)); err != nil {
		return "", err
	}
	volume, err := s.StorageVolCreateXML(s.pool, text, 0)
	if err == nil && content != nil {
		err = s.StorageVolUpload(volume, bytes.NewReader(content), 0, uint64(len(content)), 0)
	}
	if err != nil {
		return "", fmt.Errorf("making the volume %s: %w", want.Name, err)
	}
	return s.StorageVolGetPath(volume)
}

func (s storage) delete(name string) error {
	volume, err := s.StorageVolLookupByName(s.pool, name)
	if err == nil {
		err = s.StorageVolDelete(volume, 0)
	}
	if hasCode(err, virt.ErrNoStorageVol) {
		return nil
	}
	return err
}

func newVolume(name, format string, size uint64) libvirtxml.StorageVolume {
	return libvirtxml.StorageVolume{
		Name: name, Capacity: &libvirtxml.StorageVolumeSize{Unit: "bytes", Value: size},
		Target: &libvirtxml.StorageVolumeTarget{Format: &libvirtxml.StorageVolumeTargetFormat{Type: format}},
	}
}

func (s storage) makeDisk(m cloud.Machine) (string, error) {
	base, err := s.describe(m.Spec.Libvirt.BaseImage)
	if err != nil {
		return "", fmt.Errorf("finding the base image: %w", err)
	}
	disk := newVolume(diskName(m), "qcow2", max(uint64(m.Spec.Libvirt.DiskGiB)<<30, base.Capacity.Value))
	disk.BackingStore = &libvirtxml.StorageVolumeBackingStore{Path: base.Target.Path, Format: base.Target.Format}
	return s.replace(disk, nil)
}

// makeSeed stores the user data: as it is for Ignition, and on a CD for cloud-init.
func (s storage) makeSeed(m cloud.Machine) (string, error) {
	content, err := m.UserData()
	if err == nil && m.Spec.Flatcar == nil {
		content, err = seedImage(m, content)
	}
	if err != nil {
		return "", err
	}
	return s.replace(newVolume(seedName(m), "raw", uint64(len(content))), content)
}

func seedImage(m cloud.Machine, userData []byte) ([]byte, error) {
	writer, err := iso9660.NewWriter()
	if err != nil {
		return nil, err
	}
	var image bytes.Buffer
	err = errors.Join(
		writer.AddFile(bytes.NewReader(userData), "user-data"),
		writer.AddFile(strings.NewReader(fmt.Sprintf("instance-id: %s\nlocal-hostname: %q\n", m.ResourceName(), m.Name)), "meta-data"),
		writer.WriteTo(&image, "cidata"), writer.Cleanup())
	return image.Bytes(), err
}

func (p *Provider) deleteVolumes(conn *virt.Libvirt, m cloud.Machine) error {
	s, err := p.storage(conn)
	if err != nil {
		return err
	}
	return errors.Join(s.delete(diskName(m)), s.delete(seedName(m)))
}
