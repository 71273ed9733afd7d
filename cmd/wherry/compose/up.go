package compose

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/compose-spec/compose-go/v2/types"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/cmd/wherry/terminal"
	"wherry.dev/wherry/cmd/wherry/why"
)

// Options say where a project runs, and how to deal with the user.
type Options struct {
	Config    *rest.Config
	Namespace string
	// Out takes the progress.
	Out io.Writer
	// Timeout bounds each wait, such as for one service to be ready.
	Timeout time.Duration
	// ShouldCopy decides whether a new claim starts with the data of the project's Docker volume.
	ShouldCopy func(ctx context.Context, volume string) (bool, error)
}

// A run is one command on one project.
type run struct {
	Options
	api  client.Client
	why  *why.Client
	name string

	project *types.Project
	host    Host
	stack   *Stack

	saying sync.Mutex
}

func newRun(name string, opts Options) (*run, error) {
	api, err := client.New(opts.Config, client.Options{FieldOwner: "wherry-compose"})
	if err != nil {
		return nil, err
	}
	explainer, err := why.New(opts.Config)
	return &run{Options: opts, api: api, why: explainer, name: projectID(name)}, err
}

func (r *run) say(subject, format string, args ...any) {
	r.saying.Lock()
	defer r.saying.Unlock()
	fmt.Fprintln(r.Out, terminal.Escape(subject+": "+fmt.Sprintf(format, args...)))
}

// Up makes the cluster run a project, and returns when each service is ready or has finished.
func Up(ctx context.Context, project *types.Project, opts Options) error {
	r, err := newRun(project.Name, opts)
	if err != nil {
		return err
	}
	r.project = project
	if err := r.prepare(ctx); err != nil {
		return err
	}
	if err := r.checkFormerContainers(ctx); err != nil {
		return err
	}
	if err := r.checkClaims(ctx); err != nil {
		return err
	}
	fillings, err := r.planFillings(ctx)
	if err != nil {
		return err
	}
	if err := r.rehearse(ctx); err != nil {
		return err
	}
	if err := r.markExternal(ctx); err != nil {
		return err
	}
	// A removed service may hold a port that a new one wants.
	if err := r.remove(ctx, r.isObsolete, workloadKinds()); err != nil {
		return err
	}
	for _, obj := range r.stack.support {
		if err := r.put(ctx, obj); err != nil {
			return fmt.Errorf("%s: %w", sourceOf(obj), err)
		}
	}
	for _, f := range fillings {
		if err := r.fill(ctx, f); err != nil {
			return fmt.Errorf("%s: %w", sourceOf(f.object), err)
		}
	}
	if err := r.startAll(ctx); err != nil {
		return err
	}
	// Only now is no old pod left that these serve or protect.
	return r.remove(ctx, r.isObsolete, supportKinds())
}

// prepare gets the images and converts the project. What can be refused without them is, before a long build.
func (r *run) prepare(ctx context.Context) (err error) {
	if r.host, err = findHost(ctx, r.api); err != nil {
		return err
	}
	if _, err := Convert(r.project, r.Namespace, r.host); err != nil {
		return err
	}
	r.host.Images = map[string]Image{}
	if r.host.Node == "" {
		r.say("note", "this machine is not a node, so the images' own volumes and health checks are unknown, and are not kept or run")
	} else if err := r.fetchImages(ctx); err != nil {
		return err
	}
	if r.stack, err = Convert(r.project, r.Namespace, r.host); err != nil {
		return err
	}
	for _, note := range r.stack.Notes {
		r.say("note", "%s", note)
	}
	return nil
}

