package cronjob

import (
	"cmp"
	"testing"
	"time"

	"github.com/robfig/cron/v3"
	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/lru"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controllers/internal/podtest"
)

func TestWhichRunIsDue(t *testing.T) {
	const never, year = time.Duration(-1), 365 * 24 * time.Hour
	noon := podtest.Epoch
	for _, test := range []struct {
		name, spec, skipped string
		// These count back from noon. It is half a minute past.
		last, want time.Duration
		running    bool
		replaced   int
	}{
		{name: "on time", last: time.Hour},
		{name: "already run", want: never},
		{name: "years were missed", last: 5 * year},
		{name: "too late", spec: "startingDeadlineSeconds: 10", last: time.Hour, want: never, skipped: "MissSchedule"},
		{name: "suspended", spec: "suspend: true", last: time.Hour, want: never},
		{name: "forbidden", spec: "concurrencyPolicy: Forbid", last: time.Hour, running: true, want: never, skipped: "JobAlreadyActive"},
		{name: "replacing", spec: "concurrencyPolicy: Replace", last: time.Hour, running: true, replaced: 1},
		{name: "side by side", last: time.Hour, running: true},
		{name: "a zone on the half hour", spec: "timeZone: Asia/Kolkata", last: time.Hour, want: 30 * time.Minute},
		{name: "the clock went back a little", last: -time.Hour, want: never},
		{name: "the clock was a year ahead", last: -year},
	} {
		cj := podtest.Parse[batchv1.CronJob]("spec: {schedule: '0 * * * *', %s}", test.spec)
		cj.Spec.TimeZone, cj.Status.LastScheduleTime = cmp.Or(cj.Spec.TimeZone, new("UTC")), new(metav1.NewTime(noon.Add(-test.last)))
		var jobs []*batchv1.Job
		if test.running {
			jobs = append(jobs, newJob(cj, noon.Add(-test.last)))
		}
		var want time.Time
		if test.want != never {
			want = noon.Add(-test.want)
		}
		if p, err := decide(cj, jobs, noon.Add(30*time.Second)); err != nil || !p.Start.Equal(want) || len(p.Replace) != test.replaced || p.Skipped.Reason != test.skipped {
			t.Errorf("%s: got %+v and %v, want a start at %v", test.name, p, err, want)
		}
	}
}

func TestASkippedRunHasOneEvent(t *testing.T) {
	events := record.NewFakeRecorder(10)
	r := &reconciler{events: events, announced: lru.New(10)}
	for _, due := range []time.Time{{}, podtest.Epoch, podtest.Epoch, podtest.Epoch.Add(time.Hour)} {
		r.announce(&batchv1.CronJob{}, skip{Due: due})
	}
	if n := len(events.Events); n != 2 {
		t.Errorf("two skipped runs had %d Events", n)
	}
}

func TestAJobThatTheStatusMissedIsNotStartedAgain(t *testing.T) {
	cj := podtest.Parse[batchv1.CronJob]("spec: {schedule: '* * * * *', concurrencyPolicy: Replace}")
	p, err := decide(cj, []*batchv1.Job{newJob(cj, podtest.Epoch)}, podtest.Epoch.Add(time.Second))
	if err != nil || !p.Start.IsZero() || !p.LastStart.Equal(podtest.Epoch) {
		t.Errorf("got %+v and %v, want only the status mended", p, err)
	}
}

func TestSearchAgreesWithWalkingTheSchedule(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		schedule, err := cron.ParseStandard(rapid.SampledFrom([]string{
			"*/7 * * * *", "* 3 * * 1", "0 0 30 2 *", "@weekly", "@every 90m", "TZ=Europe/Berlin 30 2 * * *",
		}).Draw(t, "schedule"))
		if err != nil {
			t.Fatal(err)
		}
		now := podtest.Epoch.Add(time.Duration(rapid.IntRange(0, 40*24*3600).Draw(t, "seconds")) * time.Second)
		var want time.Time
		for at := schedule.Next(podtest.Epoch); !at.IsZero() && !at.After(now); at = schedule.Next(at) {
			want = at
		}
		if due, _ := around(schedule, podtest.Epoch, now); !due.Equal(want) {
			t.Fatalf("got %v, want %v", due, want)
		}
	})
}
