// Package netnstest gives tests network namespaces of their own, from which no packet can leave.
package netnstest

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"wherry.dev/wherry/internal/hostnet/netns"
)

const insideVariable = "WHERRY_TEST_IN_NAMESPACE"

// Isolate runs a top-level test again, in a process with new network and mount namespaces, and takes on
// its result. It returns true in that process; in the first, the test must return at once.
func Isolate(t *testing.T, programs ...string) bool {
	t.Helper()
	if os.Getenv(insideVariable) == t.Name() {
		Here.Run(t, "ip link set lo up")
		return true
	}
	for _, program := range append(programs, "ip") {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("this test needs the program %s", program)
		}
	}
	t.Parallel()
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.timeout=3m", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$")
	cmd.Env = append(os.Environ(), insideVariable+"="+t.Name())
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
	switch output, err := cmd.CombinedOutput(); {
	case errors.Is(err, syscall.EPERM):
		t.Skip("this test needs root, to make network namespaces")
	case err != nil:
		t.Fatalf("%v\n%s", err, output)
	case bytes.Contains(output, []byte("--- SKIP: "+t.Name()+" ")):
		t.Skipf("%s", output)
	default:
		t.Logf("%s", output)
	}
	return false
}

// Namespace is a network namespace. The zero value is the test's own.
type Namespace struct{ file *os.File }

// Here is the namespace of the isolated test.
var Here Namespace

// New makes a namespace that lasts until Close or the end of the test.
func New(t *testing.T) Namespace {
	t.Helper()
	var ns Namespace
	// Do takes its thread home afterwards, wherever it has gone.
	err := netns.Do(Here.Path(), func() (err error) {
		if err := syscall.Unshare(syscall.CLONE_NEWNET); err != nil {
			return err
		}
		ns.file, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	if err != nil {
		t.Fatalf("making a network namespace: %v", err)
	}
	t.Cleanup(ns.Close)
	return ns
}

// own is opened before any thread has left it.
var own, _ = os.Open("/proc/self/ns/net")

// Path names the namespace, to other processes too.
func (n Namespace) Path() string {
	file := n.file
	if file == nil {
		file = own
	}
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd())
}

// Close lets the namespace go. The kernel removes it, and its links, a little later.
func (n Namespace) Close() { _ = n.file.Close() }

// Do calls f in the namespace, and fails the test if it fails.
func (n Namespace) Do(t *testing.T, f func() error) {
	t.Helper()
	if err := netns.Do(n.Path(), f); err != nil {
		t.Fatal(err)
	}
}

// Run runs a shell script in the namespace and returns its output. The test fails if any command does.
func (n Namespace) Run(t *testing.T, script string) string {
	t.Helper()
	var output []byte
	n.Do(t, func() (err error) {
		if output, err = exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", script, err, output)
		}
		return nil
	})
	return strings.TrimSpace(string(output))
}
