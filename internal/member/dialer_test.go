package member

import (
	"context"
	"testing"
)

func TestANodeLeavesOnlyAServerThatIsInTrouble(t *testing.T) {
	const ready, refusing, silent = "ready", "refusing", "silent"
	for name, tc := range map[string]struct{ present, other, want string }{
		"both ready": {ready, ready, "present"},
		"stopped":    {refusing, ready, "other"},
		"dead":       {silent, ready, "other"},
		"none ready": {silent, refusing, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			states := map[string]string{"present": tc.present, "other": tc.other}
			d := newDialer("present", nil, func(ctx context.Context, address string) bool {
				if states[address] == silent {
					<-ctx.Done()
				}
				return states[address] == ready
			})
			if got := d.choose(t.Context(), []string{"other", "present"}); got != tc.want {
				t.Errorf("it chose %q, want %q", got, tc.want)
			}
		})
	}
}
