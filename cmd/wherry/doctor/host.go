package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/nodeagent/docker"
	"wherry.dev/wherry/nodeagent/eviction"
	"wherry.dev/wherry/nodeagent/network/firewall"
	"wherry.dev/wherry/nodeagent/network/nft"
	"wherry.dev/wherry/nodeagent/network/peers"
	"wherry.dev/wherry/nodeagent/network/podlink"
	"wherry.dev/wherry/nodeagent/stats"
)

func (e *exam) docker(ctx context.Context) {
	engine, err := docker.Connect(ctx, docker.Options{})
	if err != nil && os.Geteuid() != 0 {
		e.add(Problem, err.Error(), "if Docker runs, use sudo")
		return
	} else if err != nil {
		e.problem(err, "")
		return
	}
	defer engine.Close()
	info, err := engine.Info(ctx)
	if err != nil {
		e.problem(err, "")
		return
	}
	var host unix.Utsname
	if unix.Uname(&host) == nil && info.Kernel != unix.ByteSliceToString(host.Release[:]) {
		e.add(Problem, "this Docker is remote: it runs on the kernel "+info.Kernel+", which is not this host's", "set DOCKER_HOST to a Docker Engine on this host")
		return
	}
	e.dockerDirs = []string{info.ImageDir, info.LogDir}
	e.ok("Docker %s on %s", info.Version, info.OS)
	traits, err := engine.Traits(ctx)
	switch {
	case err != nil:
		e.problem(err, "see Docker's own log")
		return
	case !traits.LimitsMemory || !traits.LimitsCPU:
		e.add(Warning, "the kernel's cgroups cannot limit both memory and CPU, so some limits of pods are not enforced", "boot with cgroup_enable=memory, on a kernel with CONFIG_CFS_BANDWIDTH")
	}
	if !traits.LiveRestore {
		e.add(Warning, "restarting Docker restarts every pod", `put "live-restore": true in /etc/docker/daemon.json, and reload Docker`)
	}
}

func (e *exam) kernel(context.Context) {
	if !e.hasRoot() {
		return
	}
	var veth, tunnel, rules error
	if err := hostnet.InScratchNamespace(func() error {
		veth = netlink.LinkAdd(&netlink.Veth{Name: "a", PeerName: "b"})
		tunnel = netlink.LinkAdd(&netlink.Vxlan{Name: "c", VxlanId: 1})
		rules = nft.CheckKernel()
		return nil
	}); err != nil {
		e.problem(err, "run Wherry on the host itself, or in a container that is privileged")
		return
	}
	const modules = "load the module, or install the package with the running kernel's modules; after a kernel upgrade, reboot"
	if veth != nil {
		e.problem(fmt.Errorf("the kernel lacks veth links (%w)", veth), modules)
	}
	if rules != nil {
		e.problem(rules, modules)
	}
	if tunnel != nil {
		e.add(Warning, fmt.Sprintf("the kernel lacks VXLAN (%v), which nodes on different segments need", tunnel), modules)
	}
	if cmp.Or(veth, rules, tunnel) == nil {
		e.ok("it has veth, VXLAN, and all that Services need of nftables")
	}
}

// isLocked reads the kernel's list of locks. Trying the lock could turn away a Wherry that is starting.
func isLocked(dir string) bool {
	var stat unix.Stat_t
	locks, err := os.ReadFile("/proc/locks")
	if err != nil || unix.Stat(dir, &stat) != nil {
		return false
	}
	// Only the inode is compared, since some file systems give stat another device than they give locks.
	return slices.ContainsFunc(strings.Split(string(locks), "\n"), func(line string) bool {
		return strings.Contains(line, "FLOCK") && strings.Contains(line, fmt.Sprintf(":%d ", stat.Ino))
	})
}

func inUse(network string, port uint16) bool {
	address := at(netip.IPv4Unspecified(), port)
	if network == "udp" {
		socket, err := net.ListenPacket("udp4", address)
		return errors.Is(err, unix.EADDRINUSE) || err == nil && socket.Close() != nil
	}
	listener, err := net.Listen("tcp4", address)
	return errors.Is(err, unix.EADDRINUSE) || err == nil && listener.Close() != nil
}

func (e *exam) ports(context.Context) {
	if e.running {
		e.ok("Wherry is running, and has its ports")
		return
	}
	// Without root, the Wherry that has the ports cannot be told from a stranger.
	if !e.NoAgent && !e.hasRoot() {
		return
	}
	serves := !e.isNode && e.Server == ""
	_, noTunnel := netlink.LinkByName(peers.TunnelLink)
	before := len(e.Findings)
	for _, p := range []struct {
		wanted      bool
		network     string
		port        uint16
		status      Status
		use, remedy string
	}{
		{serves, "tcp", e.Port, Problem, "the API needs", "choose another with --port"},
		{!e.NoAgent, "tcp", e.AgentPort, Problem, "the agent needs", "choose another with --agent-port"},
		{serves, "tcp", e.PeerPort, Warning, "a second server needs", "choose another with --peer-port"},
		{!e.NoAgent && noTunnel != nil, "udp", cluster.OverlayPort, Warning, "nodes on different segments need", "keep all nodes on one segment"},
		{serves && !e.NoAgent && !e.NoIngress, "tcp", 80, Warning, "Ingresses need", "do without them: --no-ingress"},
		{serves && !e.NoAgent && !e.NoIngress, "tcp", 443, Warning, "Ingresses with TLS need", "do without them: --no-ingress"},
	} {
		if p.wanted && inUse(p.network, p.port) {
			e.add(p.status, fmt.Sprintf("%s port %d, which %s, is in use", strings.ToUpper(p.network), p.port, p.use),
				fmt.Sprintf("stop the program that ss -lnp%c sport = :%d shows, or %s", p.network[0], p.port, p.remedy))
		}
	}
	if len(e.Findings) == before {
		e.ok("those that Wherry needs are free")
	}
}

