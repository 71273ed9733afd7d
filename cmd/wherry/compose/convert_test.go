package compose

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/compose-spec/compose-go/v2/types"
	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/util/jsonpath"
	"pgregory.net/rapid"

	"wherry.dev/wherry/nodeagent/podspec"
)

var host = Host{Node: "here", Addr: netip.MustParseAddr("192.0.2.1"), Images: map[string]Image{
	"known": {ID: "sha256:1", Users: map[string]int64{"app": 70}, Volumes: []string{"/var/db/"}, Health: HealthCheck{Test: []string{"CMD", "ping"}, Interval: 5 * time.Second}},
	"plain": {ID: "sha256:2"},
}}

func load(t *testing.T, text string) (*types.Project, error) {
	file := filepath.Join(t.TempDir(), "compose.yaml")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(t.Context(), Source{Files: []string{file}, Name: "shop"})
}

func convert(t *testing.T, text string, host Host) (*Stack, error) {
	project, err := load(t, text)
	if err != nil {
		return nil, err
	}
	return Convert(project, "shop", host)
}

// field reads "kind/name {template}" from a stack. In the template, POD is a workload's pod spec and APP its container.
func field(t *testing.T, stack *Stack, query string) string {
	name, template, _ := strings.Cut(query, " ")
	for _, obj := range stack.Objects() {
		if nameOf(obj) == name {
			var out strings.Builder
			path := jsonpath.New("").AllowMissingKeys(true)
			err := path.Parse(strings.NewReplacer("POD", ".spec.template.spec", "APP", ".spec.template.spec.containers[0]").Replace(template))
			fields, convertErr := runtime.DefaultUnstructuredConverter.ToUnstructured(obj)
			if err = errors.Join(err, convertErr, path.Execute(&out, fields)); err != nil {
				t.Fatal(err)
			}
			return out.String()
		}
	}
	return "no such object"
}

