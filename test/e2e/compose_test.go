package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wherry.dev/wherry/test/lab"
)

// wherry runs a command of the binary on the host, and returns all that it wrote.
func (c *cluster) wherry(t *testing.T, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	defer cancel()
	out, err := c.Command(ctx, append([]string{"env", "-u", "KUBECONFIG", "-u", "SUDO_USER", "DOCKER_BUILDKIT=0", c.binary}, args...)...).CombinedOutput()
	return string(out), err
}

// A project is a folder with a Compose file. It has the name of its test's namespace.
type project struct {
	*podTest
	dir string
}

// newProject takes names and contents of files by turns. In them, IDLE is a script that waits.
func newProject(t *testing.T, files ...string) project {
	p := project{podTest: newPodTest(t)}
	p.dir = filepath.Join(scratch, p.ns)
	p.write(files...)
	return p
}

func (p project) write(files ...string) {
	for i := 0; i < len(files); i += 2 {
		path := filepath.Join(p.dir, files[i])
		p.must(os.MkdirAll(filepath.Dir(path), 0o755))
		p.must(os.WriteFile(path, []byte(strings.ReplaceAll(files[i+1], "IDLE", podIdle)), 0o644))
	}
}

func (p project) try(args ...string) (string, error) {
	return p.space.wherry(p.T, append([]string{"compose", "-f", filepath.Join(p.dir, "compose.yaml")}, args...)...)
}

func (p project) compose(args ...string) string {
	p.Helper()
	out, err := p.try(args...)
	if err != nil {
		p.Fatalf("compose %s: %v\n%s", args, err, out)
	}
	return out
}

func (p project) refused(args []string, wants ...string) {
	p.Helper()
	out, err := p.try(args...)
	if err == nil {
		p.Errorf("compose %s succeeded:\n%s", args, out)
	}
	p.contains("the refusal", out, wants...)
}

func (p project) in(service, script string) string {
	p.Helper()
	return p.space.kubectl("exec", "deployment/"+service, "--", "sh", "-c", script)
}

func (p project) podNames() string {
	return p.space.kubectl("get", "pods", "-o", "name", "--field-selector", "status.phase=Running")
}

// The shape of most stacks: a proxy, a built backend, and a database with a secret on a network of its own.
func TestComposeRunsThreeTiers(t *testing.T) {
	p := newProject(t, "compose.yaml", `
services:
  proxy:
    image: busybox:lab
    command: [sh, -c, 'httpd -p 80 -h /site; IDLE']
    volumes: [./site:/site:ro]
    ports: ["${PORT}:80", "18181:80"]
    networks: [front]
    depends_on: [back_end]
  back_end:
    build: {context: backend, target: app, args: {GREETING: hello}}
    env_file: backend.env
    environment: {LITERAL: 'a$$$$b $$(FROM_FILE)'}
    user: app
    ports: ["127.0.0.1:18182:8000"]
    networks: [front, back]
    configs: [{source: settings, target: /etc/settings}]
    depends_on:
      db: {condition: service_healthy, restart: true}
      migrate: {condition: service_completed_successfully}
  migrate:
    image: busybox:lab
    command: [sh, -c, 'wget -qO- http://sql.internal:5432/ready && echo ran >> /data/migrations']
    volumes: [db_data:/data]
    networks: [back]
    depends_on: {db: {condition: service_healthy}}
  db:
    image: busybox:lab
    command: [sh, -c, 'rm -f /data/ready; sleep 1; cp /run/secrets/db-password /data/ready; httpd -p 5432 -h /data; IDLE']
    healthcheck: {test: 'test "$$(wget -qO- 127.0.0.1:5432/ready)" = "$$(cat /run/secrets/db-password)"', interval: 1s}
    secrets: [db-password]
    volumes: [db_data:/data]
    networks: {back: {aliases: [sql.internal]}}
networks: {front: {}, back: {internal: true}}
volumes: {db_data: {}}
secrets: {db-password: {file: password.txt}}
configs: {settings: {content: "port=${PORT}"}}
`,
		".env", "PORT=18180\n", "backend.env", "FROM_FILE=yes\n", "password.txt", "first", "site/index.html", "home", "backend/Dockerfile", `
FROM busybox:lab AS app
ARG GREETING
RUN echo $GREETING > /www/index.html && echo app:x:1234:99::/:/bin/sh >> /etc/passwd
CMD ["sh", "-c", "httpd -p 8000 -h /www; IDLE"]
FROM app
RUN false`)
	p.contains("the progress", p.compose("up"), "back_end: needs db (service_healthy)", "migrate: finished", "back_end: ready at 127.0.0.1:18182/tcp", "is up")

	fetch := func(from *lab.Host, address string) string {
		out, err := from.Run(t.Context(), "busybox", "wget", "-qO-", "http://"+address)
		if err != nil {
			return err.Error()
		}
		return out
	}
	node := p.host.Addr().String()
	p.equal("the proxy", fetch(p.space.outside, node+":18180")+fetch(p.space.outside, node+":18181")+fetch(p.host, "127.0.0.1:18180"), "homehomehome")
	p.equal("the private port", fetch(p.host, "127.0.0.1:18182"), "hello")
	p.contains("the private port from outside", fetch(p.space.outside, node+":18182"), "refused")
	p.equal("a name with an underscore", p.in("proxy", "wget -qO- http://back_end:8000"), "hello")
	p.equal("the backend", p.in("back-end", `echo "$(id -u) $FROM_FILE $LITERAL $(cat /etc/settings) $(wget -qO- http://db:5432/migrations)"`), "1234 yes a$$b $(FROM_FILE) port=18180 ran")
	p.equal("across networks", p.in("proxy", "timeout 2 wget -qO- http://db:5432/ready 2>/dev/null || echo blocked"), "blocked")
	p.equal("out of an internal network", p.in("db", "timeout 2 wget -qO- http://"+node+":18180 2>/dev/null || echo blocked"), "blocked")

	before := p.podNames()
	p.compose("up")
	p.equal("the pods after an up that changes nothing", p.podNames(), before)

	p.write("password.txt", "second", "backend/Dockerfile", "FROM busybox:lab AS app\nRUN echo app:x:7:7::/:/bin/sh >> /etc/passwd\nCMD IDLE")
	p.compose("up")
	p.equal("a new secret and image", p.in("back-end", "id -u; wget -qO- http://db:5432/ready"), "7\nsecond")

	p.contains("down", p.compose("down"), "its data stays in persistentvolumeclaim/db-data")
	p.equal("what down leaves", p.space.kubectl("get", "all,networkpolicies,secrets,pvc", "-o", "name"), "persistentvolumeclaim/db-data")
	p.compose("up")
	p.equal("the data", p.in("db", "cat /data/migrations"), "ran\nran\nran\nran")
	p.compose("down", "--volumes")
	p.equal("the claims", p.space.kubectl("get", "pvc", "-o", "name"), "")
}

