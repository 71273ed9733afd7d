package pods

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/images"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/probe"
)

const (
	reasonConfigError = "CreateContainerConfigError"
	reasonCreateError = "CreateContainerError"
	reasonRunError    = "RunContainerError"
	reasonHookError   = "PostStartHookError"

	// pullErrorShown is how long a status says ErrImagePull before it turns to ImagePullBackOff.
	pullErrorShown = 2 * time.Second
)

// A pull is the state of getting one container's image, kept across the failures of one start.
type pull struct {
	ref string
	// image saves asking the registry again when it was a later step that failed.
	image engine.Image
	backOff
	notBefore time.Time
	err       error
}

// A starter takes one container from nothing to running.
type starter struct {
	w *worker // Only for what never changes in it.
	start
	pod       *corev1.Pod
	container podspec.Container
	sandbox   sandboxPromise
	// after holds the starts that come first, so that containers start in the order of the spec.
	after []*job
	pidOf string

	pull pull
	// made is the container once it exists, in the furthest state that it is known to have reached.
	made engine.Container
}

func (w *worker) start(ctx context.Context, s start, after []*job) *job {
	if !w.sandboxInSight() {
		return nil
	}
	c, _ := podspec.Find(w.Pod, s.Name)
	st := &starter{w: w, start: s, pod: w.Pod, container: c, sandbox: w.pendingSandbox, after: after, pull: pull{ref: c.Image}}
	if p := w.pulls[c.Name]; p != nil && p.ref == c.Image {
		st.pull = *p
	}
	if target := w.latest(c.Target); c.Target != "" && target.running() {
		st.pidOf = target.ID
	}
	if s.ID != "" {
		st.made = w.instances[s.ID].Container
	}
	j := w.spawn(ctx, task{starting, c.Name}, st.run, st.finish)
	if j != nil {
		j.image = c.Image
	}
	return j
}

func (s *starter) finish(err error) {
	w := s.w
	w.pulls[s.Name] = &s.pull
	if s.made.ID == "" {
		return
	}
	delete(w.pulls, s.Name)
	// It is recorded here in case it is removed before it is ever observed.
	i := w.instances[s.made.ID]
	if i == nil {
		i = &instance{Container: s.made}
		w.instances[i.ID] = i
	}
	if s.ID == "" {
		i.Applied = s.container.Resources
	}
	if s.made.State == engine.Running {
		t, failed := errors.AsType[*trouble](err)
		i.Hooked, i.HookFailed = i.Hooked || err == nil, failed && t.waiting == reasonHookError
		if i.State == engine.Created {
			i.State, i.StartedAt = engine.Running, s.made.StartedAt
		}
	}
}

func (s *starter) trouble(reason string, err error) error {
	if errors.Is(err, errNoSandbox) {
		return err
	}
	return &trouble{error: err, about: s.container.Reference(s.pod), event: "Failed", waiting: reason}
}

func (s *starter) event(reason, message string) {
	s.w.Events.Event(s.container.Reference(s.pod), corev1.EventTypeNormal, reason, message)
}

