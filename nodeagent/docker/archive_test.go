package docker

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const testConfig = `{"rootfs": {}}`

func digestOf(text string) string { return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(text))) }

// pack takes names and contents in turn. Contents that start with > are the target of a link.
func pack(files ...string) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for i := 0; i < len(files); i += 2 {
		if target, link := strings.CutPrefix(files[i+1], ">"); link {
			_ = w.WriteHeader(&tar.Header{Name: files[i], Typeflag: tar.TypeSymlink, Linkname: target})
		} else {
			_ = w.WriteHeader(&tar.Header{Name: files[i], Size: int64(len(files[i+1]))})
			_, _ = io.WriteString(w, files[i+1])
		}
	}
	w.Close()
	return archive.Bytes()
}

func unpack(archive io.Reader) map[string]string {
	files := map[string]string{}
	for r := tar.NewReader(archive); ; {
		header, err := r.Next()
		if err != nil {
			return files
		}
		text, _ := io.ReadAll(r)
		files[header.Name] = string(text)
	}
}

const testManifest = `[{"Config": "c.json", "RepoTags": ["theirs:1"], "Layers": ["a/layer.tar", "b/layer.tar"]}]`

func testArchive(more ...string) []byte {
	return pack(append([]string{"a/layer.tar", "layer", "b/layer.tar", ">../a/layer.tar", "c.json", testConfig, manifestFile, testManifest}, more...)...)
}

func TestARepackedArchiveHasOnlyOurNames(t *testing.T) {
	var out bytes.Buffer
	err := repack(&out, bytes.NewReader(testArchive("../index.json", "{}")), digestOf(testConfig), "ours:1")
	want := map[string]string{
		"0": "layer", "2": testConfig, "3": testManifest, "4": "{}",
		manifestFile: `[{"Config":"2","RepoTags":["ours:1"],"Layers":["0","0"]}]`,
	}
	if diff := cmp.Diff(want, unpack(&out)); diff != "" || err != nil {
		t.Errorf("error %v, files (-want +got):\n%s", err, diff)
	}
}

func TestOnlyThePinnedImageGetsAManifest(t *testing.T) {
	image := `{"config": {"digest": "` + digestOf(testConfig) + `"}}`
	index := `{"manifests": [{"digest": "sha256:absent"}, {"digest": "` + digestOf(image) + `"}]}`
	for name, tc := range map[string]struct {
		archive         []byte
		pinned, refusal string
	}{
		"by its index":           {testArchive("i", index, "m", image), index, ""},
		"by its manifest":        {testArchive("m", image), image, ""},
		"a broken chain":         {testArchive("i", index), index, "another image"},
		"another configuration":  {testArchive("c.json", "{}"), testConfig, "another image"},
		"two images":             {testArchive(manifestFile, "[{}, {}]"), testConfig, "exactly one"},
		"a link out":             {testArchive("b/layer.tar", ">/etc/passwd"), testConfig, "lacks a layer"},
		"cut in a file":          {testArchive()[:514], testConfig, "unexpected EOF"},
		"cut between two files":  {testArchive()[:1024], testConfig, "cut short"},
		"too many files to hold": {testArchive(strings.Fields(strings.Repeat("f x ", mostEntries))...), testConfig, "too many"},
	} {
		var out bytes.Buffer
		err := repack(&out, bytes.NewReader(tc.archive), digestOf(tc.pinned), "ours:1")
		_, loadable := unpack(&out)[manifestFile]
		if loadable != (tc.refusal == "") || !strings.Contains(fmt.Sprint(err), tc.refusal) {
			t.Errorf("%s: error %v, and loadable is %v", name, err, loadable)
		}
	}
}

func FuzzRepackPassesNoOtherConfiguration(f *testing.F) {
	f.Add(testArchive())
	f.Fuzz(func(t *testing.T, archive []byte) {
		if repack(io.Discard, bytes.NewReader(archive), digestOf(testConfig), "ours:1") == nil && !bytes.Contains(archive, []byte(testConfig)) {
			t.Error("an archive without the image was accepted")
		}
	})
}
