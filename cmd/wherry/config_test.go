package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"wherry.dev/wherry/apis/config"
)

func load(t *testing.T, content string, args ...string) (config.Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.yaml")
	cmd := upCommand()
	if err := errors.Join(os.WriteFile(path, []byte(content), 0o600), cmd.ParseFlags(args)); err != nil {
		t.Fatal(err)
	}
	return withFile(path, bindUpFlags, cmd.Flags())
}

func TestEveryFlagHasItsKeyInTheFile(t *testing.T) {
	keys := map[string]bool{}
	for field := range reflect.TypeFor[config.Config]().Fields() {
		keys[field.Tag.Get("json")] = true
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.AddFlagSet(upCommand().Flags())
	flags.AddFlagSet(joinCommand().Flags())
	keys["config"] = true
	flags.VisitAll(func(flag *pflag.Flag) {
		key := regexp.MustCompile(`-.`).ReplaceAllStringFunc(flag.Name, func(s string) string { return strings.ToUpper(s[1:]) })
		if !keys[key] {
			t.Errorf("--%s has no key %s", flag.Name, key)
		}
		delete(keys, key)
	})
	if len(keys) > 0 {
		t.Errorf("these keys have no flag: %v", keys)
	}
}

func TestFlagsWinOverTheFileAndTheFileOverDefaults(t *testing.T) {
	c, err := load(t, "port: 1\nnodeName: a\ntlsSan: [x]\npodCidr: 10.1.0.0/16\nreserve: {cpu: 1, memory: 1Gi}\n", "--port=2", "--tls-san=y,z", "--node-labels=a=b", "--node-ip=192.0.2.1")
	if err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(c.Port, c.AgentPort, " "+c.NodeName+" ", c.TLSSANs, c.PodCIDR, c.NodeLabels, c.NodeIP, &c.Reserve); got != "2 10250 a [y z] 10.1.0.0/16 map[a:b] 192.0.2.1 cpu=1,memory=1Gi" {
		t.Errorf("got %s", got)
	}
}

func TestTheFileIsReadAsPeopleSaveIt(t *testing.T) {
	for name, content := range map[string]string{
		"CRLF":            "# mine\r\nport: 7\r\nnodeName: a\r\n",
		"byte-order mark": "\ufeffport: 7\nnodeName: a",
		"UTF-16":          "\xff\xfe" + strings.Join(strings.Split("port: 7\nnodeName: a\n", ""), "\x00") + "\x00",
		"empty documents": "\ufeff---\n# nothing\n---\nport: 7\n---\nnodeName: a\n---\n",
	} {
		if c, err := load(t, content); err != nil || c.Port != 7 || c.NodeName != "a" {
			t.Errorf("%s: got %v, %v", name, c, err)
		}
	}
}

func TestABadFileIsRefusedByItsCause(t *testing.T) {
	for content, want := range map[string]string{
		"prot: 1":                  `unknown field "prot"`,
		"Port: 1":                  `unknown field "Port"`,
		"port: 1\nport: 2":         `"port" already set`,
		"port: 70000":              "port",
		"podCidr: 10.0.0.0":        "10.0.0.0",
		strings.Repeat("#", 2<<20): "larger than",
	} {
		if _, err := load(t, content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want an error with %s", content, err, want)
		}
	}
}
