package podlink

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestTheAddressThatHasRestedLongestIsGivenFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		at := func(last byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, last}) }
		// The range holds .2 to .6. The two addresses that come next in it are freed, the later one first.
		l := &Links{last: at(3), leases: map[string]lease{"a": {addr: at(4)}, "b": {addr: at(5)}}, freed: map[netip.Addr]time.Time{}}
		l.release("b")
		time.Sleep(time.Second)
		l.release("a")
		want := []netip.Addr{at(6), at(2), at(3), at(5), at(4)}
		var got []netip.Addr
		for i := range want {
			addr, err := l.reserve(fmt.Sprint(i), netip.PrefixFrom(at(0), 29))
			if err != nil {
				t.Fatal(err)
			}
			got = append(got, addr)
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
