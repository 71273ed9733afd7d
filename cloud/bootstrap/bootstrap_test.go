package bootstrap

import (
	"encoding/base64"
	"os"
	"path/filepath"
	"strings"
	"testing"

	ignition "github.com/coreos/ignition/v2/config/v3_3"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/apis/v1alpha1"
)

// unpack reads user data as a machine would, and returns its files and SSH keys.
func unpack(t *rapid.T, s Settings) (files map[string]string, keys []string) {
	userData, err := s.UserData()
	if err != nil {
		t.Fatal(err)
	}
	files = map[string]string{}
	add := func(path, encoded string) {
		content, _ := base64.StdEncoding.DecodeString(strings.TrimPrefix(encoded, "data:;base64,"))
		files[strings.TrimPrefix(path, folder)] = string(content)
	}
	if s.Spec.Flatcar != nil {
		parsed, report, err := ignition.Parse(userData)
		if err != nil || len(report.Entries) > 0 {
			t.Fatalf("Ignition says %v: %s", err, report)
		}
		for _, f := range parsed.Storage.Files {
			add(f.Path, *f.Contents.Source)
		}
		return files, []string{string(parsed.Passwd.Users[0].SSHAuthorizedKeys[0])}
	}
	var parsed struct {
		Hostname string
		Runcmd   [][]string
		Keys     []string                                                `json:"ssh_authorized_keys"`
		Files    []struct{ Path, Permissions, Encoding, Content string } `json:"write_files"`
	}
	if err := yaml.UnmarshalStrict(userData, &parsed); err != nil || !strings.HasPrefix(string(userData), "#cloud-config\n") || len(parsed.Runcmd) != 1 {
		t.Fatalf("%v in:\n%s", err, userData)
	}
	for _, f := range parsed.Files {
		add(f.Path, f.Content)
	}
	return files, parsed.Keys
}

func TestUsersTextStaysText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.json")
	rapid.Check(t, func(t *rapid.T) {
		text := strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"$(id)", "`", `"`, "'", "\nruncmd: [a]", "{{", "%h", " #", ": ", `\`, "ü", "a"}), 1, 6).Draw(t, "text"), "")
		s := Settings{Name: "a", Server: text, Token: text, Spec: v1alpha1.MachineSpec{
			Role: v1alpha1.RoleServer, Binary: v1alpha1.Binary{URL: text}, SSHKeys: []string{text, text},
			Labels: map[string]string{"own": text, "node-role.kubernetes.io/worker": ""},
		}}
		if rapid.Bool().Draw(t, "flatcar") {
			s.Spec.Flatcar = &v1alpha1.Flatcar{Channel: "beta"}
		}
		files, keys := unpack(t, s)
		if files["url"] != text || files["server"] != text || keys[0] != text || files["start.sh"] != script || (files["/etc/flatcar/update.conf"] == "GROUP=beta\n") != (s.Spec.Flatcar != nil) {
			t.Fatalf("the files are %q, and the keys %q", files, keys)
		}
		var c config.Config
		if err := os.WriteFile(path, []byte(files["config.json"]), 0o600); err != nil {
			t.Fatal(err)
		}
		if err := c.Load(path); err != nil || c.Token != text || !c.ControlPlane || c.NodeName != "a" || len(c.NodeLabels) != 1 || c.NodeLabels["own"] != text {
			t.Fatalf("wherry reads %+v, %v", c, err)
		}
	})
}
