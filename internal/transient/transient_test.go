package transient

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"
	"weak"
)

func TestAValueLastsWhileItIsUsedAndIsFreedAfterALull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		get := Func(time.Minute, func() *[64]byte { return new([64]byte) })
		for range 2 {
			first := weak.Make(get())
			for range 5 {
				time.Sleep(time.Minute - time.Second)
				if runtime.GC(); first.Value() != get() {
					t.Fatal("a value that is in use was replaced")
				}
			}
			time.Sleep(time.Minute)
			synctest.Wait()
			if runtime.GC(); first.Value() != nil {
				t.Fatal("the value is still held after a lull")
			}
		}
	})
}
