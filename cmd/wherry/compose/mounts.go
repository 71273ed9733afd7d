package compose

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/compose-spec/compose-go/v2/types"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// claimSize counts toward quotas. The built-in class does not enforce it.
	claimSize = "1Gi"
	// fileKey is the one key of a config's ConfigMap, and of a secret's Secret.
	fileKey = "content"
)

// A claim is a volume, and what it takes to give it its first contents.
type claim struct {
	object *corev1.PersistentVolumeClaim
	// dockerName is the name of the volume under Docker. An anonymous one has none.
	dockerName string
	external   bool
	users      []volumeUser
}

type volumeUser struct {
	service, target string
	// seeds is set if an empty volume gets what the service's image has at the target.
	seeds bool
}

func (t *translation) mount(m corev1.VolumeMount, source corev1.VolumeSource) {
	// A claim that is mounted twice is still one volume.
	i := slices.IndexFunc(t.pod.Volumes, func(v corev1.Volume) bool {
		return v.PersistentVolumeClaim != nil && source.PersistentVolumeClaim != nil && *v.PersistentVolumeClaim == *source.PersistentVolumeClaim
	})
	if i < 0 {
		i = len(t.pod.Volumes)
		t.pod.Volumes = append(t.pod.Volumes, corev1.Volume{Name: ObjectName(fmt.Sprintf("%s-%d", path.Base(m.MountPath), i)), VolumeSource: source})
	}
	m.Name, m.MountPath = t.pod.Volumes[i].Name, path.Clean(m.MountPath)
	t.container.VolumeMounts = append(t.container.VolumeMounts, m)
}

func (t *translation) mounts() {
	key := t.path + ".volumes"
	for _, v := range t.Volumes {
		t.screen(key, v, "type source target read_only bind volume tmpfs")
		if !path.IsAbs(v.Target) {
			t.refuse(key, "%s is not an absolute path; a volume's name of one letter is taken for a drive of Windows", v.Target)
			continue
		}
		switch v.Type {
		case types.VolumeTypeBind:
			t.bind(v)
		case types.VolumeTypeVolume:
			t.volume(v)
		case types.VolumeTypeTmpfs:
			t.screen(key+".tmpfs", v.Tmpfs, "size")
			t.memory(v.Target, ptr.Deref(v.Tmpfs, types.ServiceVolumeTmpfs{}).Size)
		default:
			t.refuse(key, "the type %s is not translated", v.Type)
		}
	}
	for _, entry := range t.Tmpfs {
		target, options, _ := strings.Cut(entry, ":")
		var size types.UnitBytes
		for option := range strings.FieldsFuncSeq(options, func(r rune) bool { return r == ',' }) {
			if text, ok := strings.CutPrefix(option, "size="); !ok || size.DecodeMapstructure(text) != nil {
				t.note(t.path+".tmpfs", "the option %s has no effect: the folder is open to all of the pod's users", option)
			}
		}
		t.memory(target, size)
	}
	if t.ShmSize > 0 {
		t.memory("/dev/shm", t.ShmSize)
	}
	// Compose keeps an image's own volumes from one container to the next, and databases count on that.
	for _, target := range t.image.Volumes {
		if !slices.ContainsFunc(t.container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == path.Clean(target) }) {
			t.volume(types.ServiceVolumeConfig{Target: target})
		}
	}
}

func (t *translation) memory(target string, size types.UnitBytes) {
	dir := &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}
	if size > 0 {
		dir.SizeLimit = quantity(size)
	}
	t.mount(corev1.VolumeMount{MountPath: target}, corev1.VolumeSource{EmptyDir: dir})
}

func (t *translation) bind(v types.ServiceVolumeConfig) {
	key, options := t.path+".volumes.bind", ptr.Deref(v.Bind, types.ServiceVolumeBind{CreateHostPath: true})
	t.screen(key, options, "propagation create_host_path selinux")
	t.pin("volumes")
	t.exclusive = t.exclusive || !v.ReadOnly
	if options.SELinux != "" {
		t.note(key+".selinux", "has no effect: a host's own folders are not relabelled; use chcon")
	}
	m := corev1.VolumeMount{MountPath: v.Target, ReadOnly: v.ReadOnly}
	switch strings.TrimPrefix(options.Propagation, "r") {
	case "slave":
		m.MountPropagation = new(corev1.MountPropagationHostToContainer)
	case "shared":
		m.MountPropagation = new(corev1.MountPropagationBidirectional)
	}
	source := &corev1.HostPathVolumeSource{Path: v.Source}
	switch info, err := os.Stat(v.Source); {
	case err == nil && !info.IsDir(), errors.Is(err, os.ErrPermission):
	case bool(options.CreateHostPath):
		source.Type = new(corev1.HostPathDirectoryOrCreate)
	default:
		source.Type = new(corev1.HostPathDirectory)
	}
	t.mount(m, corev1.VolumeSource{HostPath: source})
}

