// Package readahead spares a server the acknowledgements of busy watches.
package readahead

import (
	"bufio"
	"io"
	"net/http"

	"wherry.dev/wherry/internal/cluster"
)

const bufferBytes = 32 << 10

// Wrap makes watches of whole resources read all that has arrived at once. client-go reads one event at a time, and
// HTTP/2 tells the server of every 4 KiB that was read, which a server with many nodes then has to read in turn.
func Wrap(next http.RoundTripper) http.RoundTripper { return transport{next} }

type transport struct{ http.RoundTripper }

// WrappedRoundTripper lets client-go reach the connections.
func (t transport) WrappedRoundTripper() http.RoundTripper { return t.RoundTripper }

func (t transport) RoundTrip(r *http.Request) (*http.Response, error) {
	response, err := t.RoundTripper.RoundTrip(r)
	if err == nil && cluster.AsksToWatch(r.URL) && !r.URL.Query().Has("fieldSelector") {
		response.Body = body{bufio.NewReaderSize(response.Body, bufferBytes), response.Body}
	}
	return response, err
}

type body struct {
	io.Reader
	io.Closer
}
