package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestNetworkProbes(t *testing.T) {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch status, err := strconv.Atoi(r.URL.Query().Get("status")); {
		case err == nil:
			w.WriteHeader(status)
		case r.URL.Path == "/redirect":
			http.Redirect(w, r, r.URL.Query().Get("to"), http.StatusFound)
		case r.URL.Path == "/slow":
			<-r.Context().Done()
		case r.URL.Path == "/h2" && r.ProtoMajor != 2, r.URL.Path == "/host" && r.Host != "shop":
			w.WriteHeader(http.StatusTeapot)
		}
	})
	plain, secure := httptest.NewUnstartedServer(handler), httptest.NewTLSServer(handler)
	plain.Config.Protocols = new(http.Protocols)
	plain.Config.Protocols.SetHTTP1(true)
	plain.Config.Protocols.SetUnencryptedHTTP2(true)
	plain.Start()
	defer plain.Close()
	defer secure.Close()

	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	rpc, states := grpc.NewServer(), health.NewServer()
	states.SetServingStatus("sick", healthpb.HealthCheckResponse_NOT_SERVING)
	healthpb.RegisterHealthServer(rpc, states)
	go func() { _ = rpc.Serve(l) }()
	defer rpc.Stop()

	port := func(l net.Listener) int32 { return int32(l.Addr().(*net.TCPAddr).Port) }
	target := Target{Addr: netip.MustParseAddr("127.0.0.1"), Container: &corev1.Container{
		Ports: []corev1.ContainerPort{{Name: "web", ContainerPort: port(plain.Listener)}, {Name: "tls", ContainerPort: port(secure.Listener)}},
	}}
	for spec, passes := range map[string]bool{
		`httpGet: {port: web, path: "/?status=200"}`:                                  true,
		`httpGet: {port: web, path: "/?status=399"}`:                                  true,
		`httpGet: {port: web, path: "/?status=400"}`:                                  false,
		`httpGet: {port: web, path: "/redirect?to=/?status=500"}`:                     false,
		`httpGet: {port: web, path: "/redirect?to=http://127.0.0.2:1/"}`:              true,
		`httpGet: {port: web, path: "//127.0.0.2:1/"}`:                                true,
		`httpGet: {port: web, path: /host, httpHeaders: [{name: host, value: shop}]}`: true,
		`httpGet: {port: web, path: /h2, protocol: HTTP2}`:                            true,
		`httpGet: {port: tls, scheme: HTTPS}`:                                         true,
		`httpGet: {port: none}`:                                                       false,
		"httpGet: {port: web, path: /slow}\ntimeoutSeconds: 1":                        false,
		`tcpSocket: {port: web}`:                                                      true,
		fmt.Sprintf("grpc: {port: %d}", port(l)):                                      true,
		fmt.Sprintf("grpc: {port: %d, service: sick}", port(l)):                       false,
	} {
		p := corev1.Probe{TimeoutSeconds: 20}
		if err := yaml.UnmarshalStrict([]byte(spec), &p); err != nil {
			t.Fatal(err)
		}
		if err := target.Check(t.Context(), &p); (err == nil) != passes {
			t.Errorf("%s: %v", spec, err)
		}
	}
}