func (s *starter) run(ctx context.Context) error {
	if s.ID == "" {
		if err := s.create(ctx); err != nil {
			return err
		}
	}
	sandbox, err := s.sandbox.wired.wait(ctx)
	if err != nil {
		return err
	}
	if !s.HookOnly {
		for _, earlier := range s.after {
			select {
			case <-earlier.done:
			case <-ctx.Done():
			}
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		// The engine would carry on with a call that was abandoned, and the worker would take the pod for stopped.
		if err := s.w.Containers.Start(s.w.lifetime, s.made.ID); err != nil {
			return s.trouble(reasonRunError, fmt.Errorf("starting the container: %w", err))
		}
		s.made.State, s.made.StartedAt = engine.Running, s.w.Clock.Now()
		s.event("Started", "Started container "+s.Name)
	}
	if hook := s.container.Hooks().PostStart; hook != nil {
		switch err := s.w.target(s.pod, s.container, s.made.ID, sandbox).Hook(ctx, hook); {
		case err != nil && (ctx.Err() != nil || errors.Is(err, probe.ErrUnknown)):
			return err
		case err != nil:
			return &trouble{error: fmt.Errorf("postStart hook: %w", err), about: s.container.Reference(s.pod), event: "FailedPostStartHook", waiting: reasonHookError}
		}
	}
	return nil
}

func (s *starter) create(ctx context.Context) error {
	if refusals := podspec.ContainerRefusals(s.pod, s.container, s.w.Features); len(refusals) > 0 {
		return s.trouble(reasonConfigError, errors.New(refusals[0].String()))
	}
	// The two wait on different things: the API and a registry.
	volumes := newPromise[struct{}]()
	go func() { volumes.keep(struct{}{}, s.w.volumes.Prepare(ctx, s.pod)) }()
	imageErr := s.getImage(ctx)
	if <-volumes.done; volumes.err != nil {
		return mountTrouble(s.pod, volumes.err)
	} else if imageErr != nil {
		return imageErr
	}
	spec, err := s.spec(ctx)
	if err != nil {
		return s.trouble(reasonConfigError, err)
	}
	id, warnings, err := s.w.Containers.Create(ctx, spec)
	if err != nil {
		if errors.Is(err, engine.ErrNotFound) { // Someone removed the image.
			s.pull.image = engine.Image{}
		}
		return s.trouble(reasonCreateError, fmt.Errorf("creating the container: %w", err))
	}
	s.made = engine.Container{Meta: spec.Meta, ID: id, State: engine.Created}
	s.event("Created", "Created container: "+s.Name)
	for _, warning := range warnings {
		s.w.Events.Event(s.container.Reference(s.pod), corev1.EventTypeWarning, "NotEnforced", warning)
	}
	return nil
}

// getImage looks on the node at each try, even while it may not pull, so an image that is built there is soon used.
func (s *starter) getImage(ctx context.Context) error {
	p := &s.pull
	if p.image.ID != "" {
		return nil
	}
	request := images.Request{Image: p.ref, Policy: s.container.ImagePullPolicy, Secrets: s.pullSecrets, Builders: s.w.Builders(s.pod), Event: s.event}
	if s.w.Clock.Now().Before(p.notBefore) {
		request.BackOff = p.err
	}
	image, err := s.w.Images.Ensure(ctx, request)
	failed, ok := errors.AsType[*images.Error](err)
	if !ok {
		p.image = image
		return err
	}
	if failed.Reason == images.ReasonPullFailed {
		p.err, p.notBefore = err, s.w.Clock.Now().Add(p.next(firstCrashDelay, lastCrashDelay))
	}
	t := &trouble{error: err, about: s.container.Reference(s.pod), event: "Failed", waiting: failed.Reason}
	if failed.Reason == images.ReasonBackOff {
		t.event = "BackOff"
	}
	return t
}

func (s *starter) pullSecrets(ctx context.Context) []*corev1.Secret {
	var secrets []*corev1.Secret
	for _, ref := range s.pod.Spec.ImagePullSecrets {
		if ref.Name == "" {
			continue
		}
		if secret, err := s.w.objects.Secret(ctx, ref.Name); err == nil {
			secrets = append(secrets, secret)
		} else {
			s.w.Events.Eventf(s.pod, corev1.EventTypeWarning, "FailedToRetrieveImagePullSecret", "Pulling without a pull secret: %v", err)
		}
	}
	return secrets
}

func (s *starter) spec(ctx context.Context) (spec engine.Spec, _ error) {
	w, pod, c := s.w, s.pod, s.container
	if c.Target != "" && s.pidOf == "" {
		return spec, fmt.Errorf("targetContainerName: container %s is not running", c.Target)
	}
	env, err := podspec.Env{
		Pod: pod, Objects: w.objects, Services: w.serviceEnv(pod), Allocatable: w.allocatable(),
		HostIP: w.NodeIP, ReadFile: w.volumes.ReadFile,
		PodIP: func(ctx context.Context) (netip.Addr, error) {
			sandbox, err := s.sandbox.wired.wait(ctx)
			return sandbox.addr, err
		},
	}.Resolve(ctx, c.Container)
	if err != nil {
		return spec, err
	}
	security, err := podspec.Security(pod, c.Container, s.pull.image.User, os.DirFS(w.SeccompDir))
	if err != nil {
		return spec, err
	}
	sandbox, err := s.sandbox.made.wait(ctx)
	if err != nil {
		return spec, err
	}
	capacity := w.Node.Current().Status.Capacity
	spec = engine.Spec{
		Meta: engine.Meta{
			PodUID: pod.UID, Namespace: pod.Namespace, Pod: pod.Name, Name: c.Name, Attempt: s.Attempt, Crashes: s.Crashes,
			Sandbox: sandbox.id, Image: c.Image, ImageID: s.pull.image.ID, ImageDigest: s.pull.image.Digest,
		},
		Namespaces: podspec.Namespaces(pod), PIDOf: s.pidOf, Runtime: sandbox.runtime,
		Command: podspec.ExpandAll(c.Command, env), Args: podspec.ExpandAll(c.Args, env),
		Env: podspec.EnvList(env), WorkingDir: c.WorkingDir, Stdin: c.Stdin, StdinOnce: c.StdinOnce, TTY: c.TTY,
		StopSignal: string(ptr.Deref(c.Hooks().StopSignal, "")), StopGrace: podspec.Grace(pod),
		Resources: podspec.Resources(c.Resources), Security: security,
		OOMScoreAdj: podspec.OOMScoreAdj(pod, c.Container, capacity.Memory().Value()),
	}
	files, err := s.files(spec)
	if err == nil {
		spec.Mounts, err = w.volumes.Mounts(c.Container, env, w.Features, files)
	}
	return spec, err
}

// files returns the mounts that every container has.
func (s *starter) files(spec engine.Spec) ([]engine.Mount, error) {
	var mounts []engine.Mount
	for _, name := range []string{hostsFile, resolvFile, hostnameFile} {
		mounts = append(mounts, engine.Mount{Source: s.w.dir.path(name), Target: "/etc/" + name, ReadOnly: spec.Security.ReadOnlyRoot})
	}
	if s.container.TerminationMessagePath == "" {
		return mounts, nil
	}
	// The path is only ever a place in the container. On the host the file has a name of the agent's choosing.
	m := engine.Mount{Source: s.w.dir.terminationLog(spec.Meta), Target: path.Join("/", s.container.TerminationMessagePath)}
	if strings.HasPrefix(m.Target+"/", "/proc/") || strings.HasPrefix(m.Target+"/", "/sys/") {
		return nil, errors.New("terminationMessagePath may not lie in /proc or /sys")
	}
	return append(mounts, m), writeFile(m.Source, "", 0o666)
}