func (e *exam) ranges(context.Context) {
	addr := e.NodeIP
	if !addr.IsValid() {
		var err error
		if addr, err = hostnet.PrimaryAddress(); err != nil {
			e.problem(err, "")
			return
		}
	}
	pods, services := cmp.Or(e.Network.PodCIDR, e.PodCIDR), cmp.Or(e.Network.ServiceCIDR, e.ServiceCIDR)
	remedy := "choose others with --pod-cidr and --service-cidr"
	if e.Network.PodCIDR.IsValid() {
		remedy = "move that network, since a cluster's ranges cannot change"
	}
	var err error
	if !pods.IsValid() || !services.IsValid() {
		var freePods, freeServices netip.Prefix
		freePods, freeServices, err = hostnet.ChooseRanges()
		pods, services = cmp.Or(pods, freePods), cmp.Or(services, freeServices)
	}
	if err == nil {
		err = cmp.Or(cluster.Network{PodCIDR: pods, ServiceCIDR: services}.Validate(), hostnet.CheckRange(pods), hostnet.CheckRange(services))
	}
	if err != nil {
		e.add(Problem, strings.TrimSuffix(err.Error(), ": choose another"), remedy)
		return
	}
	e.ok("the node is at %s; %s for pods and %s for Services overlap nothing here", addr, pods, services)
}

func (e *exam) firewall(ctx context.Context) {
	if !e.hasRoot() {
		return
	}
	before := len(e.Findings)
	if _, err := exec.LookPath("iptables"); err != nil {
		e.add(Warning, "there is no iptables program, with which Wherry lets pods past Docker's rules", "install the package iptables")
	}
	barriers, err := nft.Barriers()
	dropsInput, failure := firewall.DropsInput(ctx)
	if err = cmp.Or(err, failure); err != nil {
		e.problem(fmt.Errorf("the rules cannot be read (%w)", err), "see the check of the kernel")
		return
	}
	ports := fmt.Sprintf("between hosts, allow TCP %d, %d and %d, and UDP %d", e.Port, e.AgentPort, e.PeerPort, cluster.OverlayPort)
	if firewall.FirewalldRuns(ctx) {
		e.add(Warning, "firewalld runs; Wherry adds a policy for pods, but opens no port of the host", ports+", with firewall-cmd --permanent --add-port")
	}
	if dropsInput {
		e.add(Warning, "iptables turns away connections that no rule accepts, as ufw has it do", ports)
	}
	for _, b := range barriers {
		chain := fmt.Sprintf("%s %s %s", b.Family, b.Table, b.Chain)
		switch {
		case b.Family == "ip" && b.Table == firewall.Table && b.Chain == strings.ToUpper(b.Chain):
			// It is iptables', in which Wherry has rules of its own.
		case b.Forwarding:
			e.add(Warning, "the nftables chain "+chain+" drops what it does not accept, and Wherry does not change it",
				fmt.Sprintf(`unless it does already, have it accept iifname "%s*", oifname "%[1]s*" and ct status dnat`, podlink.Prefix))
		default:
			e.add(Warning, "the nftables chain "+chain+" drops what it does not accept, and Wherry does not change it",
				fmt.Sprintf(`unless it does already, have it accept iifname "%s*" for DNS and the API; %s`, podlink.Prefix, ports))
		}
	}
	if len(e.Findings) == before {
		e.ok("no chain that drops by default is in the way of pods or other hosts")
	}
}

func (e *exam) clock(context.Context) {
	if state, err := unix.Adjtimex(new(unix.Timex)); err != nil {
		e.add(Skipped, "the kernel does not say whether the clock is synchronised: "+err.Error(), "compare date with another host's")
	} else if state == unix.TIME_ERROR {
		e.add(Warning, "nothing keeps the clock right, and certificates, tokens and CronJobs go by it", "run timedatectl set-ntp true, or install chrony")
	} else {
		e.ok("it is synchronised")
	}
}

// plentyOfDisk leaves room for the store to grow, and for an image.
const plentyOfDisk = 2 << 30

func (e *exam) disk(context.Context) {
	// The data folder may not exist yet.
	data := e.DataDir
	for _, err := os.Stat(data); err != nil && data != filepath.Dir(data); _, err = os.Stat(data) {
		data = filepath.Dir(data)
	}
	var about unix.Statfs_t
	if unix.Statfs(data, &about) == nil && (about.Type == unix.TMPFS_MAGIC || about.Type == unix.NFS_SUPER_MAGIC) {
		e.add(Warning, data+" is in memory or on NFS, where the store is not safe", "choose a local disk with --data-dir")
	}
	thresholds := eviction.Thresholds{Disk: uint64(new(corev1.ResourceList(e.EvictBelow)).StorageEphemeral().Value())}
	for _, dir := range slices.Compact(append([]string{data}, e.dockerDirs...)) {
		disk, err := stats.DiskOf(dir)
		free, floor := fmt.Sprintf("%s has %.1f GiB free", dir, float64(disk.Available)/(1<<30)), thresholds.DiskFloor(disk.Capacity)
		const remedy = "free some; docker system df shows what Docker holds"
		switch {
		case err != nil:
			e.add(Skipped, err.Error(), "use sudo")
		case disk.Available < floor:
			e.add(Problem, free+", so little that pods are evicted", remedy)
		case disk.Available < floor+plentyOfDisk:
			e.add(Warning, free+", and pods will be evicted when that shrinks", remedy)
		default:
			e.ok("%s", free)
		}
	}
}
