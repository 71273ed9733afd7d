package cronjob

import (
	"slices"
	"time"
	_ "time/tzdata" // Small hosts have no zone files.

	"github.com/robfig/cron/v3"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/job"
)

const (
	// longestSleep bounds how late we notice that the wall clock has jumped, which timers do not follow.
	longestSleep = time.Minute
	// A clock that goes back by less than correction repeats no run. One that goes back by more was wrong
	// before, and waiting for it to catch up would stop the schedule.
	correction = 3 * time.Hour
)

// A plan is the next move. Start, unless zero, is the time of the run to start, after deleting Replace.
type plan struct {
	Start, LastStart time.Time
	Replace, Expired []*batchv1.Job
	Skipped          skip
	RecheckIn        time.Duration
}

// A skip is a run that is due and not started, with the reason and the words of its Event.
type skip struct {
	Due         time.Time
	Reason, Why string
}

func decide(cj *batchv1.CronJob, jobs []*batchv1.Job, now time.Time) (plan, error) {
	jobs = slices.SortedFunc(slices.Values(jobs), control.OldestFirst)
	p := plan{
		LastStart: lastStart(cj, jobs, now),
		Expired:   slices.Concat(beyond(cj.Spec.SuccessfulJobsHistoryLimit, jobs, batchv1.JobComplete), beyond(cj.Spec.FailedJobsHistoryLimit, jobs, batchv1.JobFailed)),
	}
	if ptr.Deref(cj.Spec.Suspend, false) {
		return p, nil
	}
	text := cj.Spec.Schedule
	if zone := cj.Spec.TimeZone; zone != nil {
		text = "TZ=" + *zone + " " + text
	}
	schedule, err := cron.ParseStandard(text)
	if err != nil {
		return p, err
	}

	since := cj.CreationTimestamp.Time
	if !p.LastStart.IsZero() {
		since = p.LastStart
	}
	if since.After(now.Add(correction)) {
		since = now.Add(-2 * longestSleep)
	}
	// Of the runs that were missed, only the latest is made up for.
	due, next := around(schedule, since, now)
	if !next.IsZero() {
		p.RecheckIn = min(next.Sub(now), longestSleep)
	}
	if due.IsZero() {
		return p, nil
	}
	deadline := cj.Spec.StartingDeadlineSeconds
	switch active := slices.DeleteFunc(jobs, func(j *batchv1.Job) bool { return !isActive(j) }); {
	case deadline != nil && now.Unix()-due.Unix() > *deadline:
		p.Skipped = skip{due, "MissSchedule", "startingDeadlineSeconds has passed"}
	case cj.Spec.ConcurrencyPolicy == batchv1.ForbidConcurrent && len(active) > 0:
		p.Skipped = skip{due, "JobAlreadyActive", "job " + active[0].Name + " is still active, and concurrencyPolicy is Forbid"}
	case cj.Spec.ConcurrencyPolicy == batchv1.ReplaceConcurrent:
		p.Start, p.Replace = due, active
	default:
		p.Start = due
	}
	return p, nil
}

// around returns the last time of a schedule after since and not after now, and the time that follows now.
// Either is zero if there is none. Its cost does not grow with the number of runs missed.
func around(schedule cron.Schedule, since, now time.Time) (due, next time.Time) {
	if every, ok := schedule.(cron.ConstantDelaySchedule); ok {
		periods := max(now.Sub(since)/every.Delay, 0)
		if due = since.Add(periods * every.Delay); periods == 0 {
			return time.Time{}, due.Add(every.Delay)
		}
		return due, due.Add(every.Delay)
	}
	const furthest = 20 * 365 * 24 * time.Hour
	for back, from := time.Minute, now; due.IsZero() && from.After(since) && back < furthest; back *= 2 {
		if from = now.Add(-back); from.Before(since) {
			from = since
		}
		for t := schedule.Next(from); !t.IsZero() && !t.After(now); t = schedule.Next(t) {
			due = t
		}
	}
	return due, schedule.Next(now)
}

// lastStart also looks at the Jobs, since we may have been killed between creating one and saying so.
func lastStart(cj *batchv1.CronJob, jobs []*batchv1.Job, now time.Time) (last time.Time) {
	times := []time.Time{ptr.Deref(cj.Status.LastScheduleTime, metav1.Time{}).Time}
	for _, j := range jobs {
		if due, err := time.Parse(time.RFC3339, j.Annotations[batchv1.CronJobScheduledTimestampAnnotation]); err == nil {
			times = append(times, due)
		}
	}
	for _, t := range times {
		if t.After(last) && !t.After(now.Add(correction)) {
			last = t
		}
	}
	if last.IsZero() {
		return times[0]
	}
	return last
}

// isActive leaves out Jobs that were started by hand, to which the concurrency policy does not apply.
func isActive(j *batchv1.Job) bool {
	return job.Outcome(j) == nil && metav1.HasAnnotation(j.ObjectMeta, batchv1.CronJobScheduledTimestampAnnotation)
}

func beyond(limit *int32, jobs []*batchv1.Job, outcome batchv1.JobConditionType) []*batchv1.Job {
	ended := slices.DeleteFunc(slices.Clone(jobs), func(j *batchv1.Job) bool {
		c := job.Outcome(j)
		return c == nil || c.Type != outcome || j.DeletionTimestamp != nil
	})
	return ended[:max(len(ended)-int(ptr.Deref(limit, int32(len(ended)))), 0)]
}

func report(cj *batchv1.CronJob, jobs []*batchv1.Job, lastStart time.Time) {
	status := &cj.Status
	if status.Active = nil; !lastStart.IsZero() {
		status.LastScheduleTime = new(metav1.NewTime(lastStart))
	}
	for _, j := range slices.SortedFunc(slices.Values(jobs), control.OldestFirst) {
		if isActive(j) {
			status.Active = append(status.Active, corev1.ObjectReference{APIVersion: "batch/v1", Kind: "Job", Namespace: j.Namespace, Name: j.Name, UID: j.UID})
		}
		if done := j.Status.CompletionTime; done != nil && (status.LastSuccessfulTime == nil || status.LastSuccessfulTime.Before(done)) {
			status.LastSuccessfulTime = done.DeepCopy()
		}
	}
}
