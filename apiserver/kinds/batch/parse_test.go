package batch

import (
	"strings"
	"testing"
)

func TestIndexListsAreCounted(t *testing.T) {
	const invalid = -1
	for list, want := range map[string]int32{"0": 1, "0,2-4,9": 5, "10": invalid, "2,1": invalid, "1-1": invalid, "1-2,2": invalid, "1-2-3": invalid, "+1": invalid, "": invalid} {
		if got, err := countIndexes(list, 10); (err != nil) != (want == invalid) || (err == nil && got != want) {
			t.Errorf("%q: got %d, %v, want %d", list, got, err, want)
		}
	}
}

func FuzzIndexListsStayWithinTheLimit(f *testing.F) {
	f.Add("0,2-4", int32(5))
	f.Add("0-2147483646", int32(2147483647))
	f.Fuzz(func(t *testing.T, list string, limit int32) {
		if count, err := countIndexes(list, limit); err == nil && (count < 1 || count > limit) {
			t.Errorf("%q has %d indexes below %d", list, count, limit)
		}
	})
}

func FuzzSchedulesWithAZoneAreRefused(f *testing.F) {
	for _, seed := range []string{"*/5 * * * *", "@every 1m", "TZ=", "CRON_TZ=UTC * * * * *"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if problems := schedule(text); len(problems) == 0 && strings.Contains(text, "TZ=") {
			t.Errorf("%q was accepted", text)
		}
	})
}
