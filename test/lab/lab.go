// Package lab drives hack/lab, which makes test hosts on one machine: each has its own network,
// processes, /run, /var/lib and Docker Engine, and no packet leaves their switch. It needs root.
package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

// Image is a BusyBox image that every host has.
const Image = "busybox:lab"

// Lab is a switch and the hosts on it.
type Lab struct {
	// Hosts are named host-1, host-2 and so on.
	Hosts []*Host
	// Switch is a client outside the cluster. It has no Docker and cannot be powered off.
	Switch *Host

	dir    string
	script string
}

// Check says why this machine cannot run a lab.
func Check() error {
	if os.Geteuid() != 0 {
		return errors.New("a lab needs root")
	}
	for _, program := range []string{"dockerd", "docker", "tini", "busybox", "ip", "iptables", "nsenter", "unshare", "setsid", "sysctl"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("a lab needs %s: install docker.io, tini, busybox-static, iproute2, iptables and procps", program)
		}
	}
	return nil
}

// Up boots hosts whose disks are in dir, which must be absent, empty or an earlier lab's; that lab is
// removed. The working directory must be inside the repository.
func Up(ctx context.Context, dir string, hosts int) (*Lab, error) {
	if err := Check(); err != nil {
		return nil, err
	}
	script, err := findScript()
	if err != nil {
		return nil, err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	l := &Lab{dir: dir, script: script}
	l.Switch = &Host{lab: l}
	for number := 1; number <= hosts; number++ {
		l.Hosts = append(l.Hosts, &Host{lab: l, number: number})
	}
	if err := l.do(ctx, "up", strconv.Itoa(hosts)); err != nil {
		return nil, errors.Join(err, l.Down())
	}
	return l, nil
}

// Down ends every process in the lab and removes its folder. It takes no context because it must also
// run after one has ended.
func (l *Lab) Down() error { return l.do(context.Background(), "down") }

func (l *Lab) do(ctx context.Context, args ...string) error {
	cmd := exec.CommandContext(ctx, l.script, args...)
	cmd.Env = append(os.Environ(), "LAB_DIR="+l.dir)
	_, err := output(cmd, "lab "+strings.Join(args, " "))
	return err
}

// output returns a command's standard output without the final newline. An error quotes standard error.
func output(cmd *exec.Cmd, what string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", what, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSuffix(stdout.String(), "\n"), err
}

func findScript() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; ; dir = filepath.Dir(dir) {
		script := filepath.Join(dir, "hack", "lab")
		if _, err := os.Stat(script); err == nil {
			return script, nil
		}
		if dir == filepath.Dir(dir) {
			return "", errors.New("hack/lab is not above the working directory: run this inside the repository")
		}
	}
}