func (r *run) fetchImages(ctx context.Context) (err error) {
	if _, err := docker(ctx, "version"); err != nil {
		return fmt.Errorf("images and volumes need the docker program, and the right to use it: %w", err)
	}
	// One service may use the image that another builds.
	for _, built := range []bool{true, false} {
		for _, name := range r.project.ServiceNames() {
			if s := r.project.Services[name]; (s.Build != nil) == built {
				if r.host.Images[name], err = fetch(ctx, r.Out, r.project, s); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// findHost knows its node by the boot as well as the address, which a machine on another network may have too.
func findHost(ctx context.Context, api client.Client) (Host, error) {
	var nodes corev1.NodeList
	if err := api.List(ctx, &nodes); err != nil && !apierrors.IsForbidden(err) {
		return Host{}, err
	}
	own, err := net.InterfaceAddrs()
	if err != nil {
		return Host{}, err
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	for _, node := range nodes.Items {
		for _, address := range node.Status.Addresses {
			addr, err := netip.ParseAddr(address.Address)
			isOwn := slices.ContainsFunc(own, func(a net.Addr) bool { return strings.HasPrefix(a.String(), address.Address+"/") })
			if err == nil && isOwn && node.Status.NodeInfo.BootID == strings.TrimSpace(string(boot)) {
				return Host{Node: node.Name, Addr: addr}, nil
			}
		}
	}
	return Host{}, nil
}

// rehearse has the server judge every object, and makes sure that none would replace someone else's.
func (r *run) rehearse(ctx context.Context) error {
	namespace := &corev1.Namespace{Name: r.Namespace}
	if err := r.api.Get(ctx, client.ObjectKeyFromObject(namespace), namespace); apierrors.IsNotFound(err) {
		if err := r.api.Create(ctx, namespace); client.IgnoreAlreadyExists(err) != nil {
			return err
		}
	}
	var refusal Refusal
	for _, obj := range r.stack.Objects() {
		have, err := r.existing(ctx, obj)
		_, isClaim := obj.(*corev1.PersistentVolumeClaim)
		switch {
		case err != nil:
			return err
		case have != nil && have.GetLabels()[ProjectLabel] == "" && isClaim:
			// It was made by hand for this project to use, and is neither changed nor removed.
		case have != nil && have.GetLabels()[ProjectLabel] != r.name:
			refusal = append(refusal, fmt.Sprintf("%s: %s exists and is not this project's; choose another namespace with -n", sourceOf(obj), nameOf(obj)))
		default:
			// One that exists would be counted twice by a quota, so only its form is judged.
			err := r.api.Create(ctx, obj.DeepCopyObject().(client.Object), client.DryRunAll)
			if err != nil && (have == nil || apierrors.IsInvalid(err)) {
				refusal = append(refusal, fmt.Sprintf("%s: %v", sourceOf(obj), err))
			}
		}
	}
	if len(refusal) > 0 {
		return refusal
	}
	return nil
}

// isObsolete spares what belongs to a service whose profile is merely not chosen this time.
func (r *run) isObsolete(obj client.Object) bool {
	if slices.ContainsFunc(r.stack.Objects(), func(wanted client.Object) bool { return nameOf(wanted) == nameOf(obj) }) {
		return false
	}
	section, name, _ := strings.Cut(sourceOf(obj), ".")
	for _, s := range r.project.DisabledServices {
		_, joined := s.Networks[name]
		if section == "services" && name == s.Name || section == "networks" && joined ||
			section == "configs" && slices.ContainsFunc(s.Configs, func(c types.ServiceConfigObjConfig) bool { return c.Source == name }) ||
			section == "secrets" && slices.ContainsFunc(s.Secrets, func(c types.ServiceSecretConfig) bool { return c.Source == name }) {
			return false
		}
	}
	return true
}

// Down removes a project's objects and waits for its pods to stop. Its claims stay unless volumes is set, and external ones always.
func Down(ctx context.Context, project string, volumes bool, opts Options) error {
	r, err := newRun(project, opts)
	if err != nil {
		return err
	}
	var removed, kept int
	all := func(client.Object) bool { removed++; return true }
	if err := r.remove(ctx, all, workloadKinds()); err != nil {
		return err
	}
	if err := r.remove(ctx, all, supportKinds()); err != nil {
		return err
	}
	err = r.remove(ctx, func(claim client.Object) bool {
		if volumes && claim.GetAnnotations()[externalAnnotation] == "" {
			return all(claim)
		}
		kept++
		r.say(sourceOf(claim), "its data stays in %s", nameOf(claim))
		return false
	}, []client.ObjectList{&corev1.PersistentVolumeClaimList{}})
	if err == nil && removed+kept == 0 {
		r.say(project, "nothing of this project is in the namespace %s", r.Namespace)
	}
	return err
}