// The shape of a development stack: the source is bound over the image's, apart from its dependencies.
func TestComposeFillsAndKeepsVolumes(t *testing.T) {
	p := newProject(t, "compose.yaml", `
services:
  app:
    build: .
    volumes: [./src:/project, /project/modules, fresh:/fresh, old:/old, "bare:/fresh-too:nocopy"]
volumes: {fresh: {}, old: {}, bare: {}}
`, "src/main", "source", "Dockerfile", `
FROM busybox:lab
RUN mkdir -p /project/modules /fresh /fresh-too /old && echo module > /project/modules/m && echo seed | tee /fresh/f /fresh-too/f /old/f && chown -R 70:71 /fresh && chmod 750 /fresh
VOLUME /declared
CMD IDLE`)
	old := p.ns + "_old"
	p.space.run(t, "docker", "run", "--rm", "--network=none", "-v", old+":/v", "busybox:lab", "sh", "-c", "echo precious > /v/data; ln -s data /v/link; chown -R 999:998 /v; chmod 700 /v; chmod 640 /v/data")
	p.refused([]string{"up"}, "the Docker volume "+old+" exists", "--copy-volumes")
	p.space.run(t, "docker", "run", "--detach", "--name", old, "--network=none", "-v", old+":/v", "busybox:lab", "sleep", "999")
	p.refused([]string{"up", "--copy-volumes"}, "while "+old+" runs")
	p.equal("the objects after refusals", p.space.kubectl("get", "all,pvc", "-o", "name"), "")
	p.space.run(t, "docker", "rm", "--force", old)

	p.compose("up", "--copy-volumes")
	p.equal("the volumes", p.in("app", `cat /project/main /project/modules/m /fresh/f /old/link; ls /old /fresh-too | xargs; stat -c '%u:%g %a' /fresh /old /old/data; echo kept > /declared/d`),
		"sourcemodule\nseed\nprecious\n/fresh-too: /old: data link\n70:71 750\n999:998 700\n999:998 640")
	p.equal("the Docker volume", p.space.run(t, "docker", "run", "--rm", "--network=none", "-v", old+":/v", "busybox:lab", "cat", "/v/data"), "precious")
	p.equal("what filling leaves in Docker", p.space.run(t, "docker", "ps", "--all", "--quiet", "--filter", "volume="+old), "")

	p.in("app", "rm /fresh/f")
	p.compose("down")
	p.compose("up")
	p.equal("the volumes after down and up", p.in("app", "cat /declared/d; ls /fresh"), "kept")
}

