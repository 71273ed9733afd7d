package e2e

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/test/chaos"
)

var (
	chaosFaults = flag.Int("faults", 5, "how many faults the chaos test causes")
	chaosSeed   = flag.Uint64("seed", 1, "the seed of the chaos test")
)

// A fault begins on a server, and returns what ends it.
type fault struct {
	name  string
	begin func(*testing.T, *cluster) (end func())
}

var faults = []fault{
	{"kill", func(t *testing.T, c *cluster) func() {
		must(t, c.process.Signal(syscall.SIGKILL))
		_ = c.process.Wait(t.Context())
		return func() { c.launch(t) }
	}},
	{"power cut", func(t *testing.T, c *cluster) func() {
		must(t, c.PowerOff(t.Context()))
		return func() {
			must(t, c.PowerOn(t.Context()))
			c.launch(t)
		}
	}},
	{"pause", func(t *testing.T, c *cluster) func() {
		must(t, c.process.Signal(syscall.SIGSTOP))
		// nsenter, which started it, stops along with it.
		group, err := syscall.Getpgid(c.process.PID())
		must(t, err)
		return func() { must(t, syscall.Kill(-group, syscall.SIGCONT)) }
	}},
	// The clients dial from inside each host, so they still reach one that is cut off.
	{"partition", func(t *testing.T, c *cluster) func() {
		must(t, c.Cut(t.Context()))
		return func() { must(t, c.Mend(t.Context())) }
	}},
}

// launch starts wherry up without waiting for it.
func (c *cluster) launch(t *testing.T) {
	t.Helper()
	var err error
	c.process, err = c.Start(t.Context(), "env", "-u", "KUBECONFIG", "-u", "SUDO_USER", c.binary, "up")
	must(t, err)
}

func TestChaosLosesNothing(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 3)
	hosts[0].up(t, "--service-cidr=10.99.0.0/28")
	hosts[0].config.Host = "https://" + hosts[0].Addr().String() + ":6443"
	token := hosts[0].token(t, "--control-plane")
	load := &chaos.Load{Seed: *chaosSeed}
	for _, c := range hosts {
		if c != hosts[0] {
			c.joinAsServer(t, hosts[0], token)
		}
		// With HTTP/1.1, a call that times out takes its connection with it.
		config := rest.CopyConfig(c.config)
		config.NextProtos = []string{"http/1.1"}
		load.Servers = append(load.Servers, kubernetes.NewForConfigOrDie(config).CoreV1())
	}
	must(t, load.Start(t.Context()))

	random, caused := rand.New(rand.NewPCG(*chaosSeed, 0)), map[string]int{}
	for done := 0; done < *chaosFaults; {
		// Mostly one server fails, but also two or all.
		victims := random.Perm(len(hosts))[:min([]int{1, 1, 1, 1, 2, 3}[random.IntN(6)], *chaosFaults-done)]
		var ends []func()
		var story []string
		for _, victim := range victims {
			f := faults[done%len(faults)]
			ends, story = append(ends, f.begin(t, hosts[victim])), append(story, f.name+" of "+hosts[victim].Name())
			caused[f.name]++
			done++
		}
		// The longer ones outlast a server's lease.
		lasts := time.Duration(random.Int64N(int64(8 * time.Second)))
		time.Sleep(lasts)
		for _, end := range ends {
			end()
		}
		ended, before := time.Now(), load.Acknowledged.Load()
		for _, c := range hosts {
			eventually(t, c.Name()+" is ready again", func() error {
				return c.client.RESTClient().Get().AbsPath("/readyz").Timeout(3 * time.Second).Do(t.Context()).Error()
			})
		}
		eventually(t, "writes succeed again", func() error { return expect(fmt.Sprint(load.Acknowledged.Load() > before+40), "true", nil) })
		t.Logf("%d: %s for %.1f s; whole %.1f s later", done, strings.Join(story, ", "), lasts.Seconds(), time.Since(ended).Seconds())
	}
	history, err := load.Finish(t.Context())
	must(t, err)
	must(t, history.Check())
	t.Logf("seed %d, faults %v: %d calls, %d acknowledged writes, %d events in each of %d watches, %d addresses given",
		*chaosSeed, caused, len(history.Calls), load.Acknowledged.Load(), len(history.Watches[0]), len(history.Watches), len(history.Promised))
	if len(history.Promised) == 0 {
		t.Error("no address was given at all")
	}
}
