package pods

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/probe"
)

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func podOf(spec string) *corev1.Pod {
	pod := &corev1.Pod{Spec: corev1.PodSpec{RestartPolicy: corev1.RestartPolicyAlways}}
	if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec); err != nil {
		panic(err)
	}
	return pod
}

// up returns a running attempt in the sandbox "S", or with no name that sandbox.
func up(name string, attempt int32, changes ...func(*instance)) *instance {
	i := &instance{Hooked: true, Health: probe.Health{Started: true}}
	i.ID, i.Name, i.Attempt, i.Sandbox, i.State, i.StartedAt = fmt.Sprint(name, attempt), name, attempt, "S", engine.Running, epoch
	if name == "" {
		i.ID, i.Sandbox = "S", ""
	}
	for _, change := range changes {
		change(i)
	}
	return i
}

func exit(code int32) func(*instance) {
	return func(i *instance) { i.State, i.ExitCode, i.FinishedAt = engine.Exited, code, epoch }
}

func crashes(n int32) func(*instance) { return func(i *instance) { i.Crashes = n } }

func TestDecide(t *testing.T) {
	const (
		app      = "containers: [{name: app}]"
		withInit = "initContainers: [{name: init}], " + app
		sidecars = "initContainers: [{name: a, restartPolicy: Always}, {name: b, restartPolicy: Always}], " + app
	)
	sandbox, grace := up("", 0), epoch.Add(30*time.Second)
	for name, tc := range map[string]struct {
		spec   string
		have   []*instance
		ending bool
		want   plan
	}{
		"a new pod makes its sandbox and containers at once": {spec: app, want: plan{Sandbox: true, Start: []start{{Name: "app"}}}},
		"a settled pod needs nothing":                        {spec: app, have: []*instance{sandbox, up("app", 0)}},
		"an init container holds up the rest":                {spec: withInit, have: []*instance{sandbox, up("init", 0)}},
		"a sidecar holds up the rest until it has started": {
			spec: sidecars, have: []*instance{sandbox, up("a", 0, func(i *instance) { i.Started = false })},
		},
		"the first restart is prompt": {
			spec: app, have: []*instance{sandbox, up("app", 0, exit(1))}, want: plan{Start: []start{{Name: "app", Attempt: 1, Crashes: 1}}},
		},
		"later ones back off": {
			spec: app, have: []*instance{sandbox, up("app", 2, exit(1), crashes(2))}, want: plan{RecheckIn: 20 * time.Second},
		},
		"up to five minutes": {
			spec: app, have: []*instance{sandbox, up("app", 99, exit(1), crashes(99))}, want: plan{RecheckIn: 5 * time.Minute},
		},
		"attempts are ordered by number when the clock steps back": {
			spec: app, want: plan{Start: []start{{Name: "app", Attempt: 2, Crashes: 1}}},
			have: []*instance{sandbox, up("app", 0, exit(1)), up("app", 1, exit(1), crashes(1), func(i *instance) { i.FinishedAt = epoch.Add(time.Hour) })},
		},
		"a container whose create reply was lost is started, not made again": {
			spec: app, have: []*instance{sandbox, up("app", 0, func(i *instance) { i.State = engine.Created })},
			want: plan{Start: []start{{Name: "app", ID: "app0"}}},
		},
		"an interrupted postStart hook runs again": {
			spec: app, have: []*instance{sandbox, up("app", 0, func(i *instance) { i.Hooked = false })},
			want: plan{Start: []start{{Name: "app", ID: "app0", HookOnly: true}}},
		},
		"a rule restarts what its policy would not": {
			spec: "containers: [{name: app, restartPolicy: Never, restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]}]",
			have: []*instance{sandbox, up("app", 0, exit(42))}, want: plan{Start: []start{{Name: "app", Attempt: 1, Crashes: 1}}},
		},
		"only the last two attempts are kept": {
			spec: app, have: []*instance{sandbox, up("app", 0, exit(1)), up("app", 1, exit(1)), up("app", 2)}, want: plan{Remove: []string{"app0"}},
		},
		"a new image replaces the container": {
			spec: "containers: [{name: app, image: v2}]", have: []*instance{sandbox, up("app", 0)},
			want: plan{Stop: []stop{{ID: "app0", By: grace, Replace: true}}},
		},
		"a failed probe has its own grace period": {
			spec: "containers: [{name: app, livenessProbe: {terminationGracePeriodSeconds: 1}}]",
			have: []*instance{sandbox, up("app", 0, func(i *instance) { i.Failed = probe.Liveness })},
			want: plan{Stop: []stop{{ID: "app0", By: epoch.Add(time.Second)}}},
		},
		"a lost sandbox stops what ran in it": {
			spec: app, have: []*instance{up("", 0, exit(137)), up("app", 0)}, want: plan{Stop: []stop{{ID: "app0", By: grace}}},
		},
		"a new sandbox is initialized anew": {
			spec: withInit, have: []*instance{up("init", 0, exit(0)), up("app", 0, exit(255))},
			want: plan{Sandbox: true, Start: []start{{Name: "init", Attempt: 1}}},
		},
		"except by what must run once": {
			spec: "restartPolicy: Never, " + withInit, have: []*instance{up("init", 0, exit(0))}, want: plan{Sandbox: true, Start: []start{{Name: "app"}}},
		},
		"sidecars outlast the others": {
			spec: sidecars, ending: true, have: []*instance{sandbox, up("a", 0), up("b", 0), up("app", 0)}, want: plan{Stop: []stop{{ID: "app0", By: grace}}},
		},
		"and stop from last to first": {
			spec: sidecars, ending: true, have: []*instance{sandbox, up("a", 0), up("b", 0), up("app", 0, exit(0))}, want: plan{Stop: []stop{{ID: "b0", By: grace}}},
		},
		"a finished pod keeps only its logs": {
			spec: app, ending: true, have: []*instance{sandbox, up("app", 0, exit(0))}, want: plan{Remove: []string{"S"}, Release: true},
		},
	} {
		w := world{Pod: podOf(tc.spec), Instances: tc.have, Wired: "S"}
		if tc.ending {
			w.StopBy = grace
		}
		got := decide(w, epoch)
		for n := range got.Stop {
			got.Stop[n].Why = ""
		}
		if diff := cmp.Diff(tc.want, got); diff != "" {
			t.Errorf("%s: plan (-want +got):\n%s", name, diff)
		}
	}
}

