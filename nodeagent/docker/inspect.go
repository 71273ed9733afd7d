package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
)

const idleTimeout = 30 * time.Second

// An inspection is the part of Docker's record of a container that we use.
type inspection struct {
	ID, Created, LogPath string
	SizeRw               int64
	State                container.State
	Config               struct {
		Labels map[string]string
		Tty    bool
	}
}

func (e *Engine) newTransport() *http.Transport {
	return &http.Transport{
		DialContext:     func(ctx context.Context, _, _ string) (net.Conn, error) { return e.api().Dialer()(ctx) },
		IdleConnTimeout: idleTimeout, DisableCompression: true,
	}
}

// inspect makes its own request, since the client library rejects a whole record over one exposed port that it cannot
// parse. Older Dockers copy those from the image as they are, and an image may expose a range such as 8000-8010/tcp.
func (e *Engine) inspect(ctx context.Context, id string, query url.Values) (got inspection, _ error) {
	location := url.URL{
		Scheme: "http", Host: client.DummyHost, RawQuery: query.Encode(),
		Path: "/v" + e.api().ClientVersion() + "/containers/" + id + "/json",
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return got, err
	}
	reply, err := e.transport.RoundTrip(request)
	if err != nil {
		return got, fmt.Errorf("reaching Docker: %w", err)
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return got, refusalOf(reply)
	}
	if err := json.NewDecoder(reply.Body).Decode(&got); err != nil {
		return got, fmt.Errorf("reading Docker's reply: %w", err)
	}
	return got, nil
}

func refusalOf(reply *http.Response) error {
	var body struct{ Message string }
	_ = json.NewDecoder(reply.Body).Decode(&body) // The status stands in for a message that is not JSON.
	message := cmp.Or(body.Message, "Docker answered "+reply.Status)
	if reply.StatusCode == http.StatusNotFound {
		return plain(cerrdefs.ErrNotFound.WithMessage(message))
	}
	return errors.New(message)
}
