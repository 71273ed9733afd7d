package compose

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/compose-spec/compose-go/v2/types"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

const defaultStopGrace = 10 * time.Second

// A translation is one service on its way to being a workload.
type translation struct {
	*converter
	*workload
	types.ServiceConfig
	path  string
	image Image

	pod       *corev1.PodSpec
	container *corev1.Container
	// exclusive is set when an old and a new pod must not run side by side.
	exclusive bool
}

func (c *converter) service(s types.ServiceConfig) {
	w := &workload{service: s, awaited: isAwaited(c.project, s.Name)}
	t := &translation{converter: c, workload: w, ServiceConfig: s, path: "services." + s.Name, image: c.host.Images[s.Name]}
	c.screen(t.path, s, serviceKeys)
	template := corev1.PodTemplateSpec{
		Labels: t.selector(),
		Spec: corev1.PodSpec{
			Containers: []corev1.Container{{Name: ObjectName(s.Name)}},
			// A link such as DB_PORT=tcp://... would clash with an image's own variables, and the token with /run/secrets.
			EnableServiceLinks: new(false), AutomountServiceAccountToken: new(false),
			TerminationGracePeriodSeconds: new(int64(seconds(s.StopGracePeriod, defaultStopGrace))),
		},
	}
	t.template, t.pod, t.container = &template, &template.Spec, &template.Spec.Containers[0]
	for _, step := range []func(){
		t.chooseImage, t.process, t.health, t.resources, t.confine, t.identify, t.mounts, t.files,
		t.networks, t.ports, t.names, t.annotate, t.dependencies, t.control,
	} {
		step()
	}
	register(c, t.object)
	c.workloads = append(c.workloads, t.workload)
}

func seconds(d *types.Duration, fallback time.Duration) int32 {
	return int32(min(math.Ceil(time.Duration(ptr.Deref(d, types.Duration(fallback))).Seconds()), math.MaxInt32))
}

func (t *translation) selector() map[string]string {
	return map[string]string{ProjectLabel: projectID(t.project.Name), ServiceLabel: ObjectName(t.Name)}
}

func (t *translation) ownMeta(name string) metav1.ObjectMeta {
	meta := t.meta(t.path, name)
	meta.Labels = t.selector()
	return meta
}

func (t *translation) selectNode(label, value string) {
	if t.pod.NodeSelector == nil {
		t.pod.NodeSelector = map[string]string{}
	}
	t.pod.NodeSelector[label] = value
}

// pin keeps the service on the machine on which the command runs, because of one of its keys.
func (t *translation) pin(key string) {
	if t.host.Node == "" {
		t.refuse(t.path+"."+key, "it ties the service to this machine, which is not a node of the cluster; run the command on one")
	}
	t.selectNode(corev1.LabelHostname, t.host.Node)
}

// imageOf returns the name that docker compose would give.
func imageOf(project *types.Project, s types.ServiceConfig) string {
	return cmp.Or(s.Image, strings.ToLower(project.Name+"-"+s.Name))
}

func (t *translation) chooseImage() {
	t.container.Image, t.container.ImagePullPolicy = imageOf(t.project, t.ServiceConfig), corev1.PullIfNotPresent
	switch t.PullPolicy {
	case "", types.PullPolicyMissing, types.PullPolicyIfNotPresent, types.PullPolicyBuild:
	case types.PullPolicyAlways:
		t.container.ImagePullPolicy = corev1.PullAlways
	case types.PullPolicyNever:
		t.container.ImagePullPolicy = corev1.PullNever
	default:
		t.refuse(t.path+".pull_policy", "choose always, never, missing or build")
	}
	t.screen(t.path+".build", t.Build, buildKeys)
	builds := func(s types.ServiceConfig) bool { return s.Build != nil && imageOf(t.project, s) == t.container.Image }
	if slices.ContainsFunc(slices.Collect(maps.Values(t.project.Services)), builds) {
		// Not every node's images travel, and a registry's of the same name would be a stranger's.
		t.pin("build")
		t.container.ImagePullPolicy = corev1.PullNever
	}
	if system, rest, _ := strings.Cut(t.Platform, "/"); system != "" && system != "linux" {
		t.refuse(t.path+".platform", "nodes run Linux containers, not %s", t.Platform)
	} else if arch, _, _ := strings.Cut(rest, "/"); arch != "" {
		t.selectNode(corev1.LabelArchStable, cmp.Or(map[string]string{"x86_64": "amd64", "aarch64": "arm64"}[arch], arch))
	}
}

