package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
)

const sample = `; a comment
[libvirt]
uri = qemu:///system?socket=/nowhere

[Mesos]
master = http://127.0.0.1:1
master = http://127.0.0.1:2
password = "a;b"
`

func TestAFileIsReadAsPeopleSaveIt(t *testing.T) {
	want, err := readConfig(strings.NewReader(sample))
	if err != nil || len(want.Mesos.Master) != 2 || want.Mesos.Password != "a;b" {
		t.Fatalf("got %+v, %v", want, err)
	}
	for _, text := range []string{"\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n"), strings.TrimSpace(sample)} {
		if got, err := readConfig(strings.NewReader(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives %+v, %v", text, got, err)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "cloud.conf")
	for text, want := range map[string]string{
		sample + "pasword = hunter2\n":                              `"pasword"`,
		"[amazon]\nregion = a\n":                                    `"amazon"`,
		"[aws]\nregion = a\n":                                       "[aws]: region and vpc are needed",
		"[aws]\nregion = a\nvpc = b\nsecret-access-key = hunter2\n": "go together",
		"[azure]\ntenant-id = a\n":                                  "tenant-id needs",
		"[mesos]\nmaster = http://a:hunter2@127.0.0.1:1\n":          "each master must be like",
		"[mesos]\nmaster = localhost:1\n":                           "each master must be like",
		"[libvirt]\nemulate = perhaps\n":                            "emulate",
		"":                                                          "sets no key",
		strings.Repeat(";", 2*maxBytes):                             "larger than",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := loadProviders(t.Context(), path); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.40q: got %v, want %s", text, err, want)
		}
	}
}

func TestWherryLinksNoCloudSDK(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "../wherry").Output()
	if found := regexp.MustCompile(`.*(aws-sdk|azure-sdk|libvirt|cloud\.google|coreos/ignition|wherry/cloud).*`).Find(out); err != nil || found != nil {
		t.Errorf("it links %s: %v", found, err)
	}
}
