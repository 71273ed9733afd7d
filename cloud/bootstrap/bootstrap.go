// Package bootstrap writes the user data that turns a blank machine into a host of Wherry, for cloud-init or Ignition.
package bootstrap

import (
	_ "embed"
	"encoding/base64"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	ignition "github.com/coreos/ignition/v2/config/v3_3/types"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/internal/cluster"
)

var (
	//go:embed start.sh
	script string
	//go:embed wherry.service
	unit string
)

const (
	folder   = "/etc/wherry/machine/"
	unitName = "wherry.service"
)

// Settings are all that differs between machines.
type Settings struct {
	Name string
	Spec v1alpha1.MachineSpec
	// Server and Token are empty for the first server of a cluster.
	Server, Token string
	// DataDisk holds the paths, of which one will appear, of a disk for the data folder.
	DataDisk []string
}

type file struct{ path, content string }

// UserData returns the text for the machine's kind of image.
func (s Settings) UserData() ([]byte, error) {
	// The controller sets the labels that a node may not give itself.
	labels := maps.Clone(s.Spec.Labels)
	maps.DeleteFunc(labels, func(key, _ string) bool { return cluster.IsTrustedLabel(key) })
	config, err := json.Marshal(struct {
		NodeName     string            `json:"nodeName"`
		NodeLabels   map[string]string `json:"nodeLabels,omitempty"`
		Token        string            `json:"token,omitempty"`
		ControlPlane bool              `json:"controlPlane,omitempty"`
	}{s.Name, labels, s.Token, s.Spec.Role == v1alpha1.RoleServer})
	if err != nil {
		return nil, err
	}
	files := []file{
		{folder + "start.sh", script}, {folder + "config.json", string(config)},
		{folder + "url", s.Spec.Binary.URL}, {folder + "sha256", s.Spec.Binary.SHA256},
	}
	if s.Server != "" {
		files = append(files, file{folder + "server", s.Server})
	}
	if len(s.DataDisk) > 0 {
		files = append(files, file{folder + "disk", strings.Join(s.DataDisk, "\n") + "\n"})
	}
	if s.Spec.Flatcar != nil {
		return s.forIgnition(files)
	}
	return s.forCloudInit(files)
}

func encode(content string) string { return base64.StdEncoding.EncodeToString([]byte(content)) }

func (s Settings) forCloudInit(files []file) ([]byte, error) {
	type written struct {
		Path        string `json:"path"`
		Permissions string `json:"permissions"`
		Encoding    string `json:"encoding"`
		Content     string `json:"content"`
	}
	config := struct {
		Hostname string     `json:"hostname"`
		SSHKeys  []string   `json:"ssh_authorized_keys,omitempty"`
		Files    []written  `json:"write_files"`
		Commands [][]string `json:"runcmd"`
	}{Hostname: s.Name, SSHKeys: s.Spec.SSHKeys, Commands: [][]string{{"systemctl", "enable", "--now", "--no-block", unitName}}}
	for _, f := range files {
		config.Files = append(config.Files, written{f.path, "0600", "b64", encode(f.content)})
	}
	config.Files = append(config.Files, written{"/etc/systemd/system/" + unitName, "0644", "b64", encode(unit)})
	// oVirt appends this text to keys of its own, so it cannot be JSON's flow style.
	text, err := yaml.Marshal(config)
	return append([]byte("#cloud-config\n"), text...), err
}

func (s Settings) forIgnition(files []file) ([]byte, error) {
	config := ignition.Config{
		Ignition: ignition.Ignition{Version: "3.3.0"},
		Systemd:  ignition.Systemd{Units: []ignition.Unit{{Name: unitName, Enabled: new(true), Contents: new(unit)}}},
	}
	add := func(f file, mode int) {
		config.Storage.Files = append(config.Storage.Files, ignition.File{
			Path: f.path, Overwrite: new(true),
			Mode: &mode, Contents: ignition.Resource{Source: new("data:;base64," + encode(f.content))},
		})
	}
	for _, f := range files {
		add(f, 0o600)
	}
	add(file{"/etc/hostname", s.Name + "\n"}, 0o644)
	add(file{"/etc/flatcar/update.conf", "GROUP=" + s.Spec.Flatcar.Channel + "\n"}, 0o644)
	if len(s.Spec.SSHKeys) > 0 {
		core := ignition.PasswdUser{Name: "core"}
		// Ignition refuses a key that is listed twice.
		for _, key := range slices.Compact(slices.Sorted(slices.Values(s.Spec.SSHKeys))) {
			core.SSHAuthorizedKeys = append(core.SSHAuthorizedKeys, ignition.SSHAuthorizedKey(key))
		}
		config.Passwd.Users = []ignition.PasswdUser{core}
	}
	return json.Marshal(config)
}