// literal keeps Kubernetes from expanding $(NAME) in the user's text.
func literal(texts ...string) (escaped []string) {
	for _, text := range texts {
		escaped = append(escaped, strings.ReplaceAll(text, "$", "$$"))
	}
	return escaped
}

func (t *translation) process() {
	c := t.container
	c.Command, c.Args, c.WorkingDir, c.Stdin, c.TTY = literal(t.Entrypoint...), literal(t.Command...), t.WorkingDir, t.StdinOpen, t.Tty
	// An empty list clears the image's under Docker, while here it means the image's.
	switch {
	case t.Entrypoint != nil && strings.Join(t.Entrypoint, " ") == "":
		if c.Command, c.Args = c.Args, nil; len(c.Command) == 0 {
			t.refuse(t.path+".entrypoint", "an empty one needs a command")
		}
	case t.Command != nil && len(t.Command) == 0 && len(t.Entrypoint) == 0:
		t.refuse(t.path+".command", "an empty one needs an entrypoint")
	}
	for _, name := range sortedKeys(t.Environment) {
		if value := t.Environment[name]; value != nil {
			c.Env = append(c.Env, corev1.EnvVar{Name: name, Value: literal(*value)[0]})
		}
	}
	if ptr.Deref(t.Init, false) && t.Pid == "" {
		// The sandbox is then process 1, and reaps.
		t.pod.ShareProcessNamespace = new(true)
	}
	hooks := corev1.Lifecycle{PostStart: t.hook("post_start", t.PostStart), PreStop: t.hook("pre_stop", t.PreStop)}
	if t.StopSignal != "" {
		hooks.StopSignal, t.pod.OS = new(corev1.Signal("SIG"+strings.TrimPrefix(strings.ToUpper(t.StopSignal), "SIG"))), &corev1.PodOS{Name: corev1.Linux}
		if _, err := strconv.Atoi(t.StopSignal); err == nil {
			t.refuse(t.path+".stop_signal", "give its name, such as SIGINT")
		}
	}
	if hooks != (corev1.Lifecycle{}) {
		c.Lifecycle = &hooks
	}
}

func (t *translation) hook(key string, hooks []types.ServiceHook) *corev1.LifecycleHandler {
	if len(hooks) == 0 {
		return nil
	}
	if len(hooks) > 1 {
		t.refuse(t.path+"."+key, "a container has one such hook; join the commands")
	}
	t.screen(t.path+"."+key, hooks[0], "command")
	return &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: hooks[0].Command}}
}

// health makes only a readiness probe, since Docker restarts no container for being unhealthy.
func (t *translation) health() {
	const defaultTime, defaultRetries = 30 * time.Second, 3
	own, image := ptr.Deref(t.HealthCheck, types.HealthCheckConfig{}), t.image.Health
	// A pod is unready until its first success, so start_period needs nothing.
	t.screen(t.path+".healthcheck", own, "test timeout interval retries start_period disable")
	test := own.Test
	if len(test) == 0 {
		test = image.Test
	}
	if own.Disable || len(test) < 2 {
		return
	}
	command := test[1:]
	if test[0] == "CMD-SHELL" {
		command = []string{"/bin/sh", "-c", strings.Join(command, " ")}
	}
	t.container.ReadinessProbe = &corev1.Probe{
		Exec:             &corev1.ExecAction{Command: literal(command...)},
		PeriodSeconds:    seconds(own.Interval, cmp.Or(image.Interval, defaultTime)),
		TimeoutSeconds:   seconds(own.Timeout, cmp.Or(image.Timeout, defaultTime)),
		FailureThreshold: int32(min(cmp.Or(ptr.Deref(own.Retries, 0), image.Retries, defaultRetries), math.MaxInt32)),
	}
}

