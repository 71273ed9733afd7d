package sandbox

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestProgramIdlesUntilTerminated(t *testing.T) {
	for goarch, emulator := range map[string]string{"amd64": "qemu-x86_64-static", "arm64": "qemu-aarch64-static"} {
		t.Run(goarch, func(t *testing.T) {
			program, err := Program(goarch)
			if err != nil {
				t.Fatal(err)
			}
			path := filepath.Join(t.TempDir(), "idle")
			if err := os.WriteFile(path, program, 0o755); err != nil {
				t.Fatal(err)
			}
			cmd := exec.CommandContext(t.Context(), path)
			if goarch != runtime.GOARCH {
				if _, err := exec.LookPath(emulator); err != nil {
					t.Skipf("running a program for %s needs %s, from qemu-user-static", goarch, emulator)
				}
				cmd = exec.CommandContext(t.Context(), emulator, path)
			}
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			await := func(what string, lines ...string) {
				t.Helper()
				for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(5 * time.Millisecond) {
					status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
					if has(string(status), lines) {
						return
					} else if time.Now().After(deadline) {
						t.Fatalf("it is not %s:\n%s", what, status)
					}
				}
			}
			await("asleep and ignoring SIGCHLD", "State:\tS", "SigIgn:SIGCHLD")
			_ = cmd.Process.Signal(syscall.SIGSTOP)
			await("stopped", "State:\tT")
			_ = cmd.Process.Signal(syscall.SIGCONT)
			await("asleep again", "State:\tS")
			_ = cmd.Process.Signal(syscall.SIGTERM)
			if err := cmd.Wait(); err != nil {
				t.Errorf("after SIGTERM: %v, want status 0", err)
			}
		})
	}
}

func has(status string, lines []string) bool {
	var ignored uint64
	_, mask, _ := strings.Cut(status, "SigIgn:\t")
	if _, err := fmt.Sscanf(mask, "%x", &ignored); err == nil && ignored&(1<<(sigCHLD-1)) != 0 {
		status += "SigIgn:SIGCHLD"
	}
	for _, line := range lines {
		if !strings.Contains(status, line) {
			return false
		}
	}
	return true
}

func TestOtherArchitecturesAreRefusedByName(t *testing.T) {
	if _, err := RootFS("mips"); err == nil || !strings.Contains(err.Error(), "mips") {
		t.Errorf("got %v, want an error that names mips", err)
	}
}
