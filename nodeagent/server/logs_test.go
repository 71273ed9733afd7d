package server

import (
	"net/url"
	"testing"
	"time"
)

func TestBadLogOptionsAreRefused(t *testing.T) {
	for _, query := range []string{"tailLines=-1", "tailLines=x", "limitBytes=0", "sinceSeconds=0", "sinceTime=yesterday"} {
		values, _ := url.ParseQuery(query)
		if _, err := parseLogRequest(values, time.Now()); err == nil {
			t.Errorf("%s was accepted", query)
		}
	}
}

func FuzzLogOptions(f *testing.F) {
	f.Add("follow=true&tailLines=0&limitBytes=1&sinceSeconds=9223372036854775807")
	f.Add("sinceTime=0001-01-01T00:00:01Z")
	f.Fuzz(func(t *testing.T, query string) {
		values, _ := url.ParseQuery(query)
		r, err := parseLogRequest(values, time.Now())
		if err == nil && (r.limit < 1 || r.TailLines != nil && *r.TailLines < 0 || !r.Since.IsZero() && r.Since.Unix() <= 0) {
			t.Errorf("%s gave %+v", query, r)
		}
	})
}
