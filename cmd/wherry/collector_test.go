package main

import (
	"runtime"
	"testing"
)

func TestTheHeapIsSampledOnlyOnRequest(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	for setting, want := range map[string]int{"": 0, "gctrace=0": 0, "gctrace=0,memprofilerate=4096": 4096} {
		t.Setenv("GODEBUG", setting)
		runtime.MemProfileRate = 4096
		if stopHeapProfile(); runtime.MemProfileRate != want {
			t.Errorf("with GODEBUG=%s the rate is %d", setting, runtime.MemProfileRate)
		}
	}
}