func (t *translation) annotate() {
	all := map[string]string{}
	maps.Copy(all, t.Labels)
	maps.Copy(all, t.Annotations)
	for _, key := range sortedKeys(all) {
		if len(content.IsLabelKey(strings.ToLower(key))) > 0 {
			t.note(t.path+".labels."+key, "has no effect: it cannot be the key of an annotation")
		} else {
			metav1.SetMetaDataAnnotation(&t.template.ObjectMeta, key, all[key])
		}
	}
	if len(t.Labels) > 0 {
		t.note(t.path+".labels", "become annotations of the pod, which tools that read Docker's labels do not see")
	}
}

func (t *translation) dependencies() {
	for _, name := range sortedKeys(t.DependsOn) {
		other, enabled := t.project.Services[name]
		if !enabled || t.DependsOn[name].Condition != types.ServiceConditionHealthy {
			continue
		}
		check := ptr.Deref(other.HealthCheck, types.HealthCheckConfig{})
		image, seen := t.host.Images[name]
		if check.Disable || len(check.Test) == 1 || len(check.Test) == 0 && seen && len(image.Health.Test) < 2 {
			t.refuse(t.path+".depends_on."+name, "service_healthy needs a healthcheck on %s", name)
		}
	}
}

func isAwaited(project *types.Project, name string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(project.AllServices())), func(other types.ServiceConfig) bool {
		return other.DependsOn[name].Condition == types.ServiceConditionCompletedSuccessfully
	})
}

// restarts returns the policy of the service's pods, and how often they may fail.
func (t *translation) restarts() (corev1.RestartPolicy, int32) {
	condition, limit, _ := strings.Cut(t.Restart, ":")
	attempts, _ := strconv.ParseUint(limit, 10, 31)
	if t.Deploy != nil && t.Deploy.RestartPolicy != nil {
		t.screen(t.path+".deploy.restart_policy", t.Deploy.RestartPolicy, "condition max_attempts")
		condition, attempts = cmp.Or(t.Deploy.RestartPolicy.Condition, "any"), ptr.Deref(t.Deploy.RestartPolicy.MaxAttempts, 0)
	}
	switch condition {
	case "on-failure":
		return corev1.RestartPolicyOnFailure, int32(min(cmp.Or(attempts, math.MaxInt32), math.MaxInt32))
	case "no", "none", "false":
		return corev1.RestartPolicyNever, 0
	case "":
		// Docker's default is no. But most such services are servers, and a cluster is there to keep them up.
		if t.awaited {
			return corev1.RestartPolicyNever, 0
		}
		t.keptUp = true
	case "always", "unless-stopped", "any":
		if t.awaited {
			t.refuse(t.path+".restart", "another service waits for this one to finish, which it never does with %s", condition)
		}
		if attempts > 0 {
			t.refuse(t.path+".deploy.restart_policy.max_attempts", "it needs the condition on-failure")
		}
	default:
		t.refuse(t.path+".restart", "choose no, always, unless-stopped or on-failure")
	}
	return corev1.RestartPolicyAlways, 0
}

// control puts the pod template under a Deployment or, if the service may end, a Job.
func (t *translation) control() {
	deploy := ptr.Deref(t.Deploy, types.DeployConfig{})
	t.screen(t.path+".deploy", deploy, "mode replicas resources restart_policy")
	if deploy.Mode != "" && deploy.Mode != "replicated" {
		t.refuse(t.path+".deploy.mode", "only replicated is translated")
	}
	replicas := int32(min(t.GetScale(), math.MaxInt32))
	var failures int32
	if t.pod.RestartPolicy, failures = t.restarts(); t.pod.RestartPolicy != corev1.RestartPolicyAlways {
		job := &batchv1.Job{ObjectMeta: t.ownMeta(t.Name), Spec: batchv1.JobSpec{
			Parallelism: &replicas, Completions: &replicas, BackoffLimit: &failures, Template: *t.template, PodReplacementPolicy: new(batchv1.Failed),
		}}
		t.object, t.template = job, &job.Spec.Template
		return
	}
	deployment := &appsv1.Deployment{ObjectMeta: t.ownMeta(t.Name), Spec: appsv1.DeploymentSpec{
		Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: t.selector()}, Template: *t.template,
		Strategy: appsv1.DeploymentStrategy{Type: appsv1.RollingUpdateDeploymentStrategyType},
	}}
	if t.exclusive {
		deployment.Spec.Strategy.Type = appsv1.RecreateDeploymentStrategyType
	}
	t.object, t.template = deployment, &deployment.Spec.Template
}