// A simulation carries out plans one move at a time, among accidents.
type simulation struct {
	report
	t    *rapid.T
	now  time.Time
	runs map[string]int
	made int
}

func (s *simulation) find(id string) *instance {
	return s.Instances[slices.IndexFunc(s.Instances, func(i *instance) bool { return i.ID == id })]
}

func (s *simulation) end(i *instance, code int32) {
	i.State, i.ExitCode, i.FinishedAt = engine.Exited, code, s.now
}

func (s *simulation) vanish(i *instance) {
	if i.running() {
		s.end(i, lostExitCode)
	}
	if i.Gone = true; i.IsSandbox() || i.State == engine.Created {
		s.Instances = slices.DeleteFunc(s.Instances, func(other *instance) bool { return other == i })
	}
}

// moves returns the single steps of the present plan.
func (s *simulation) moves() (moves []func()) {
	if s.over() && !s.ending() {
		s.StopBy = s.now
	}
	p := decide(s.world, s.now)
	add := func(when bool, move func()) {
		if when {
			moves = append(moves, move)
		}
	}
	add(p.RecheckIn > 0, func() { s.now = s.now.Add(p.RecheckIn) })
	add(p.Release, func() { s.Released = true })
	add(p.Purge, func() { s.Purged = true })
	add(p.Sandbox, func() {
		if s.sandbox() == nil {
			s.made++
			s.Instances = append(s.Instances, up("", 0, func(i *instance) { i.ID = fmt.Sprint("S", s.made) }))
		}
		s.Wired = s.sandbox().ID
	})
	for _, st := range p.Start {
		add(!p.Sandbox, func() { s.start(st) })
	}
	for _, st := range p.Stop {
		add(true, func() { s.end(s.find(st.ID), 143) })
	}
	for _, id := range p.Remove {
		add(true, func() { s.vanish(s.find(id)) })
	}
	return moves
}

