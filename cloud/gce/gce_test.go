package gce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
	"wherry.dev/wherry/wherrytest"
)

var spec = v1alpha1.MachineSpec{GCE: &v1alpha1.GCEMachine{Zone: "r1-a", MachineType: "e2-small", Image: "image", DiskGiB: 20, PublicIP: true}}

func TestContract(t *testing.T) {
	c := newCompute(t)
	link := c.provider().instanceLink
	cloudtest.Contract(t, cloudtest.Peer{
		Faults: &c.Faults, Spec: spec, Resources: c.kinds, New: func() cloud.Provider { return c.provider() },
		Stop:   func(id string) { c.Between(func() { c.resources[link(id)]["status"] = "TERMINATED" }) },
		Remove: func(id string) { c.Between(func() { delete(c.resources, link(id)) }) },
	})
	astray := cloudtest.Machine(v1alpha1.MachineSpec{GCE: &v1alpha1.GCEMachine{Zone: "r1-z"}})
	if err := c.provider().Delete(t.Context(), astray); err != nil {
		t.Errorf("deleting a machine of a zone that does not exist: %v", err)
	}
	c.config.Project = "mistyped"
	if c.provider().Delete(t.Context(), astray) == nil {
		t.Error("a machine counts as deleted in a wrong project")
	}
	for _, id := range []string{"gce://mistyped/r1-a/a", "gce://p/r1-a/a", "gce://mistyped/r2-a/a", "gce://mistyped/r1-a/../a"} {
		if _, err := c.provider().Get(t.Context(), id); err == nil || errors.Is(err, cloud.ErrGone) {
			t.Errorf("%s, with a wrong project: got %v", id, err)
		}
	}
}

func web() balancer {
	return balancer{name: "b", protocol: "TCP", ports: []int32{80}, affinity: "NONE", sources: []string{"0.0.0.0/0"}, instances: sets.New("projects/p/zones/r1-a/instances/a")}
}

func TestTheAddressSurvivesEveryUpdateAndEveryCrash(t *testing.T) {
	for name, update := range map[string]func(*balancer){
		"ports":    func(b *balancer) { b.ports = []int32{80, 443} },
		"protocol": func(b *balancer) { b.protocol = "UDP" },
		"affinity": func(b *balancer) { b.affinity = "CLIENT_IP" },
		"nodes": func(b *balancer) {
			b.instances, b.sources = sets.New("projects/p/zones/r1-a/instances/b"), []string{"10.0.0.0/8"}
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCompute(t)
			p, updated := c.provider(), web()
			update(&updated)
			for call, crashed := 1, true; crashed; call++ {
				first, err := p.ensureBalancer(t.Context(), web())
				cloudtest.Must(t, err)
				crashed = c.CrashAt(t, call, func(ctx context.Context) error {
					_, err := p.ensureBalancer(ctx, updated)
					return err
				})
				if now, err := p.ensureBalancer(t.Context(), updated); now != first || fmt.Sprint(c.kinds()) != "[firewalls forwardingRules targetPools]" {
					t.Fatalf("after a crash at call %d, %s became %s (%v), with %v", call, first, now, err, c.kinds())
				}
				before := len(c.operations)
				if _, err := p.ensureBalancer(t.Context(), updated); err != nil || len(c.operations) != before {
					t.Fatalf("a settled balancer is changed again: %v", err)
				}
				c.CrashAt(t, call, func(ctx context.Context) error { return p.deleteBalancer(ctx, "b") })
				if cloudtest.Must(t, p.deleteBalancer(t.Context(), "b")); len(c.kinds()) > 0 {
					t.Fatalf("%v are left", c.kinds())
				}
			}
		})
	}
}

func TestTheAddressIsKeptWhileAStepFails(t *testing.T) {
	for _, failing := range []string{"addresses", "targetPools", "forwardingRules"} {
		c := newCompute(t)
		p, b := c.provider(), web()
		first, err := p.ensureBalancer(t.Context(), b)
		cloudtest.Must(t, err)
		b.affinity, c.failing = "CLIENT_IP", failing
		if _, err := p.ensureBalancer(t.Context(), b); err == nil || !strings.Contains(err.Error(), "QUOTA") {
			t.Errorf("without %s: got %v", failing, err)
		}
		c.failing = ""
		if now, err := p.ensureBalancer(t.Context(), b); now != first {
			t.Errorf("without %s for a while, %s became %s: %v", failing, first, now, err)
		}
	}
}

