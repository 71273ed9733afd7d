package server

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"time"
)

// lingerTime is how long a caller has to close its side once the agent has said all.
const lingerTime = 5 * time.Second

// A caller ties a context and a hijacked connection together, which net/http ceases to do: when either ends, so
// does the other.
type caller struct {
	http.ResponseWriter
	ctx    context.Context
	cancel context.CancelFunc
	conn   net.Conn
}

func newCaller(w http.ResponseWriter, r *http.Request) *caller {
	ctx, cancel := context.WithCancel(r.Context())
	return &caller{ResponseWriter: w, ctx: ctx, cancel: cancel}
}

// hangUp lets the caller close first. Closing a socket with unread input resets it, which may cost the caller
// the end of its output.
func (c *caller) hangUp() {
	if c.conn != nil {
		select {
		case <-c.ctx.Done():
		case <-time.After(lingerTime):
		}
	}
	c.cancel()
}

func (c *caller) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(c.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	context.AfterFunc(c.ctx, func() { conn.Close() })
	c.conn = &watchedConn{conn, buffers.Reader, c.cancel}
	return c.conn, bufio.NewReadWriter(bufio.NewReader(c.conn), buffers.Writer), nil
}

type watchedConn struct {
	net.Conn
	buffered io.Reader
	cancel   context.CancelFunc
}

func (c *watchedConn) Read(p []byte) (int, error) {
	n, err := c.buffered.Read(p)
	if err != nil {
		c.cancel()
	}
	return n, err
}

// Close ends only the output. The rest follows when the caller's context ends.
func (c *watchedConn) Close() error {
	if secure, ok := c.Conn.(*tls.Conn); ok {
		return secure.CloseWrite()
	}
	return c.Conn.Close()
}
