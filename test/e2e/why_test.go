package e2e

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
)

func TestWhyNamesTheCauseOfRealFailures(t *testing.T) {
	p := newPodTest(t)
	cases := map[string]struct {
		spec  string
		wants []string
	}{
		"image":  {`containers: [{name: app, image: "127.0.0.1:1/missing:1"}]`, []string{"cannot get the image 127.0.0.1:1/missing:1", "refused"}},
		"crash":  {`{restartPolicy: Always, containers: [{name: app, args: ['printf "bad \033[2Jconfig\n"; exit 7']}]}`, []string{"keeps exiting with status 7", `| bad \x1b[2Jconfig`}},
		"memory": {`containers: [{name: app, args: ['exec tail /dev/zero'], resources: {limits: {memory: 16Mi}}}]`, []string{"more than its 16Mi of memory"}},
		"ready":  {`containers: [{name: app, readinessProbe: {tcpSocket: {port: 81}, periodSeconds: 1}}]`, []string{"Readiness probe failed", ":81"}},
		"alive": {
			`{restartPolicy: Always, containers: [{name: app, livenessProbe: {exec: {command: ["false"]}, periodSeconds: 1, failureThreshold: 1}}]}`,
			[]string{"Liveness probe failed", "so it is restarted"},
		},
		"secret":  {`containers: [{name: app, envFrom: [{secretRef: {name: keys}}]}]`, []string{"the Secret keys, which does not exist"}},
		"config":  {`{containers: [{name: app, volumeMounts: [{name: v, mountPath: /v}]}], volumes: [{name: v, configMap: {name: settings}}]}`, []string{"the ConfigMap settings"}},
		"command": {`containers: [{name: app, image: "busybox:lab", command: [/nowhere]}]`, []string{"cannot start", "/nowhere"}},
	}
	for name, c := range cases {
		p.create(name, c.spec)
	}
	for name, c := range cases {
		eventually(t, "the cause of "+name+" is named", func() error {
			out, err := p.space.wherry(t, "why", "-n", p.ns, "po/"+name)
			if strings.Contains(out, "\x1b") {
				t.Fatalf("a control character is printed raw: %q", out)
			}
			for _, want := range append(c.wants, "Fix:") {
				if !strings.Contains(out, want) {
					return errors.Join(err, errors.New(out))
				}
			}
			return err
		})
	}
	eventually(t, "all are listed", func() error {
		out, err := p.space.wherry(t, "why", "-n", p.ns, "-o", "json")
		var report struct{ Findings []struct{ Reason string } }
		if err = errors.Join(err, json.Unmarshal([]byte(out), &report)); err != nil || len(report.Findings) != len(cases) {
			return errors.Join(err, errors.New(out))
		}
		return nil
	})
}

func TestCompletionReachesKubectl(t *testing.T) {
	p := newPodTest(t)
	p.setConfigMap("settings", nil)
	for words, want := range map[string]string{
		"comp":                     "compose",
		"compose up --copy":        "--copy-volumes",
		"kubectl rollout rest":     "restart",
		"kubectl get --all-name":   "--all-namespaces",
		"kubectl -n NS get cm set": "settings",
		"why -n NS configmap/set":  "configmap/settings",
	} {
		out, err := p.space.wherry(t, append([]string{"__complete"}, strings.Fields(strings.Replace(words, "NS", p.ns, 1))...)...)
		p.must(err)
		p.contains("the completions of "+words, out, want)
	}
}
