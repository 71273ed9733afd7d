package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/nodeagent/podspec"
)

// TestMain runs the tests in a mount namespace of their own, and under a umask that spoils any mode left to chance.
func TestMain(m *testing.M) {
	const inside = "WHERRY_TEST_MOUNT_NAMESPACE"
	if unix.Umask(0o077); os.Geteuid() != 0 || os.Getenv(inside) != "" {
		os.Exit(m.Run())
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), inside+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	if err := cmd.Run(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// objects serves one set of keys as every ConfigMap and Secret, or none if it is nil.
type objects struct{ data map[string][]byte }

func (o *objects) ConfigMap(_ context.Context, name string) (*corev1.ConfigMap, error) {
	if o.data == nil {
		return nil, apierrors.NewNotFound(corev1.Resource("configmap"), name)
	}
	return &corev1.ConfigMap{BinaryData: o.data}, nil
}

func (o *objects) Secret(context.Context, string) (*corev1.Secret, error) {
	return &corev1.Secret{Data: o.data}, nil
}

func setUp(t *testing.T, spec string) (*Set, *corev1.Pod, *objects) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("mounting needs root")
	}
	pod, o := &corev1.Pod{}, &objects{map[string][]byte{"a": []byte("1"), "b": []byte("2")}}
	must(t, yaml.UnmarshalStrict([]byte(spec), &pod.Spec))
	s := &Set{
		Dir: filepath.Join(t.TempDir(), "my volumes"), Objects: o,
		Allocatable: func() corev1.ResourceList { return corev1.ResourceList{"memory": resource.MustParse("1Gi")} },
	}
	t.Cleanup(func() { must(t, s.Release()) })
	return s, pod, o
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *Set) in(volume string, rel ...string) string {
	v, _ := s.Get(volume)
	return filepath.Join(append([]string{v.Path}, rel...)...)
}

func expectStat(t *testing.T, path, want string) {
	t.Helper()
	var stat unix.Stat_t
	must(t, unix.Stat(path, &stat))
	if got := fmt.Sprintf("%o %d:%d", stat.Mode&0o7777, stat.Uid, stat.Gid); got != want {
		t.Errorf("%s is %s, want %s", path, got, want)
	}
}