func (t *translation) volume(v types.ServiceVolumeConfig) {
	options := ptr.Deref(v.Volume, types.ServiceVolumeVolume{})
	t.screen(t.path+".volumes.volume", options, "nocopy subpath")
	source, config := "volumes."+v.Source, t.project.Volumes[v.Source]
	// As under Docker, the data goes with the volume's name, which is its key only by default.
	name, isOwn := strings.CutPrefix(config.Name, t.project.Name+"_")
	switch opts := config.DriverOpts; {
	case v.Source == "" && t.GetScale() > 1:
		t.note(t.path+".volumes", "%s lasts only as long as each container, since replicas cannot share an anonymous volume", v.Target)
		return
	case v.Source == "":
		source, name = t.path+".volumes."+path.Clean(v.Target), t.Name+path.Clean(v.Target)
	case config.Driver != "" && config.Driver != "local":
		t.refuse(source+".driver", "Docker's volume drivers are not used; make a PersistentVolume instead")
	case opts["o"] == "bind" && path.IsAbs(opts["device"]):
		t.note(source, "is a bind mount of %s, and gets no contents from the image", opts["device"])
		t.bind(types.ServiceVolumeConfig{Source: path.Join(opts["device"], options.Subpath), Target: v.Target, ReadOnly: v.ReadOnly, Bind: &types.ServiceVolumeBind{}})
		return
	default:
		t.screen(source, config, "name driver external")
		if !isOwn || bool(config.External) {
			t.note(source, "is a claim in this namespace, and is not shared with containers or other projects that use the Docker volume %s", config.Name)
		}
	}
	t.pin("volumes")
	t.exclusive = t.exclusive || !v.ReadOnly
	object, isNew := register(t.converter, &corev1.PersistentVolumeClaim{ObjectMeta: t.meta(source, name), Spec: corev1.PersistentVolumeClaimSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(claimSize)}},
	}})
	if isNew {
		if config.External {
			object.Annotations[externalAnnotation] = "true"
		}
		t.claims = append(t.claims, &claim{object: object, dockerName: config.Name, external: bool(config.External)})
	}
	c := t.claim(object.Name)
	c.users = append(c.users, volumeUser{t.Name, path.Clean(v.Target), !options.NoCopy && options.Subpath == ""})
	t.mount(corev1.VolumeMount{MountPath: v.Target, ReadOnly: v.ReadOnly, SubPath: options.Subpath},
		corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: object.Name}})
}

// files mounts each config and secret by itself, so that the rest of its folder stays the image's.
func (t *translation) files() {
	for _, ref := range t.Configs {
		source := "configs." + ref.Source
		object := &corev1.ConfigMap{ObjectMeta: t.meta(source, ref.Source)}
		if data := t.content(source, types.FileObjectConfig(t.project.Configs[ref.Source])); utf8.Valid(data) {
			object.Data = map[string]string{fileKey: string(data)}
		} else {
			object.BinaryData = map[string][]byte{fileKey: data}
		}
		volume := &corev1.ConfigMapVolumeSource{Name: object.Name, DefaultMode: modeOf(ref.Mode)}
		t.file("configs", "/", types.FileReferenceConfig(ref), object, corev1.VolumeSource{ConfigMap: volume})
	}
	for _, ref := range t.Secrets {
		source := "secrets." + ref.Source
		object := &corev1.Secret{ObjectMeta: t.meta(source, ref.Source), Data: map[string][]byte{fileKey: t.content(source, types.FileObjectConfig(t.project.Secrets[ref.Source]))}}
		volume := &corev1.SecretVolumeSource{SecretName: object.Name, DefaultMode: modeOf(ref.Mode)}
		t.file("secrets", "/run/secrets", types.FileReferenceConfig(ref), object, corev1.VolumeSource{Secret: volume})
	}
}

func modeOf(mode *types.FileMode) *int32 { return new(int32(ptr.Deref(mode, 0o444) & 0o777)) }

func (t *translation) file(key, folder string, ref types.FileReferenceConfig, object client.Object, source corev1.VolumeSource) {
	if cmp.Or(ref.UID, "0") != "0" || cmp.Or(ref.GID, "0") != "0" {
		t.refuse(t.path+"."+key+"."+ref.Source, "the file belongs to root; leave out uid and gid, and give a mode that others can read")
	}
	target := cmp.Or(ref.Target, ref.Source)
	if !path.IsAbs(target) {
		target = path.Join(folder, target)
	}
	t.inputs = append(t.inputs, t.addSupport(object))
	t.mount(corev1.VolumeMount{MountPath: target, SubPath: fileKey, ReadOnly: true}, source)
}

func (t *translation) content(source string, config types.FileObjectConfig) []byte {
	t.screen(source, config, "name file environment content")
	data := []byte(config.Content)
	if config.Environment != "" {
		value, ok := t.project.Environment[config.Environment]
		if data = []byte(value); !ok {
			t.refuse(source+".environment", "the variable %s is not set", config.Environment)
		}
	} else if config.File != "" {
		file, err := os.Open(config.File)
		if err == nil {
			defer file.Close()
			data, err = io.ReadAll(io.LimitReader(file, corev1.MaxSecretSize+1))
		}
		if err != nil {
			t.refuse(source+".file", "%v", err)
		}
	}
	if len(data) > corev1.MaxSecretSize {
		t.refuse(source, "it is larger than 1 MiB; use a bind mount")
	}
	return data
}
