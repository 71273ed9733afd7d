package controlplane

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"wherry.dev/wherry/controlplane/backup"
	"wherry.dev/wherry/controlplane/roster"
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/datadir"
)

// The commands that look after a server talk to it over a socket in its data folder. Whoever can open that can
// read the keys anyway. The API would not do: a backup holds more than any role should grant, and is needed
// most when the API is down.
const (
	controlSocket = "control.sock"
	// errorTrailer says why a response is cut short.
	errorTrailer   = "Wherry-Error"
	controlTimeout = 30 * time.Second
)

// withSocketPath calls use with a name for the socket that is short enough, however long the folder's is.
func withSocketPath(dir string, use func(path string) error) error {
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer folder.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), controlSocket))
}

func (c *ControlPlane) listenForControl(ctx context.Context) error {
	var listener *net.UnixListener
	path := c.opts.Dir.Path(controlSocket)
	if err := errors.Join(os.RemoveAll(path), withSocketPath(c.opts.Dir.Path(), func(short string) (err error) {
		if listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: short}); err == nil {
			listener.SetUnlinkOnClose(false)
			err = os.Chmod(path, 0o600)
		}
		return err
	})); err != nil {
		return fmt.Errorf("making %s: %w", path, err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /backup", c.serveBackup)
	mux.HandleFunc("GET /servers", c.onceStarted(func(*http.Request) error { return nil }))
	mux.HandleFunc("DELETE /servers/{name}", c.onceStarted(func(r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), controlTimeout)
		defer cancel()
		return servers{c}.Remove(ctx, r.PathValue("name"))
	}))
	c.spawn(ctx, "control socket", func(ctx context.Context) error {
		defer os.Remove(path)
		server := &http.Server{Handler: mux, BaseContext: func(net.Listener) context.Context { return ctx }}
		context.AfterFunc(ctx, func() { _ = server.Close() })
		return server.Serve(listener)
	})
	return nil
}

func (c *ControlPlane) serveBackup(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Trailer", errorTrailer)
	source, err := c.source()
	if r.URL.Query().Has("volumes") {
		source.Volumes = c.opts.Dir.Path(datadir.VolumesFolder)
	}
	if err == nil {
		err = source.Write(r.Context(), w)
	}
	if err != nil {
		w.Header().Set(errorTrailer, url.QueryEscape(err.Error()))
	}
}

// A ServerList is a cluster's servers as one of them sees them.
type ServerList struct {
	Servers []roster.Server `json:"servers"`
	// Fragile says that there are two, and both are needed.
	Fragile bool `json:"fragile"`
	// Isolated says that this one is out of touch with most, so the list may be old.
	Isolated bool `json:"isolated"`
}

// onceStarted answers with the ServerList after an action.
func (c *ControlPlane) onceStarted(act func(*http.Request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		err := errors.New("this server is still starting, or waits for the others: see its log")
		select {
		case <-c.started:
			err = act(r)
		default:
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), probeTimeout)
		defer cancel()
		view, err := c.roster.Current(ctx)
		if err != nil {
			view = c.roster.View()
		}
		_ = json.NewEncoder(w).Encode(ServerList{Servers: view.Servers, Fragile: c.Fragile(), Isolated: err != nil}) // The client has gone.
	}
}

// Control is a client of the server that runs on a data folder.
type Control struct{ Dir string }

func (c Control) call(ctx context.Context, method, path string, use func(*http.Response) error) error {
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
		err = withSocketPath(c.Dir, func(path string) (err error) {
			conn, err = (&net.Dialer{}).DialContext(ctx, "unix", path)
			return err
		})
		return conn, err
	}}
	request, err := http.NewRequestWithContext(ctx, method, "http://wherry"+path, nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("no server answers in %s (%w): run this on a server while Wherry runs, as its user and with its --data-dir", c.Dir, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		message, err := io.ReadAll(response.Body)
		return errors.Join(errors.New(strings.TrimSpace(string(message))), err)
	}
	return use(response)
}

// Servers lists the cluster's servers.
func (c Control) Servers(ctx context.Context) (ServerList, error) {
	return c.servers(ctx, http.MethodGet, "/servers")
}

// Remove puts another server out of the cluster, and lists those that are left.
func (c Control) Remove(ctx context.Context, name string) (ServerList, error) {
	return c.servers(ctx, http.MethodDelete, "/servers/"+url.PathEscape(name))
}

func (c Control) servers(ctx context.Context, method, path string) (list ServerList, err error) {
	err = c.call(ctx, method, path, func(response *http.Response) error { return json.NewDecoder(response.Body).Decode(&list) })
	return list, err
}

// Save writes a backup to a file, and reads it back before that takes its name.
func (c Control) Save(ctx context.Context, path string, withVolumes bool) (manifest backup.Manifest, err error) {
	query := ""
	if withVolumes {
		query = "?volumes"
	}
	err = atomicfile.Stream(path, 0o600, func(file *os.File) error {
		var w io.Writer = file
		if datadir.SameDisk(file.Name(), c.Dir) {
			w = sparing{file, c.Dir}
		}
		if err := c.call(ctx, http.MethodGet, "/backup"+query, func(response *http.Response) error {
			_, err := io.Copy(w, response.Body)
			if cause, _ := url.QueryUnescape(response.Trailer.Get(errorTrailer)); cause != "" {
				return errors.New(cause)
			}
			return err
		}); err != nil {
			return err
		}
		if _, err = file.Seek(0, io.SeekStart); err == nil {
			manifest, err = backup.Verify(file)
		}
		return err
	})
	return manifest, err
}