func expectText(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); string(got) != want || err != nil {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

const everyKind = `
volumes:
- {name: disk, emptyDir: {}}
- {name: memory, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
- {name: config, configMap: {name: c}}
- {name: secret, secret: {secretName: s, defaultMode: 0755, items: [{key: a, path: deep/run}, {key: b, path: key, mode: 0400, user: 7}]}}
`

func TestModesDoNotDependOnTheUmask(t *testing.T) {
	s, pod, _ := setUp(t, everyKind)
	must(t, s.Prepare(t.Context(), pod))
	expectStat(t, s.in("disk"), "777 0:0")
	expectStat(t, s.in("memory"), "777 0:0")
	expectStat(t, s.in("config", "a"), "644 0:0")
	expectStat(t, s.in("config", dataLink), "755 0:0")
	expectStat(t, s.in("secret", "deep"), "755 0:0")
	expectStat(t, s.in("secret", "deep/run"), "755 0:0")
	expectStat(t, s.in("secret", "key"), "400 7:0")

	var system unix.Statfs_t
	if must(t, unix.Statfs(s.in("secret"), &system)); system.Type != unix.TMPFS_MAGIC {
		t.Error("the Secret is not in a tmpfs")
	}
	if err := os.WriteFile(s.in("memory", "big"), make([]byte, 2<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("writing beyond the size limit: %v", err)
	}
}

func TestFSGroupOwnsAllButHostPaths(t *testing.T) {
	host := filepath.Join(t.TempDir(), "made")
	s, pod, _ := setUp(t, everyKind+"- {name: host, hostPath: {type: DirectoryOrCreate, path: "+host+"}}\nsecurityContext: {fsGroup: 2000}")
	must(t, s.Prepare(t.Context(), pod))
	expectStat(t, s.in("disk"), "2777 0:2000")
	expectStat(t, s.in("memory"), "2777 0:2000")
	expectStat(t, s.in("secret", "deep"), "2755 0:2000")
	expectStat(t, s.in("secret", "key"), "440 7:2000")
	expectStat(t, host, "755 0:0")

	outside := filepath.Join(t.TempDir(), "outside")
	must(t, errors.Join(touch(outside), os.Symlink(outside, filepath.Join(host, "link")), touch(filepath.Join(host, "dir/file"))))
	must(t, giveToGroup(t.Context(), host, 2000, false))
	expectStat(t, filepath.Join(host, "dir"), "2770 0:2000")
	expectStat(t, filepath.Join(host, "dir/file"), "660 0:2000")
	expectStat(t, outside, "600 0:0")
}

func TestProjectedFilesChangeTogetherAndOnlyWhenTheyDiffer(t *testing.T) {
	s, pod, o := setUp(t, "volumes: [{name: v, configMap: {name: c}}]")
	refresh := func(s *Set) (version string, err error) {
		_, err = s.Refresh(t.Context(), pod)
		version, _ = os.Readlink(s.in("v", dataLink))
		return version, err
	}
	first, err := refresh(s)
	must(t, err)
	if again, _ := refresh(&Set{Dir: s.Dir, Objects: o}); again != first {
		t.Error("the next agent rewrote files that had not changed")
	}

	o.data = map[string][]byte{"a": []byte("3")}
	second, err := refresh(s)
	must(t, err)
	expectText(t, s.in("v", "a"), "3")
	if entries, _ := os.ReadDir(s.in("v")); second == first || len(entries) != 3 {
		t.Errorf("the volume holds %v, want a new version, its link and a", entries)
	}

	o.data = nil
	if _, err := refresh(s); !apierrors.IsNotFound(err) {
		t.Errorf("with the ConfigMap gone: %v", err)
	}
	must(t, s.Prepare(t.Context(), pod))
	expectText(t, s.in("v", "a"), "3")
}

func TestItemPathsCannotLeaveTheVolume(t *testing.T) {
	for _, path := range []string{"../x", "/x", "a/../../x", "..data", "..data/x", "."} {
		s, pod, _ := setUp(t, fmt.Sprintf("volumes: [{name: v, configMap: {name: c, items: [{key: a, path: %q}]}}]", path))
		if err := s.Prepare(t.Context(), pod); err == nil {
			t.Errorf("%s was accepted", path)
		}
	}
}

func TestHostPathTypes(t *testing.T) {
	dir := t.TempDir()
	for _, tc := range []struct {
		path string
		kind corev1.HostPathType
		ok   bool
	}{
		{dir, "Directory", true}, {dir, "File", false}, {dir, "Socket", false}, {dir + "/none", "Directory", false},
		{dir + "/f", "FileOrCreate", true}, {dir + "/f", "File", true}, {dir + "/f", "DirectoryOrCreate", false},
		{dir + "/no/f", "FileOrCreate", false}, {"/dev/null", "CharDevice", true}, {"/dev/null", "BlockDevice", false},
	} {
		if err := hostPath(&corev1.HostPathVolumeSource{Path: tc.path, Type: &tc.kind}); (err == nil) != tc.ok {
			t.Errorf("%s as %s: %v", tc.path, tc.kind, err)
		}
	}
}

func (s *Set) source(m corev1.VolumeMount) (string, error) {
	m.MountPath = "/m"
	mounts, err := s.Mounts(&corev1.Container{Name: "c", VolumeMounts: []corev1.VolumeMount{m}}, map[string]string{"UP": "..", "POD": "web"}, podspec.Features{}, nil)
	if err != nil {
		return "", err
	}
	return mounts[0].Source, nil
}

func TestSubPathStaysInItsVolume(t *testing.T) {
	s, pod, _ := setUp(t, everyKind)
	must(t, s.Prepare(t.Context(), pod))
	outside := t.TempDir()
	climb, err := filepath.Rel(s.in("disk"), outside)
	must(t, errors.Join(err, os.Symlink(outside, s.in("disk", "absolute")), os.Symlink(climb, s.in("disk", "relative")), os.Symlink("loop", s.in("disk", "loop"))))
	for _, m := range []corev1.VolumeMount{
		{SubPath: ".."}, {SubPath: "/etc"}, {SubPath: "absolute"}, {SubPath: "relative"}, {SubPath: "loop"},
		{SubPath: "absolute/new"}, {SubPath: "relative/new"}, {SubPathExpr: "$(UP)/x"}, {SubPathExpr: "$(NONE)"},
	} {
		m.Name = "disk"
		if _, err := s.source(m); err == nil {
			t.Errorf("%s%s was accepted", m.SubPath, m.SubPathExpr)
		}
	}
	if entries, _ := os.ReadDir(outside); len(entries) > 0 {
		t.Errorf("%v was made outside the volume", entries)
	}
	if _, err := s.ReadFile("disk", "relative/x"); err == nil || errors.Is(err, fs.ErrNotExist) {
		t.Errorf("reading through a link that leads out: %v", err)
	}

	key, err := s.source(corev1.VolumeMount{Name: "config", SubPath: "a"})
	must(t, err)
	expectText(t, key, "1")

	made, err := s.source(corev1.VolumeMount{Name: "disk", SubPathExpr: "logs/$(POD)"})
	must(t, err)
	expectStat(t, made, "777 0:0")
	// A container swaps the folder for a link before the engine gets to mount it.
	must(t, errors.Join(os.Rename(s.in("disk", "logs"), s.in("disk", "old")), os.Symlink(outside, s.in("disk", "logs"))))
	must(t, os.WriteFile(filepath.Join(made, "f"), []byte("x"), 0o600))
	expectText(t, s.in("disk", "old/web/f"), "x")
}

func TestSubPathFollowsAnAbsoluteLinkWithinItsVolume(t *testing.T) {
	parent := t.TempDir()
	actual, alias := filepath.Join(parent, "data"), filepath.Join(parent, "alias")
	must(t, errors.Join(touch(actual+"/v2/file"), touch(actual+"-other/file"), os.Symlink(actual, alias)))
	s, pod, _ := setUp(t, everyKind+"- {name: host, hostPath: {path: "+alias+"}}")
	must(t, s.Prepare(t.Context(), pod))
	for target, inside := range map[string]bool{
		actual + "/v2": true, alias + "/v2/": true, actual + "/v2/../v2": true,
		actual + "-other": false, actual + "/../data-other": false, parent: false,
	} {
		link := filepath.Join(actual, "current")
		must(t, os.Symlink(target, link))
		for _, sub := range []string{"current/file", "current/new/folder"} {
			if _, err := s.source(corev1.VolumeMount{Name: "host", SubPath: sub}); (err == nil) != inside {
				t.Errorf("%s through a link to %s: %v", sub, target, err)
			}
		}
		must(t, os.Remove(link))
	}
	expectStat(t, actual+"/v2/new/folder", "700 0:0")
}

// This shows which files get the label. What SELinux makes of it takes a host that enforces it.
func TestLabellingForSELinuxStaysInTheVolume(t *testing.T) {
	outside, claim := t.TempDir(), t.TempDir()
	s, pod, _ := setUp(t, everyKind+"- {name: host, hostPath: {path: "+outside+"}}")
	s.SELinux = true
	must(t, errors.Join(touch(claim+"/a/file"), os.Symlink(outside, claim+"/link")))
	must(t, errors.Join(s.Prepare(t.Context(), pod), s.local(t.Context(), pod, Volume{Name: "claim", Path: claim})))
	for path, want := range map[string]bool{s.in("disk"): true, claim: true, claim + "/a/file": true, claim + "/link": true, outside: false} {
		label := make([]byte, 100)
		n, _ := unix.Lgetxattr(path, labelAttribute, label)
		if got := strings.HasPrefix(string(label[:max(n, 0)]), containerLabel); got != want {
			t.Errorf("%s: labelled is %v, want %v", path, got, want)
		}
	}
}

func TestReleaseLeavesTheHostsDataAndMounts(t *testing.T) {
	host := t.TempDir()
	s, pod, _ := setUp(t, everyKind+"- {name: host, hostPath: {path: "+host+"}}")
	must(t, errors.Join(unix.Mount("tmpfs", host, "tmpfs", 0, ""), unix.Mount("", host, "", unix.MS_SHARED, "")))
	defer func() { must(t, unix.Unmount(host, unix.MNT_DETACH)) }()
	must(t, s.Prepare(t.Context(), pod))
	_, err := s.source(corev1.VolumeMount{Name: "host", SubPath: "data"})
	must(t, err)
	must(t, mountTmpfs(filepath.Join(host, "data/disk"), ""))
	must(t, errors.Join(touch(filepath.Join(host, "data/file")), touch(filepath.Join(host, "data/disk/file"))))

	must(t, s.Release())
	expectText(t, filepath.Join(host, "data/file"), "")
	expectText(t, filepath.Join(host, "data/disk/file"), "")
	if _, err := os.Stat(s.Dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the folder is still there: %v", err)
	}
}

func FuzzMountTable(f *testing.F) {
	f.Add("a b\\c\n")
	f.Fuzz(func(t *testing.T, name string) {
		point := "/pods/" + name + "x"
		escaped := strings.NewReplacer(" ", `\040`, "\n", `\012`, `\`, `\134`).Replace(point)
		got := mountsUnder("1 2 0:1 / /podsx rw\n1 2 0:1 / "+escaped+" rw - tmpfs\n", "/pods")
		if len(got) != 1 || got[0] != point {
			t.Errorf("got %q, want %q", got, point)
		}
	})
}
