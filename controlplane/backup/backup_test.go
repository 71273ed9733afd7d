package backup

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controlplane/etcd"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shell(t testing.TB, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return string(out)
}

// sample returns an archive of some records, and of the folder "v" in volumes.
func sample(t testing.TB, records int, volumes string) []byte {
	store, err := etcd.Open(t.Context(), etcd.Config{Dir: t.TempDir(), Name: "test", Peer: netip.MustParseAddrPort("127.0.0.1:2380")})
	check(t, err)
	defer store.Close()
	put := func(key, value string) {
		_, err := store.Client.Put(t.Context(), key, value)
		check(t, err)
	}
	for i := range records {
		put(fmt.Sprintf("/registry/x/%04d", i), fmt.Sprint("\xff\x00", i))
	}
	put("/servers/up/a", "")
	put("/registry/core/persistentvolumes/v", `{"apiVersion":"v1","kind":"PersistentVolume","metadata":{"name":"v","labels":{"wherry.dev/node":"a"}}}`)
	var archive bytes.Buffer
	check(t, Source{Store: store.Client, Keys: []byte("{}"), Node: "a", Volumes: volumes}.Write(t.Context(), &archive))
	return archive.Bytes()
}

func TestEverythingComesBackAsItWas(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	shell(t, from, `mkdir -p v/empty "v/a b/ü" v/closed; cd v
		echo one >file; ln file "a b/linked"; ln -s /etc outside; ln -s nowhere dangling; mkfifo pipe; : >nothing
		echo x >"$(printf 'not\377utf8')"; echo x >closed/in; echo x >$(printf %0200d 1)
		truncate -s 50M sparse; echo middle >>sparse; truncate -s 100M sparse
		[ $(id -u) != 0 ] || chown -h 1000:2000 file dangling empty
		chmod 4750 file; chmod 2770 empty; chmod 550 closed; touch -d 2001-02-03T04:05:06.789 file "a b"`)
	defer shell(t, "/", "chmod -R u+w "+from+" "+to)
	hasXattrs := unix.Setxattr(filepath.Join(from, "v/nothing"), "user.a", []byte("\x00b"), 0) == nil

	var keys []string
	_, err := Sink{Volumes: to, Records: func(page []Record) error {
		for _, record := range page {
			keys = append(keys, record.Key)
		}
		return nil
	}}.Read(bytes.NewReader(sample(t, 2*pageRecords, from)))
	check(t, err)
	if len(keys) != 2*pageRecords+1 || strings.Contains(fmt.Sprint(keys), "/servers") {
		t.Errorf("got %d records: %v", len(keys), keys)
	}
	const describe = `cd v; { find . ! -type l -printf '%p %y %m %U:%G %n %T@\n'; find . -type l -printf '%p %l %U\n'; find . -type f -exec cksum {} +; } | sort`
	if diff := cmp.Diff(shell(t, from, describe), shell(t, to, describe)); diff != "" {
		t.Errorf("files (-saved +restored):\n%s", diff)
	}
	var sparse syscall.Stat_t
	if check(t, syscall.Stat(filepath.Join(to, "v/sparse"), &sparse)); sparse.Blocks > 2048 {
		t.Errorf("the sparse file takes %d blocks", sparse.Blocks)
	}
	if !hasXattrs {
		t.Skip("all but extended attributes were tested, which this file system lacks")
	}
	value := make([]byte, 8)
	if size, err := unix.Getxattr(filepath.Join(to, "v/nothing"), "user.a", value); err != nil || string(value[:size]) != "\x00b" {
		t.Errorf("the attribute is %q, %v", value, err)
	}
}

func unzip(t testing.TB, archive []byte) []byte {
	reader, err := gzip.NewReader(bytes.NewReader(archive))
	check(t, err)
	plain, err := io.ReadAll(reader)
	check(t, err)
	return plain
}

func zip(plain []byte) []byte {
	var archive bytes.Buffer
	writer := gzip.NewWriter(&archive)
	_, _ = writer.Write(plain)
	_ = writer.Close()
	return archive.Bytes()
}

func smallSample(t testing.TB) []byte {
	volumes := t.TempDir()
	shell(t, volumes, "mkdir v; echo data >v/file; ln -s file v/link")
	return sample(t, 3, volumes)
}

func TestAnyDamageIsNoticed(t *testing.T) {
	archive := smallSample(t)
	for size := range archive {
		if _, err := Verify(bytes.NewReader(archive[:size])); !errors.Is(err, ErrDamaged) {
			t.Fatalf("cut to %d of %d bytes: got %v", size, len(archive), err)
		}
	}
	// Compressing it again leaves only the checksum to tell. What follows that is padding.
	plain := unzip(t, archive)
	rapid.Check(t, func(t *rapid.T) {
		damaged := bytes.Clone(plain)
		damaged[rapid.IntRange(0, len(bytes.TrimRight(plain, "\x00"))-1).Draw(t, "offset")] ^= rapid.ByteMin(1).Draw(t, "bits")
		if _, err := Verify(bytes.NewReader(zip(damaged))); err == nil {
			t.Fatal("it was accepted")
		}
	})
}

// crafted returns a tar file with the first two entries of an archive, and then the given ones.
func crafted(headers ...tar.Header) []byte {
	var plain bytes.Buffer
	w := writer{Writer: tar.NewWriter(&plain)}
	_ = errors.Join(w.add(manifestEntry, []byte(`{"format":1}`)), w.add(keysEntry, []byte("{}")))
	for _, header := range headers {
		_ = w.WriteHeader(&header)
	}
	_ = w.Close()
	return plain.Bytes()
}

func FuzzNothingIsWrittenOutsideTheFolder(f *testing.F) {
	up := tar.Header{Name: "volumes/up", Typeflag: tar.TypeSymlink, Linkname: ".."}
	f.Add(unzip(f, smallSample(f)))
	for _, kind := range []byte{tar.TypeReg, tar.TypeDir, tar.TypeFifo, tar.TypeSymlink} {
		f.Add(crafted(tar.Header{Name: "volumes/../out", Typeflag: kind, Linkname: "a"}))
		f.Add(crafted(up, tar.Header{Name: "volumes/up/out", Typeflag: kind, Linkname: "a"}))
		f.Add(crafted(up, tar.Header{Name: "volumes/up/../out", Typeflag: kind, Linkname: "a"}))
	}
	f.Fuzz(func(t *testing.T, plain []byte) {
		parent := t.TempDir()
		check(t, os.Mkdir(filepath.Join(parent, "in"), 0o700))
		_, _ = Sink{Volumes: filepath.Join(parent, "in")}.Read(bytes.NewReader(zip(plain)))
		if entries, _ := os.ReadDir(parent); len(entries) != 1 {
			t.Errorf("it made %v", entries)
		}
	})
}
