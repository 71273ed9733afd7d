package e2e

import (
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/crypto/bcrypt"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/test/lab"
)

func TestPodPullsFromARegistryThatWantsAPassword(t *testing.T) {
	if _, err := exec.LookPath("docker-registry"); err != nil {
		t.Skip("this needs Debian's package docker-registry")
	}
	p := newPodTest(t)
	const (
		registry = "127.0.0.1:15000"
		image    = registry + "/team/app"
		config   = `{"auths": {"` + registry + `": {"auth": "dXNlcjpodW50ZXIy"}}}`
	)
	dir, _ := p.hostDir()
	hash, err := bcrypt.GenerateFromPassword([]byte("hunter2"), bcrypt.MinCost)
	p.must(err)
	p.sh(`cd "$1"; echo "user:$2" > passwords; echo "$3" > config.json; echo "$4" > registry.yaml`, dir, string(hash), config,
		`{version: "0.1", http: {addr: "`+registry+`"}, storage: {filesystem: {rootdirectory: `+dir+`}}, auth: {htpasswd: {realm: lab, path: `+dir+`/passwords}}}`)
	server, err := p.host.Start(t.Context(), "docker-registry", "serve", dir+"/registry.yaml")
	p.must(err)
	p.must(server.WaitForOutput(t.Context(), "listening on"))
	p.sh(`docker tag "$3" "$2:1"; docker --config "$1" push -q "$2:1"; docker rmi "$2:1" "$3"`, dir, image, p.image("app:1", "ENV FROM=registry"))

	const run = `command: [sh, -c, 'echo $FROM']`
	p.create("stranger", `containers: [{name: app, image: "`+image+`:1", imagePullPolicy: Always}]`)
	p.contains("the status", p.waiting("stranger", "ImagePullBackOff"), "no basic auth credentials")

	p.setSecret("pull", corev1.SecretTypeDockerConfigJson, corev1.DockerConfigJsonKey, config)
	p.equal("by tag", p.output("tag", "imagePullSecrets: [{name: pull}]\n"+`containers: [{name: app, image: "`+image+`:1", `+run+`}]`), "registry")
	p.event("tag", "Pulled", "Successfully pulled")
	digest := strings.TrimPrefix(podFirst(p.finished("tag")).ImageID, "docker-pullable://")
	p.contains("the image's id", digest, image+"@sha256:")
	p.equal("by digest", p.output("digest", "imagePullSecrets: [{name: pull}]\n"+`containers: [{name: app, image: "`+digest+`", imagePullPolicy: Always, `+run+`}]`), "registry")
}

func TestPodUsesAnImageThatIsBuiltLater(t *testing.T) {
	p := newPodTest(t)
	// Nothing listens there, so a pull fails at once.
	image := "127.0.0.1:1/" + p.ns + ":1"
	container := `{name: app, image: "` + image + `", command: [sh, -c, 'IDLE'], imagePullPolicy: `
	p.create("patient", "containers: ["+container+"IfNotPresent}]")
	p.create("never", "containers: ["+container+"Never}]")
	p.waiting("patient", "ImagePullBackOff")
	p.waiting("never", "ErrImageNeverPull")
	p.sh(`docker tag "$1" "$2"`, lab.Image, image)
	p.ready("patient")
	p.ready("never")

	p.create("always", "containers: ["+container+"Always}]")
	p.event("always", "Failed", "set imagePullPolicy to IfNotPresent")
}
