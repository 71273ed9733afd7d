package cluster

import (
	"net/url"
	"testing"
)

func TestAWatchIsToldByItsOwnParameter(t *testing.T) {
	for query, want := range map[string]bool{
		"watch=true": true, "limit=1&watch=1": true,
		"": false, "watch=false": false, "watch=0": false, "labelSelector=watch=true": false,
	} {
		if got := AsksToWatch(&url.URL{RawQuery: query}); got != want {
			t.Errorf("?%s: got %t", query, got)
		}
	}
}
