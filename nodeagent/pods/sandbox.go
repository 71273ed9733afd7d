package pods

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/network"
	"wherry.dev/wherry/nodeagent/podspec"
)

// A sandboxPromise lets containers be made while their sandbox starts.
type sandboxPromise struct {
	made  *promise[madeSandbox]
	wired *promise[wiredSandbox]
}

type madeSandbox struct{ id, runtime string }

type wiredSandbox struct {
	engine.Container
	addr netip.Addr
}

// errNoSandbox fails a start whose sandbox failed. The sandbox's own job tells why.
var errNoSandbox = &trouble{error: errors.New("the pod's sandbox is not ready")}

// sandboxInSight reports whether pendingSandbox is of use: the sandbox is wired, or is about to be.
func (w *worker) sandboxInSight() bool {
	sandbox := w.sandbox()
	return w.jobs[task{verb: wiring}] != nil || sandbox != nil && sandbox.ID == w.Wired
}

// wire makes the sandbox if there is none, and gives it its network and name files.
func (w *worker) wire(ctx context.Context) {
	pod, id := w.Pod, ""
	if sandbox := w.sandbox(); sandbox != nil {
		id = sandbox.ID
	}
	p := sandboxPromise{newPromise[madeSandbox](), newPromise[wiredSandbox]()}
	if w.spawn(ctx, task{verb: wiring}, func(ctx context.Context) error {
		err := w.setUpSandbox(ctx, pod, id, p)
		if err == nil {
			return nil
		}
		p.made.keep(madeSandbox{}, errNoSandbox)
		p.wired.keep(wiredSandbox{}, errNoSandbox)
		return &trouble{error: err, about: pod, event: "FailedCreatePodSandBox", fleeting: true}
	}, func(err error) {
		if wired := p.wired.value; err == nil {
			w.Wired, w.PodIP, w.record = wired.ID, wired.addr, sandboxRecord{wired.ID, wired.PID}
		}
	}) != nil {
		w.pendingSandbox = p
	}
}

func (m *Manager) setUpSandbox(ctx context.Context, pod *corev1.Pod, id string, p sandboxPromise) error {
	dir, fresh := m.dirOf(pod.UID), id == ""
	hostname, err := podspec.Hostname(pod, m.Cluster.Domain)
	if pod.Spec.HostNetwork {
		hostname, err = os.Hostname()
	}
	if err != nil {
		return err
	}
	runtime, err := m.runtimeOf(ctx, pod)
	if err != nil && fresh {
		return err
	}
	// A running pod does not depend on its RuntimeClass, but its next container does.
	runtimeErr := err

	// The files must exist for containers to be made, though the address in hosts comes later.
	if err := errors.Join(dir.write(hostnameFile, hostname+"\n"), dir.write(resolvFile, m.resolver(pod).String()), dir.ensure(hostsFile)); err != nil {
		return err
	}
	if fresh {
		id, err = m.Containers.CreateSandbox(ctx, engine.SandboxSpec{
			Meta:       engine.Meta{PodUID: pod.UID, Namespace: pod.Namespace, Pod: pod.Name},
			Namespaces: podspec.Namespaces(pod), Hostname: hostname, Sysctls: podspec.Sysctls(pod),
			Runtime: runtime, OOMScoreAdj: podspec.SandboxOOMScoreAdj,
		})
		if err != nil {
			return fmt.Errorf("creating the sandbox: %w", err)
		}
	}
	p.made.keep(madeSandbox{id, runtime}, runtimeErr)
	if fresh {
		if err := m.Containers.Start(ctx, id); err != nil {
			return fmt.Errorf("starting the sandbox: %w", err)
		}
	}
	sandbox, err := m.Containers.Inspect(ctx, id)
	if err != nil {
		return fmt.Errorf("inspecting the sandbox: %w", err)
	} else if sandbox.State != engine.Running {
		return fmt.Errorf("the sandbox exited with status %d", sandbox.ExitCode)
	}

	addr, hostFile := m.NodeIP, []byte(nil)
	if pod.Spec.HostNetwork {
		hostFile, _ = os.ReadFile("/etc/hosts") // A host may have none.
	} else if addr, err = m.Network.Attach(ctx, network.Pod{UID: pod.UID, NetNS: sandbox.NetNS(), HostPorts: hostPorts(pod)}); err != nil {
		return fmt.Errorf("setting up the pod's network: %w", err)
	}
	// Once a sandbox is in use, its hosts file is the pod's to edit.
	if record := (sandboxRecord{id, sandbox.PID}); dir.readSandboxRecord().ID != id {
		if err := dir.write(hostsFile, podspec.Hosts(pod, m.Cluster.Domain, addr, string(hostFile))); err != nil {
			return err
		}
		if err := dir.writeSandboxRecord(record); err != nil {
			return err
		}
	}
	p.wired.keep(wiredSandbox{sandbox, addr}, nil)
	return nil
}

// runtimeOf returns the name by which the engine knows the pod's runtime, or nothing for its default.
func (m *Manager) runtimeOf(ctx context.Context, pod *corev1.Pod) (string, error) {
	if name := pod.Spec.RuntimeClassName; name != nil && *name != "" {
		ctx, cancel := context.WithTimeout(ctx, apiTimeout)
		defer cancel()
		handler, err := m.RuntimeHandler(ctx, *name)
		if err != nil {
			return "", fmt.Errorf("spec.runtimeClassName: %w", err)
		}
		return handler, nil
	}
	return "", nil
}

func (m *Manager) resolver(pod *corev1.Pod) podspec.Resolver {
	host, err := m.HostResolver(pod.Spec.HostNetwork)
	r := podspec.DNS(pod, m.Cluster, host)
	if len(r.Nameservers) == 0 && err != nil {
		m.Events.Eventf(pod, corev1.EventTypeWarning, "MissingNameservers", "The pod cannot look up names: %v", err)
	}
	return r
}

func hostPorts(pod *corev1.Pod) []network.HostPort {
	var ports []network.HostPort
	for c := range podspec.Containers(pod) {
		for _, p := range c.Ports {
			if p.HostPort != 0 && c.Role != podspec.Init {
				ip, _ := netip.ParseAddr(p.HostIP)
				ports = append(ports, network.HostPort{Protocol: p.Protocol, HostIP: ip, HostPort: uint16(p.HostPort), ContainerPort: uint16(p.ContainerPort)})
			}
		}
	}
	return ports
}
