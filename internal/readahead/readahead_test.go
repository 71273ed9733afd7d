package readahead

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// arrived answers with a body that is all there already.
type arrived struct{ *strings.Reader }

func (a arrived) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{Body: io.NopCloser(a.Reader)}, nil
}

func TestOnlyWatchesOfWholeResourcesReadAhead(t *testing.T) {
	for query, unread := range map[string]int{"watch=true": 0, "watch=true&fieldSelector=a": 4, "limit=1": 4} {
		source := arrived{strings.NewReader("event")}
		response, err := Wrap(source).RoundTrip(httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/?"+query, nil))
		if err != nil {
			t.Fatal(err)
		}
		_, err = response.Body.Read(make([]byte, 1))
		if response.Body.Close(); err != nil || source.Len() != unread {
			t.Errorf("with %s, %d bytes are unread, want %d; error %v", query, source.Len(), unread, err)
		}
	}
}