func (s *simulation) start(st start) {
	if st.ID == "" {
		if slices.ContainsFunc(s.Instances, func(i *instance) bool { return i.Name == st.Name && i.Attempt == st.Attempt }) {
			s.t.Fatalf("attempt %d at %s was made twice", st.Attempt, st.Name)
		}
		s.Instances = append(s.Instances, up(st.Name, st.Attempt, crashes(st.Crashes), func(i *instance) { i.State, i.Sandbox = engine.Created, s.Wired }))
		return
	}
	c, _ := podspec.Find(s.Pod, st.Name)
	if s.runs[c.Name]++; s.runs[c.Name] > 1 && s.policy(c) == corev1.RestartPolicyNever {
		s.t.Fatalf("%s ran twice", c.Name)
	}
	if s.latest(c.Name).running() {
		s.t.Fatalf("two attempts at %s run at once", c.Name)
	}
	for earlier := range podspec.Containers(s.Pod) {
		if earlier.Name == c.Name {
			break
		}
		if i := s.latest(earlier.Name); earlier.Role == podspec.Init && (!i.exited() || i.ExitCode != 0) {
			s.t.Fatalf("%s started before %s had succeeded", c.Name, earlier.Name)
		}
	}
	i := s.find(st.ID)
	i.State, i.StartedAt = engine.Running, s.now
}

// converge makes moves until there are none. Init containers succeed.
func (s *simulation) converge() {
	for range 200 {
		for c := range podspec.Containers(s.Pod) {
			if i := s.latest(c.Name); c.Role == podspec.Init && i.running() {
				s.end(i, 0)
			}
		}
		moves := s.moves()
		if len(moves) == 0 {
			return
		}
		moves[len(moves)-1]()
	}
	s.t.Fatalf("the pod does not settle: %+v", decide(s.world, s.now))
}

// checkStatus shows that a status is stable, and that it alone tells a later agent what has run.
func (s *simulation) checkStatus() {
	s.Pod.Status = s.status(s.now)
	if again := s.status(s.now); !equality.Semantic.DeepEqual(again, s.Pod.Status) {
		s.t.Fatalf("a second pass changed the status:\n%s", cmp.Diff(s.Pod.Status, again))
	}
	if podinfo.Ended(s.Pod) && s.anyRunning() {
		s.t.Fatalf("the pod is %s while a container runs", s.Pod.Status.Phase)
	}
	recalled := recall(s.Pod)
	for c := range podspec.Containers(s.Pod) {
		if i := s.latest(c.Name); i != nil {
			if r := recalled[i.ID]; r == nil || r.Attempt != i.Attempt || r.State != i.State || r.ExitCode != i.ExitCode {
				s.t.Fatalf("%+v is recalled as %+v", i, r)
			}
		}
	}
}

func TestPodsConvergeWhateverBefallsThem(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var inits []string
		for n, sidecar := range rapid.SliceOfN(rapid.Bool(), 0, 3).Draw(t, "sidecars") {
			inits = append(inits, fmt.Sprintf("{name: init%d-, restartPolicy: %s}", n, map[bool]string{true: "Always", false: "null"}[sidecar]))
		}
		s := &simulation{t: t, now: epoch, runs: map[string]int{}}
		s.Pod = podOf(fmt.Sprintf("restartPolicy: %s, initContainers: [%s], containers: [{name: a}, {name: b}]",
			rapid.SampledFrom([]string{"Always", "OnFailure", "Never"}).Draw(t, "policy"), strings.Join(inits, ",")))

		for range rapid.IntRange(0, 80).Draw(t, "steps") {
			moves := s.moves()
			if accident := rapid.IntRange(0, 9).Draw(t, "accident"); accident < 7 && len(moves) > 0 {
				moves[rapid.IntRange(0, len(moves)-1).Draw(t, "move")]()
			} else if len(s.Instances) > 0 {
				if i := s.Instances[rapid.IntRange(0, len(s.Instances)-1).Draw(t, "victim")]; accident == 9 {
					s.vanish(i)
				} else if i.running() {
					s.end(i, int32(accident%2))
				}
			}
			s.checkStatus()
		}

		s.converge()
		s.checkStatus()
		for c := range podspec.Containers(s.Pod) {
			if i := s.latest(c.Name); !podinfo.Ended(s.Pod) && c.Role != podspec.Init && (i == nil || i.exited() && s.restarts(c, i) || i.running() && !s.inSandbox(i)) {
				t.Fatalf("%s should run, and is %+v", c.Name, i)
			}
		}
		s.StopBy, s.Purge = s.now, true
		if s.converge(); !s.Purged {
			t.Fatal("the deleted pod left something behind")
		}
	})
}
