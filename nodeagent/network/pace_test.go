package network

import (
	"slices"
	"testing"
	"time"
)

func TestOnlyAStreamOfPassesRests(t *testing.T) {
	const ms = time.Millisecond
	for pass, want := range map[time.Duration][]time.Duration{
		5 * ms:      {0, 0, 0, 0, 0, 20 * ms, 20 * ms},
		time.Second: {0, 0, 0, 0, longestRest, longestRest, longestRest},
	} {
		var pace pacer
		now := time.Now()
		for _, when := range []string{"at first", "after a lull"} {
			var rests []time.Duration
			for range want {
				rest := pace.restAfter(now, now.Add(pass))
				rests, now = append(rests, rest), now.Add(pass+rest)
			}
			if !slices.Equal(rests, want) {
				t.Errorf("%s, passes of %v were followed by rests of %v, want %v", when, pass, rests, want)
			}
			now = now.Add(restCredit)
		}
	}
}
