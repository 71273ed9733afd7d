package lab_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"wherry.dev/wherry/test/lab"
)

func TestHostLivesDiesAndKeepsItsDisk(t *testing.T) {
	if err := lab.Check(); err != nil {
		t.Skip(err)
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	// Not t.TempDir: Docker's sockets need short paths.
	dir, err := os.MkdirTemp(os.Getenv("LAB_DIR"), "lab")
	must(err)
	l, err := lab.Up(ctx, dir, 1)
	must(err)
	defer func() { must(l.Down()) }()
	host := l.Hosts[0]

	must(os.WriteFile(host.VarLib("index.html"), []byte("kept"), 0o644))
	server, err := host.Start(ctx, "busybox", "httpd", "-f", "-p", "80", "-h", "/var/lib")
	must(err)
	client := http.Client{Timeout: time.Second, Transport: &http.Transport{DialContext: l.Switch.DialContext, DisableKeepAlives: true}}
	answers := func() bool {
		response, err := client.Get("http://" + host.Addr().String())
		if err != nil {
			return false
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		return string(body) == "kept"
	}
	awaitAnswer := func() {
		t.Helper()
		for !answers() {
			must(ctx.Err())
			time.Sleep(20 * time.Millisecond)
		}
	}
	awaitAnswer()
	must(host.Cut(ctx))
	if answers() {
		t.Error("the host answers with its cable cut")
	}
	must(host.Mend(ctx))
	awaitAnswer()

	shell, err := host.Start(ctx, "sh", "-c", `trap 'exit 7' INT; echo waiting; while sleep 0.1; do :; done`)
	must(err)
	must(shell.WaitForOutput(ctx, "waiting"))
	must(shell.Signal(syscall.SIGINT))
	var exit *exec.ExitError
	if err := shell.Wait(ctx); !errors.As(err, &exit) || exit.ExitCode() != 7 {
		t.Errorf("the interrupted shell ended with %v, want status 7", err)
	}

	must(host.PowerOff(ctx))
	if err := server.Wait(ctx); !errors.As(err, &exit) {
		t.Errorf("after the power cut the server ended with %v, want it killed", err)
	}
	must(host.PowerOn(ctx))
	if got, err := host.Run(ctx, "cat", "/var/lib/index.html"); got != "kept" {
		t.Errorf("after the power cut the file holds %q, %v", got, err)
	}
}
