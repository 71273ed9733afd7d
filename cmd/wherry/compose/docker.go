package compose

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/compose-spec/compose-go/v2/types"
)

// An Image is what a conversion needs to know of one.
type Image struct {
	ID      string
	Volumes []string
	Health  HealthCheck
	// Users and Groups hold the numbers of names. They are read only for a service that names one.
	Users, Groups map[string]int64
}

// A HealthCheck is an image's own, in Docker's form.
type HealthCheck struct {
	Test              []string
	Interval, Timeout time.Duration
	Retries           uint64
}

// docker runs the docker program, which has the user's credentials and builders, and returns its output.
func docker(ctx context.Context, args ...string) (string, error) {
	var out bytes.Buffer
	err := dockerPiped(ctx, nil, &out, args...)
	return strings.TrimSpace(out.String()), err
}

func dockerPiped(ctx context.Context, in io.Reader, out io.Writer, args ...string) error {
	var complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, "docker", args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = in, out, &complaint
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("docker %s: %w: %s", args[0], err, bytes.TrimSpace(complaint.Bytes()))
	}
	return nil
}

// dockerShown runs a long command whose progress the user should see.
func dockerShown(ctx context.Context, in io.Reader, out io.Writer, env []string, args ...string) error {
	cmd := exec.CommandContext(ctx, "docker", args...)
	cmd.Env = append(cmd.Environ(), env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = in, out, out
	return cmd.Run()
}

// buildKeys are those that buildArgs passes on.
const buildKeys = `context dockerfile dockerfile_inline args labels cache_from no_cache additional_contexts pull
	extra_hosts network target secrets ssh shm_size tags`

// buildArgs joins each value to its flag, so that none can be taken for a flag.
func buildArgs(project *types.Project, s types.ServiceConfig) []string {
	b, args := s.Build, []string{"build"}
	add := func(flag string, values ...string) {
		for _, value := range values {
			if value != "" {
				args = append(args, "--"+flag+"="+value)
			}
		}
	}
	add("tag", append([]string{imageOf(project, s)}, b.Tags...)...)
	switch {
	case b.DockerfileInline != "":
		add("file", "-")
	case filepath.IsAbs(b.Context) && !filepath.IsAbs(b.Dockerfile):
		add("file", filepath.Join(b.Context, b.Dockerfile))
	default:
		add("file", b.Dockerfile)
	}
	add("target", b.Target)
	add("network", b.Network)
	add("platform", s.Platform)
	add("cache-from", b.CacheFrom...)
	add("add-host", b.ExtraHosts.AsList(":")...)
	for _, name := range sortedKeys(b.Args) {
		if value := b.Args[name]; value != nil {
			add("build-arg", name+"="+*value)
		}
	}
	for _, name := range sortedKeys(b.Labels) {
		add("label", name+"="+b.Labels[name])
	}
	for _, name := range sortedKeys(b.AdditionalContexts) {
		add("build-context", name+"="+b.AdditionalContexts[name])
	}
	for _, key := range b.SSH {
		add("ssh", strings.TrimSuffix(key.ID+"="+key.Path, "="))
	}
	for _, ref := range b.Secrets {
		source := "src=" + project.Secrets[ref.Source].File
		if variable := project.Secrets[ref.Source].Environment; variable != "" {
			source = "env=" + variable
		}
		add("secret", fields("id="+cmp.Or(ref.Target, ref.Source), source))
	}
	if b.ShmSize > 0 {
		add("shm-size", strconv.FormatInt(int64(b.ShmSize), 10))
	}
	if b.NoCache {
		add("no-cache", "true")
	}
	if b.Pull {
		add("pull", "true")
	}
	return append(args, "--", b.Context)
}

// buildEnv returns the variables that a build's secrets name, since docker does not read the env files.
func buildEnv(project *types.Project, s types.ServiceConfig) (env []string) {
	for _, ref := range s.Build.Secrets {
		name := project.Secrets[ref.Source].Environment
		if value, ok := project.Environment[name]; ok {
			env = append(env, name+"="+value)
		}
	}
	return env
}

// fields makes the value of a flag that docker reads as CSV.
func fields(pairs ...string) string {
	var line strings.Builder
	_ = csv.NewWriter(&line).WriteAll([][]string{pairs}) // A Builder cannot fail.
	return strings.TrimSuffix(line.String(), "\n")
}

// LocalImages describes, by service, the images that are on this machine already.
func LocalImages(ctx context.Context, project *types.Project) map[string]Image {
	images := map[string]Image{}
	for name, s := range project.Services {
		if image, err := inspect(ctx, project, s); err == nil {
			images[name] = image
		}
	}
	return images
}

// fetch builds or pulls a service's image, as its pull_policy says.
func fetch(ctx context.Context, out io.Writer, project *types.Project, s types.ServiceConfig) (Image, error) {
	name := imageOf(project, s)
	if s.Build != nil {
		fmt.Fprintf(out, "%s: building %s\n", s.Name, name)
		if err := dockerShown(ctx, strings.NewReader(s.Build.DockerfileInline), out, buildEnv(project, s), buildArgs(project, s)...); err != nil {
			return Image{}, fmt.Errorf("building %s: %w", s.Name, err)
		}
		return inspect(ctx, project, s)
	}
	image, err := inspect(ctx, project, s)
	if s.PullPolicy == types.PullPolicyNever || err == nil && s.PullPolicy != types.PullPolicyAlways {
		return image, err
	}
	fmt.Fprintf(out, "%s: pulling %s\n", s.Name, name)
	if err := dockerShown(ctx, nil, out, nil, "pull", "--platform="+s.Platform, "--", name); err != nil {
		return Image{}, fmt.Errorf("pulling %s for %s: %w", name, s.Name, err)
	}
	return inspect(ctx, project, s)
}

func inspect(ctx context.Context, project *types.Project, s types.ServiceConfig) (Image, error) {
	text, err := docker(ctx, "image", "inspect", "--format={{json .}}", "--", imageOf(project, s))
	if err != nil {
		return Image{}, err
	}
	var reply struct {
		ID     string
		Config struct {
			Volumes     map[string]struct{}
			Healthcheck HealthCheck
		}
	}
	if err := json.Unmarshal([]byte(text), &reply); err != nil {
		return Image{}, fmt.Errorf("reading what docker says of %s: %w", imageOf(project, s), err)
	}
	image := Image{ID: reply.ID, Volumes: sortedKeys(reply.Config.Volumes), Health: reply.Config.Healthcheck}
	if strings.Trim(s.User+strings.Join(s.GroupAdd, ""), "0123456789:") == "" {
		return image, nil
	}
	return image, withContainer(ctx, image.ID, nil, func(id string) error {
		image.Users, image.Groups = readIDs(ctx, id+":/etc/passwd"), readIDs(ctx, id+":/etc/group")
		return nil
	})
}

// readIDs returns nothing for a file that the image lacks.
func readIDs(ctx context.Context, file string) map[string]int64 {
	var archive bytes.Buffer
	_ = dockerPiped(ctx, nil, &archive, "cp", "--follow-link", file, "-")
	entries := tar.NewReader(&archive)
	if _, err := entries.Next(); err != nil {
		return nil
	}
	text, _ := io.ReadAll(entries)
	return parseIDs(string(text))
}

// parseIDs reads /etc/passwd or /etc/group, where the first line with a name counts.
func parseIDs(text string) map[string]int64 {
	ids := map[string]int64{}
	for line := range strings.Lines(text) {
		if parts := strings.Split(strings.TrimSpace(line), ":"); len(parts) > 2 {
			_, seen := ids[parts[0]]
			if id, err := strconv.ParseUint(parts[2], 10, 31); err == nil && !seen {
				ids[parts[0]] = int64(id)
			}
		}
	}
	return ids
}

// withContainer gives access to the files of an image and of mounts. Nothing runs, so the image needs no shell.
func withContainer(ctx context.Context, image string, mounts []string, use func(id string) error) error {
	args := []string{"create", "--network=none", "--entrypoint=/never-run"}
	for _, mount := range mounts {
		args = append(args, "--mount="+mount)
	}
	// Interrupting either command would leave the container behind.
	id, err := docker(context.WithoutCancel(ctx), append(args, image)...)
	if err != nil {
		return err
	}
	err = use(id)
	_, removeErr := docker(context.WithoutCancel(ctx), "rm", "--volumes", id)
	return errors.Join(err, removeErr)
}

// seed has Docker fill an empty folder as it would a new volume, owner and mode included.
func seed(ctx context.Context, folder, image, target string) error {
	name := "wherry-seed-" + rand.Text()
	if _, err := docker(context.WithoutCancel(ctx), "volume", "create", "--opt=type=none", "--opt=o=bind", "--opt=device="+folder, name); err != nil {
		return err
	}
	err := withContainer(ctx, image, []string{fields("type=volume", "src="+name, "dst="+target)}, func(string) error { return nil })
	_, removeErr := docker(context.WithoutCancel(ctx), "volume", "rm", name)
	return errors.Join(err, removeErr)
}

// copyVolume copies a Docker volume into a folder, through Docker, so that it needs no root.
func copyVolume(ctx context.Context, volume, folder, image string) error {
	const at = "dst=/wherry-volume"
	return withContainer(ctx, image, []string{fields("type=volume", "src="+volume, at, "readonly", "volume-nocopy")}, func(from string) error {
		return withContainer(ctx, image, []string{fields("type=bind", "src="+folder, at)}, func(to string) error {
			reader, writer := io.Pipe()
			sent := make(chan error, 1)
			go func() {
				err := dockerPiped(ctx, nil, writer, "cp", from+":/wherry-volume", "-")
				writer.CloseWithError(err)
				sent <- err
			}()
			err := dockerPiped(ctx, reader, io.Discard, "cp", "-", to+":/")
			if err == nil {
				_, _ = io.Copy(io.Discard, reader) // The archive's padding may be left.
			}
			reader.Close()
			return errors.Join(err, <-sent)
		})
	})
}

// formerContainers names those that docker compose up made for a service. It leaves out those of docker compose run,
// and those that only have the labels of an image which it built.
func formerContainers(ctx context.Context, project, service string, flags ...string) ([]string, error) {
	const label = "--filter=label=com.docker.compose."
	names, err := docker(ctx, append([]string{"ps", "--format={{.Names}}", label + "project=" + project, label + "service=" + service, label + "oneoff=False"}, flags...)...)
	return strings.Fields(names), err
}

// formerVolume returns the Docker volume that holds a claim's data from docker compose, if there is one.
func formerVolume(ctx context.Context, project string, c *claim) (string, error) {
	if c.dockerName != "" {
		names, err := docker(ctx, "volume", "ls", "--quiet")
		if slices.Contains(strings.Fields(names), c.dockerName) {
			return c.dockerName, err
		}
		return "", err
	}
	// An anonymous volume is known only to its container.
	names, err := formerContainers(ctx, project, c.users[0].service, "--all")
	if err != nil || len(names) == 0 {
		return "", err
	}
	text, err := docker(ctx, "container", "inspect", "--format={{json .Mounts}}", names[0])
	if err != nil {
		return "", err
	}
	var mounts []struct{ Name, Destination string }
	err = json.Unmarshal([]byte(text), &mounts)
	for _, m := range mounts {
		if m.Destination == c.users[0].target {
			return m.Name, err
		}
	}
	return "", err
}