func TestComposeGuardsData(t *testing.T) {
	const file = `
services:
  db: {image: "busybox:lab", command: [sh, -c, 'IDLE'], volumes: [./files:/files, %s:/data, /anonymous]}
volumes: {%s}
`
	p := newProject(t, "compose.yaml", fmt.Sprintf(file, "data", "data: {}"))
	former := func(name, oneOff string) string {
		const label = "--label=com.docker.compose."
		p.space.run(t, "docker", "run", "--detach", "--name", name, "--network=none", "-v", "/anonymous",
			label+"project="+p.ns, label+"service=db", label+"oneoff="+oneOff, "busybox:lab", "sleep", "999")
		p.space.run(t, "docker", "exec", name, "touch", "/anonymous/"+name)
		return name
	}
	service, once := former(p.ns+"-db-1", "False"), former(p.ns+"-db-run", "True")
	p.refused([]string{"up", "--copy-volumes"}, service+" still runs, and both would write to")
	p.space.run(t, "docker", "stop", "--time=0", service, once)
	p.compose("up", "--copy-volumes")
	p.equal("the anonymous volume", p.in("db", "echo kept > /data/d; ls /anonymous"), service)

	p.write("compose.yaml", fmt.Sprintf(file, "renamed", "renamed: {external: true, name: "+p.ns+"_data}"))
	p.contains("a second copy", p.compose("up", "--copy-volumes"), "is copied only into a new claim")
	p.equal("a volume under a new key", p.in("db", "cat /data/d"), "kept")
	p.space.run(t, "docker", "rm", "--volumes", service, once)

	p.write("compose.yaml", fmt.Sprintf(file, "other", "other: {}"))
	p.contains("a volume that is left", p.compose("up"), "no enabled service uses it now, and its data stays in persistentvolumeclaim/data")
	p.compose("down", "--volumes")
	p.equal("the external claim", p.space.kubectl("get", "pvc", "-o", "name"), "persistentvolumeclaim/data")
}

func TestComposeScalesPrunesAndFollowsProfiles(t *testing.T) {
	const file = `
x-base: &base {image: "busybox:lab", command: [sh, -c, 'httpd -p 80 -h /etc; IDLE']}
services:
  web: {<<: *base, deploy: {replicas: 2, resources: {limits: {memory: 64M}}}, ports: ["80"], init: true, stop_signal: SIGTERM, %s}
  debug: {<<: *base, profiles: [debug], networks: [tools]}
  %s
networks: {tools: {}}
`
	p := newProject(t, "compose.yaml", fmt.Sprintf(file, "", "worker: {<<: *base, restart: on-failure}"))
	p.contains("the progress", p.compose("--profile", "debug", "up"), "web: ready at node port")
	port := p.space.kubectl("get", "service", "web-published", "-o", "jsonpath={.spec.ports[0].nodePort}")
	eventually(t, "the node port answers", func() error {
		_, err := p.space.Run(t.Context(), "busybox", "wget", "-qO-", fmt.Sprintf("http://%s:%s/passwd", p.host.Addr(), port))
		return err
	})
	eventually(t, "the name has the addresses of both replicas", func() error {
		got, err := p.space.tryKubectl("", "exec", "job/worker", "--", "sh", "-c", "nslookup -type=a web."+p.ns+".svc.cluster.local | grep -c '^Name:'")
		return expect(got, "2", err)
	})

	p.write("compose.yaml", fmt.Sprintf(file, "volumes: [./made:/made]", ""))
	p.contains("the progress", p.compose("up"), "removed job/worker", "node port "+port)
	p.equal("the objects", p.space.kubectl("get", "deployments,jobs,services", "-o", "name"), "deployment.apps/debug\ndeployment.apps/web\nservice/debug\nservice/web\nservice/web-published")
	p.space.kubectl("get", "networkpolicy", p.ns+"-tools")
}

func TestComposeSaysWhyItFails(t *testing.T) {
	p := newProject(t, "compose.yaml", `
services:
  setup: {image: "busybox:lab", command: [sh, -c, 'echo no such table; exit 3']}
  app: {image: "busybox:lab", depends_on: {setup: {condition: service_completed_successfully}}}`)
	p.refused([]string{"up"}, "setup: it has failed", "exited with status 3", "| no such table")
	p.equal("what waited for it", p.space.kubectl("get", "deployments", "-o", "name"), "")

	// Without the health check, an exit that Docker is a second late to report would pass for a start.
	p.write("compose.yaml", `services: {once: {image: "busybox:lab", command: "true", healthcheck: {test: "false"}}}`)
	p.refused([]string{"up"}, `give it restart: "no"`)
	p.equal("what would run again and again", p.space.kubectl("get", "deployments", "-o", "name"), "")

	p.space.kubectl("create", "service", "clusterip", "theirs", "--tcp=80")
	p.write("compose.yaml", `services: {theirs: {image: "busybox:lab"}}`)
	p.refused([]string{"up"}, "service/theirs exists and is not this project's")
	p.compose("down")
	p.equal("what down leaves", p.space.kubectl("get", "all", "-o", "name"), "service/theirs")
}