func TestMonitorVerdicts(t *testing.T) {
	every := func(period, failures, passes int32) *corev1.Probe {
		return &corev1.Probe{PeriodSeconds: period, FailureThreshold: failures, SuccessThreshold: passes}
	}
	between := func(from, to time.Duration) func(time.Duration) error {
		return func(age time.Duration) error {
			if age < from || age >= to {
				return errors.New("down")
			}
			return nil
		}
	}
	started, ready := Health{Started: true}, Health{Started: true, Ready: true}
	for name, tc := range map[string]struct {
		container corev1.Container
		assume    Health
		check     func(age time.Duration) error
		want      []string
	}{
		"ready long before a period ends, unready at the threshold": {
			corev1.Container{ReadinessProbe: every(10, 3, 1)}, started, between(200*time.Millisecond, 15*time.Second),
			[]string{"250ms {true true }", "40s {true false }"},
		},
		"a success threshold takes whole periods": {
			corev1.Container{ReadinessProbe: every(10, 3, 2)}, started, between(0, time.Hour), []string{"10s {true true }"},
		},
		"an initial delay is kept": {
			corev1.Container{ReadinessProbe: &corev1.Probe{InitialDelaySeconds: 7, PeriodSeconds: 10}}, started, between(0, time.Hour), []string{"7s {true true }"},
		},
		"extra tries take nothing from a startup probe's time": {
			corev1.Container{StartupProbe: every(10, 3, 1)}, Health{}, between(time.Hour, 0), []string{"30s {false false Startup}"},
		},
		"liveness waits for startup": {
			corev1.Container{StartupProbe: every(1, 30, 1), LivenessProbe: every(1, 1, 1)}, Health{}, between(20*time.Second, 25*time.Second),
			[]string{"20s {true false }", "25s {true false Liveness}"},
		},
		"an adopted container stays ready through a blip": {
			corev1.Container{ReadinessProbe: every(10, 3, 1)}, ready, between(5*time.Second, time.Hour), nil,
		},
		"an engine that is down kills nothing": {
			corev1.Container{LivenessProbe: every(1, 1, 1)}, ready, func(time.Duration) error { return ErrUnknown }, nil,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var got []string
				m := &Monitor{Container: &tc.container, StartedAt: time.Now(), Failure: func(Kind, error) {}}
				m.Check = func(context.Context, *corev1.Probe) error { return tc.check(time.Since(m.StartedAt)) }
				m.Changed = func() { got = append(got, fmt.Sprint(time.Since(m.StartedAt), m.Health())) }
				m.Assume(tc.assume)
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				m.Run(ctx)
				if diff := cmp.Diff(tc.want, got); diff != "" {
					t.Errorf("changes of health (-want +got):\n%s", diff)
				}
			})
		})
	}
}

func TestAnAdoptedContainerIsProbedInItsOwnPhase(t *testing.T) {
	probe := &corev1.Probe{PeriodSeconds: 10}
	for name, tc := range map[string]struct {
		container corev1.Container
		assume    Health
		age, want time.Duration
	}{
		"liveness":                {corev1.Container{LivenessProbe: probe}, Health{Started: true}, time.Hour + 3*time.Second, 7 * time.Second},
		"readiness":               {corev1.Container{ReadinessProbe: probe}, Health{Started: true, Ready: true}, time.Hour + 8*time.Second, 2 * time.Second},
		"one that is not ready":   {corev1.Container{ReadinessProbe: probe}, Health{Started: true}, time.Hour + 3*time.Second, firstEagerTry},
		"one that has just begun": {corev1.Container{ReadinessProbe: probe}, Health{Started: true}, time.Second, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			began := time.Now()
			m := &Monitor{Container: &tc.container, StartedAt: began.Add(-tc.age), Check: func(context.Context, *corev1.Probe) error {
				cancel()
				return nil
			}}
			m.Assume(tc.assume)
			if m.Run(ctx); time.Since(began) != tc.want {
				t.Errorf("%s: the first probe came after %v, want %v", name, time.Since(began), tc.want)
			}
		})
	}
}

func TestOnlyAProbeThatIsVeryLateLosesItsPhase(t *testing.T) {
	for stall, want := range map[time.Duration]string{11 * time.Second: "[0s 11s 20s]", 19 * time.Second: "[0s 19s 29s]"} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			var tries []time.Duration
			m := &Monitor{Container: &corev1.Container{ReadinessProbe: &corev1.Probe{PeriodSeconds: 10}}, StartedAt: time.Now()}
			m.Check = func(context.Context, *corev1.Probe) error {
				switch tries = append(tries, time.Since(m.StartedAt)); len(tries) {
				case 1:
					time.Sleep(stall)
				case 3:
					cancel()
				}
				return nil
			}
			m.Assume(Health{Started: true, Ready: true})
			if m.Run(ctx); fmt.Sprint(tries) != want {
				t.Errorf("with a stall of %v, the tries came at %v, want %s", stall, tries, want)
			}
		})
	}
}