func TestTheAddressIsKeptWhenNoRuleCanTakeThePlaceOfTheOld(t *testing.T) {
	for name, update := range map[string]func(*compute, *balancer){
		"the user has reserved it, and not named it": func(c *compute, b *balancer) {
			c.resources["projects/p/regions/r1/addresses/users"], b.ports = object{"address": b.published}, []int32{81}
		},
		"the user names another, and takes that back": func(c *compute, b *balancer) {
			c.resources["projects/p/regions/r1/addresses/users"], b.address = object{"address": "192.0.2.7"}, "192.0.2.7"
		},
	} {
		c := newCompute(t)
		p, b := c.provider(), web()
		first, err := p.ensureBalancer(t.Context(), b)
		cloudtest.Must(t, err)
		b.published, c.failing = first, "forwardingRules"
		update(c, &b)
		if _, err := p.ensureBalancer(t.Context(), b); err == nil {
			t.Errorf("%s: the update did not fail", name)
		}
		b.address, c.failing = "", ""
		if now, err := p.ensureBalancer(t.Context(), b); now != first || fmt.Sprint(c.kinds()) != "[addresses firewalls forwardingRules targetPools]" {
			t.Errorf("%s: %s became %s (%v), with %v", name, first, now, err, c.kinds())
		}
	}
}

func TestTheUsersReservationIsNeverReleased(t *testing.T) {
	c := newCompute(t)
	p, b := c.provider(), web()
	first, err := p.ensureBalancer(t.Context(), b)
	cloudtest.Must(t, err)
	c.resources[p.regional("addresses", "promoted")], c.resources[p.regional("addresses", "given")] = object{"address": first}, object{"address": "192.0.2.7"}
	for i, step := range []struct{ given, want string }{{"", first}, {"192.0.2.8", ""}, {"", first}, {"192.0.2.7", "192.0.2.7"}, {"", "192.0.2.7"}} {
		b.address, b.ports = step.given, []int32{int32(81 + i)}
		if got, err := p.ensureBalancer(t.Context(), b); got != step.want || !c.find("forwardingRules", "name", "b") {
			t.Errorf("step %d: got %q, %v, want %q and a rule that serves", i, got, err, step.want)
		}
	}
	if cloudtest.Must(t, p.deleteBalancer(t.Context(), "b")); fmt.Sprint(c.kinds()) != "[addresses addresses]" {
		t.Errorf("%v are left", c.kinds())
	}
}

func TestAServiceOfTheClassGetsABalancer(t *testing.T) {
	c, config, ctx := newCompute(t), wherrytest.Start(t, wherrytest.WithNodes(1)), t.Context()
	instance, err := cloudtest.Ensure(ctx, c.provider(), cloudtest.Machine(spec))
	cloudtest.Must(t, err)
	cloudtest.Run(t, cloudtest.Account(t, config), cloud.Providers{"gce": c.provider()})
	client := kubernetes.NewForConfigOrDie(config).CoreV1()
	services := client.Services("default")
	_, err = client.Nodes().Patch(ctx, "node-1", types.MergePatchType, fmt.Appendf(nil, `{"spec": {"providerID": %q}}`, instance.ProviderID), metav1.PatchOptions{})
	cloudtest.Must(t, err)
	made, err := services.Create(ctx, &corev1.Service{
		Name: "web",
		Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeLoadBalancer, LoadBalancerClass: new(Class), Ports: []corev1.ServicePort{{Port: 80}}},
	}, metav1.CreateOptions{})
	cloudtest.Must(t, err)
	var first string
	for _, step := range []struct{ patch, want string }{
		{`{}`, "80-80 1 Ready"},
		{`{"spec": {"ports": [{"port": 8080}]}}`, "8080-8080 1 Ready"},
		{`{"spec": {"externalTrafficPolicy": "Local"}}`, "8080-8080 1 Failed"},
	} {
		_, err := services.Patch(ctx, "web", types.MergePatchType, []byte(step.patch), metav1.PatchOptions{})
		cloudtest.Must(t, err)
		cloudtest.Await(t, step.want, func() (got string) {
			s, err := services.Get(ctx, "web", metav1.GetOptions{})
			cloudtest.Must(t, err)
			c.Between(func() {
				rule, pool := c.resources["projects/p/regions/r1/forwardingRules/"+balancerName(made)], c.resources["projects/p/regions/r1/targetPools/"+balancerName(made)]
				if condition := meta.FindStatusCondition(s.Status.Conditions, Class); condition != nil && len(s.Status.LoadBalancer.Ingress) > 0 {
					if first = cmp.Or(first, s.Status.LoadBalancer.Ingress[0].IP); rule["IPAddress"] == first {
						got = fmt.Sprint(rule["portRange"], " ", strings.Count(fmt.Sprint(pool["instances"]), "/instances/"), " ", condition.Reason)
					}
				}
			})
			return got
		})
	}
	cloudtest.Must(t, services.Delete(ctx, "web", metav1.DeleteOptions{}))
	cloudtest.Await(t, "[instances]", func() string { return fmt.Sprint(c.kinds()) })
}
