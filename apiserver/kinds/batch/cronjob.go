package batch

import (
	"strings"
	"time"
	_ "time/tzdata" // Small hosts have no zone files.

	"github.com/robfig/cron/v3"
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// maxCronJobName leaves room in a label value for the suffix that names each Job.
const maxCronJobName = 52

var cronJobKind = registry.Kind[*batchv1.CronJob]{
	Resource:   "cronjobs",
	ShortNames: []string{"cj"},
	Categories: registry.InAll,
	Generation: true,
	Default: func(c *batchv1.CronJob) {
		registry.Default(&c.Spec.ConcurrencyPolicy, batchv1.AllowConcurrent)
		registry.DefaultPtr(&c.Spec.Suspend, false)
		registry.DefaultPtr(&c.Spec.SuccessfulJobsHistoryLimit, 3)
		registry.DefaultPtr(&c.Spec.FailedJobsHistoryLimit, 1)
		defaultJobTemplate(&c.Spec.JobTemplate.Spec)
	},
	Validate: validateCronJob,
	Row: func(c *batchv1.CronJob) table.Row {
		suspend, last := "False", ""
		if ptr.Deref(c.Spec.Suspend, false) {
			suspend = "True"
		}
		if c.Status.LastScheduleTime != nil {
			last = table.Since(c.Status.LastScheduleTime.Time)
		}
		job := &c.Spec.JobTemplate.Spec
		return append(table.Row{
			table.Name(c), table.Text("Schedule", c.Spec.Schedule), table.OrNone("Timezone", ptr.Deref(c.Spec.TimeZone, "")), table.Text("Suspend", suspend),
			table.Number("Active", len(c.Status.Active)), table.OrNone("Last Schedule", last), table.Age(c),
		}, podspec.WideCells(&job.Template, job.Selector)...)
	},
}

func validateCronJob(f check.Field, c *batchv1.CronJob) {
	f.At("metadata", "name").Want(len(c.Name) <= maxCronJobName, c.Name, "must be no more than 52 characters")
	f = f.At("spec")
	spec := &c.Spec
	f.At("schedule").Required(spec.Schedule, schedule)
	if spec.TimeZone != nil {
		f.At("timeZone").Is(*spec.TimeZone, timeZone)
	}
	f.At("concurrencyPolicy").Enum(spec.ConcurrencyPolicy, batchv1.AllowConcurrent, batchv1.ForbidConcurrent, batchv1.ReplaceConcurrent)
	f.At("startingDeadlineSeconds").AtLeast(spec.StartingDeadlineSeconds, 0)
	f.At("successfulJobsHistoryLimit").AtLeast(spec.SuccessfulJobsHistoryLimit, 0)
	f.At("failedJobsHistoryLimit").AtLeast(spec.FailedJobsHistoryLimit, 0)

	f, job := f.At("jobTemplate", "spec"), &spec.JobTemplate.Spec
	validateJobSpec(f, job)
	f.At("selector").Want(job.Selector == nil, job.Selector, "`selector` will be auto-generated")
	f.At("manualSelector").Want(!ptr.Deref(job.ManualSelector, false), true, "must be nil or false")
}

func schedule(text string) []string {
	// This comes first because the parser panics on a zone that no schedule follows.
	if strings.Contains(text, "TZ") {
		return []string{"cannot use TZ or CRON_TZ in schedule, use timeZone field instead"}
	}
	if _, err := cron.ParseStandard(text); err != nil {
		return []string{err.Error()}
	}
	return nil
}

func timeZone(name string) []string {
	if _, err := time.LoadLocation(name); err != nil || name == "" || strings.EqualFold(name, "Local") {
		return []string{"must name a zone of the tz database, such as Europe/Oslo"}
	}
	return nil
}