func TestConvert(t *testing.T) {
	for name, c := range map[string]struct {
		file string
		want map[string]string
	}{
		"a bare service may run anywhere": {`services: {web: {image: a}}`, map[string]string{
			"deployment/web {.spec.strategy.type}{POD.nodeSelector.*} {APP.imagePullPolicy} {POD.terminationGracePeriodSeconds}": "RollingUpdate IfNotPresent 10",
			"service/web {.spec.clusterIP} {.spec.publishNotReadyAddresses}":                                                     "None true",
			"networkpolicy/shop-default {.spec.ingress[0].from[0].podSelector.matchLabels}":                                      `{"compose.wherry.dev/project":"shop","network.compose.wherry.dev/default":"true"}`,
		}},
		"a read-only bind pins": {`services: {web: {image: a, volumes: ["/etc/passwd:/a:ro", "/no/such:/b:ro"]}}`, map[string]string{
			"deployment/web {.spec.strategy.type} {POD.nodeSelector.*} {POD.volumes[*].hostPath}": `RollingUpdate here {"path":"/etc/passwd"} {"path":"/no/such","type":"DirectoryOrCreate"}`,
		}},
		"a writable volume is never shared by two versions": {"services: {db: {image: a, volumes: [my_data:/a, my_data:/b]}}\nvolumes: {my_data: {}}", map[string]string{
			"deployment/db {.spec.strategy.type} {POD.volumes[*].persistentVolumeClaim.claimName} {APP.volumeMounts[*].mountPath}": "Recreate my-data /a /b",
		}},
		"a private port opens no policy": {`services: {web: {image: a, ports: ["127.0.0.1:81:80", "53:53/udp"]}}`, map[string]string{
			"deployment/web {.spec.strategy.type} {POD.nodeSelector.*} {APP.ports[*].hostIP} {APP.ports[*].hostPort}": "Recreate here 127.0.0.1 81 53",
			"networkpolicy/web-published {.spec.ingress[0].ports}":                                                    `[{"port":53,"protocol":"UDP"}]`,
		}},
		"odd names are aliases": {`services: {1_Db.x: {image: a, container_name: pg}, web: {image: a, links: ["1_Db.x:sql"]}}`, map[string]string{
			`service/x-1-db-x {.metadata.annotations.wherry\.dev/dns-aliases}`: "1_db.x,pg,sql",
		}},
		"what may end is a Job": {`services: {a: {image: a, restart: "no"}, b: {image: a, restart: "on-failure:4", scale: 2}}`, map[string]string{
			"job/a {POD.restartPolicy} {.spec.backoffLimit}":                     "Never 0",
			"job/b {POD.restartPolicy} {.spec.backoffLimit} {.spec.parallelism}": "OnFailure 4 2",
		}},
		"a limit reserves nothing": {`services: {a: {image: a, cpus: 0.1, mem_limit: 1.5G}}`, map[string]string{
			"deployment/a {APP.resources}": `{"limits":{"cpu":"100m","memory":"1536Mi"},"requests":{"cpu":"0","memory":"0"}}`,
		}},
		"the image has its say": {`services: {known: {image: a, user: "app:5", healthcheck: {retries: 9}}}`, map[string]string{
			"deployment/known {APP.securityContext} {POD.volumes[*].persistentVolumeClaim.claimName}": `{"runAsGroup":5,"runAsUser":70} known-var-db`,
			"deployment/known {APP.readinessProbe}":                                                   `{"exec":{"command":["ping"]},"failureThreshold":9,"periodSeconds":5,"timeoutSeconds":30}`,
		}},
		"an empty entrypoint clears the image's": {`services: {a: {image: a, entrypoint: [], command: run it, extra_hosts: ["h:host-gateway"]}}`, map[string]string{
			"deployment/a {APP.command} {POD.hostAliases[0].ip}": `["run","it"] 192.0.2.1`,
		}},
		"an image that another service builds": {`services: {a: {image: "i:1", build: .}, b: {image: "i:1"}}`, map[string]string{
			"deployment/b {APP.imagePullPolicy} {POD.nodeSelector.*}": "Never here",
		}},
		"so does an empty word": {`services: {a: {image: a, entrypoint: [""], command: run}}`, map[string]string{"deployment/a {APP.command}{APP.args}": `["run"]`}},
		"data goes with a volume's name, not its key": {"services: {a: {image: a, volumes: [one:/1, two:/2]}}\nvolumes: {one: {name: shop_old}, two: {name: v2}}", map[string]string{
			"deployment/a {POD.volumes[*].persistentVolumeClaim.claimName}": "old v2",
		}},
		"a profile that is not chosen": {`services: {a: {image: a}, b: {image: a, profiles: [x], devices: [/dev/x]}}`, map[string]string{"deployment/b {}": "no such object"}},
	} {
		t.Run(name, func(t *testing.T) {
			stack, err := convert(t, c.file, host)
			if err != nil {
				t.Fatal(err)
			}
			got := map[string]string{}
			for query := range c.want {
				got[query] = field(t, stack, query)
			}
			if diff := cmp.Diff(c.want, got); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestWhatCannotBeTranslatedIsNamed(t *testing.T) {
	for file, want := range map[string]string{
		`services: {a: {image: a, imagee: b}}`:                                                            "imagee",
		`services: {a: {image: a, devices: [/dev/x], cpuset: "1"}}`:                                       "services.a.cpuset: ",
		`services: {a: {image: a, deploy: {placement: {constraints: [a==b]}}}}`:                           "services.a.deploy.placement: ",
		`services: {a: {build: {context: ., privileged: true}}}`:                                          "services.a.build.privileged: ",
		`services: {a: {image: a, network_mode: "service:b"}, b: {image: a}}`:                             "services.a.network_mode: ",
		`services: {a: {image: a, ports: ["127.0.0.1::80"]}}`:                                             "would be open on more than 127.0.0.1",
		`services: {a: {image: a, ports: ["[::1]:80:80"]}}`:                                               "IPv6",
		`services: {a: {image: a, ports: ["80:80"], scale: 2}}`:                                           "2 replicas cannot share port 80",
		`services: {a: {image: a, volumes: ["d:/d"]}}`:                                                    "one letter",
		`services: {a_b: {image: a}, a-b: {image: a}}`:                                                    "rename one",
		`services: {a: {image: a, user: nobody}}`:                                                         "pull or build it",
		`services: {known: {image: a, user: nobody}}`:                                                     "does not know nobody",
		`services: {plain: {image: a}, a: {image: a, depends_on: {plain: {condition: service_healthy}}}}`: "needs a healthcheck on plain",
		"services: {a: {image: a, secrets: [s]}}\nsecrets: {s: {file: /no/such}}":                         "secrets.s.file: open /no/such",
		"services: {a: {image: a, secrets: [s]}}\nsecrets: {s: {file: /dev/zero}}":                        "larger than 1 MiB",
		"services: {a: {image: a, secrets: [s]}}\nsecrets: {s: {external: true}}":                         "secrets.s.external: ",
		"services: {a: {image: a, volumes: [nas:/v]}}\nvolumes: {nas: {driver_opts: {type: nfs}}}":        "volumes.nas.driver_opts: ",
	} {
		if _, err := convert(t, file, host); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", file, err, want)
		}
	}
	if _, err := convert(t, `services: {a: {image: a, ports: ["80:80"]}}`, Host{}); err == nil || !strings.Contains(err.Error(), "not a node") {
		t.Errorf("a port on a machine that is no node: got %v", err)
	}
	if stack, err := convert(t, `services: {a: {image: a, restart: always, logging: {driver: local}}}`, host); err != nil || len(stack.Notes) != 1 || !strings.HasPrefix(stack.Notes[0], "services.a.logging: ") {
		t.Errorf("a harmless key: got %+v, %v", stack, err)
	}
}

func TestDifferencesFromDockerAreNoted(t *testing.T) {
	for file, want := range map[string]string{
		`services: {a: {image: a}, b: {image: a, restart: always}, c: {image: a}}`:                            "a, c: with no restart key",
		"services: {a: {image: a, restart: always, volumes: [media:/m]}}\nvolumes: {media: {external: true}}": "volumes.media: is a claim in this namespace, and is not shared",
	} {
		if stack, err := convert(t, file, host); err != nil || len(stack.Notes) != 1 || !strings.HasPrefix(stack.Notes[0], want) {
			t.Errorf("%s: got %+v, %v, want %q", file, stack, err, want)
		}
	}
}

func TestNoServiceLosesSightOfItsClaim(t *testing.T) {
	const file = `services: {known: {image: a}}`
	first, err := convert(t, file, host)
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		file       string
		host       Host
		said, want string
	}{
		"the same again":         {file, host, "", "<nil>"},
		"on another node":        {file, Host{Node: "there", Images: host.Images}, "", "run the command on its node here"},
		"on a laptop":            {file, Host{Images: map[string]Image{}}, "", "run the command on its node here"},
		"the service is renamed": {`services: {plain: {image: a}}`, host, "its data stays in persistentvolumeclaim/known-var-db", "<nil>"},
	} {
		var out strings.Builder
		r := &run{Out: &out, host: c.host}
		if r.stack, err = convert(t, c.file, c.host); err != nil {
			t.Fatal(err)
		}
		err := r.checkClaim(first.claims[0].object, "here")
		if !strings.Contains(fmt.Sprint(err), c.want) || !strings.Contains(out.String(), c.said) || c.said == "" && out.Len() > 0 {
			t.Errorf("%s: got %v, and it said %q", name, err, &out)
		}
	}
}

func TestProjectsOfLikeNamesAreToldApart(t *testing.T) {
	if a, b := projectID("my_app"), projectID("my-app"); a == b {
		t.Errorf("both are %s", a)
	}
	if id := projectID("app_"); len(content.IsLabelValue(id)) > 0 {
		t.Errorf("%s cannot be a label", id)
	}
}

func TestABuildGetsItsSecretsFromTheEnvFile(t *testing.T) {
	project, err := load(t, "services: {a: {build: {context: ., secrets: [s]}}}\nsecrets: {s: {environment: TOKEN}}")
	if err != nil {
		t.Fatal(err)
	}
	project.Environment["TOKEN"] = "t"
	if diff := cmp.Diff([]string{"TOKEN=t"}, buildEnv(project, project.Services["a"])); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const clean = "name: shop\nservices:\n  a:\n    image: a\n    command: |\n      echo one\n"
	printed := func(file string) string {
		var out strings.Builder
		stack, err := convert(t, file, host)
		if err != nil {
			return err.Error()
		}
		if err := stack.WriteYAML(&out); err != nil {
			t.Fatal(err)
		}
		return out.String()
	}
	for _, file := range []string{"\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), "# note\n---\n" + clean + "---\n", "---\n# note\n---\n" + clean + "...\n"} {
		if diff := cmp.Diff(printed(clean), printed(file)); diff != "" {
			t.Errorf("%q (-want +got):\n%s", file, diff)
		}
	}
}

func TestBuildArgs(t *testing.T) {
	project, err := load(t, `services: {Web: {build: {context: /src, dockerfile: sub/D, target: t, args: {A: "-x y"}, no_cache: true}}}`)
	if err != nil {
		t.Fatal(err)
	}
	want := []string{"build", "--tag=shop-web", "--file=/src/sub/D", "--target=t", "--build-arg=A=-x y", "--no-cache=true", "--", "/src"}
	if diff := cmp.Diff(want, buildArgs(project, project.Services["Web"])); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestAnyNameBecomesAValidOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := ObjectName(rapid.OneOf(rapid.String(), rapid.StringMatching(`[a-zA-Z0-9_.-]{50,80}`)).Draw(t, "name"))
		if problems := validation.IsDNS1035Label(name); len(problems) > 0 || ObjectName(name) != name {
			t.Errorf("%q: %v", name, problems)
		}
	})
}

func TestTextReachesTheContainerUnchanged(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringMatching(`[$()A ]*`).Draw(t, "text")
		if got := podspec.Expand(literal(text)[0], map[string]string{"A": "expanded"}); got != text {
			t.Errorf("got %q", got)
		}
	})
}

func FuzzParseIDs(f *testing.F) {
	f.Add("root:x:0:0::/:/bin/sh\napp:x:-1\n\n:::")
	f.Fuzz(func(t *testing.T, text string) {
		ids := parseIDs("app:x:70:70\r\n" + text)
		if ids["app"] != 70 {
			t.Errorf("the first line lost: %v", ids)
		}
	})
}

func FuzzEmptyDocumentsKeepLineNumbers(f *testing.F) {
	f.Add("---\n# a\n--- # b\r\nc: d\n---")
	f.Fuzz(func(t *testing.T, text string) {
		if got := string(withoutEmptyDocuments([]byte(text))); len(got) != len(text) || strings.Count(got, "\n") != strings.Count(text, "\n") {
			t.Errorf("%q became %q", text, got)
		}
	})
}
