package main

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

func TestResetRemovesOnlyItsOwnClustersContext(t *testing.T) {
	file := kubeconfigFile{path: filepath.Join(t.TempDir(), "config"), uid: -1, gid: -1}
	if _, err := file.add(&rest.Config{CAData: []byte("ours")}); err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		ca       string
		contexts int
	}{{"another's", 1}, {"ours", 0}} {
		err := removeContext(file.path, []byte(step.ca))
		got, loadErr := clientcmd.LoadFromFile(file.path)
		if err := errors.Join(err, loadErr); err != nil || len(got.Contexts) != step.contexts || len(got.AuthInfos) != step.contexts {
			t.Errorf("after removing %s: %+v, %v", step.ca, got, err)
		}
	}
}

func TestVolumesOnAnotherDiskGoOnlyWhenAsked(t *testing.T) {
	data, disk := t.TempDir(), t.TempDir()
	precious := filepath.Join(disk, "pvc-1")
	if err := errors.Join(
		os.Mkdir(filepath.Join(data, "agent"), 0o700), os.Symlink(disk, filepath.Join(data, "agent", "volumes")),
		os.WriteFile(precious, nil, 0o600), os.WriteFile(filepath.Join(data, formatFile), nil, 0o600), os.WriteFile(filepath.Join(data, "server.json"), nil, 0o600),
	); err != nil {
		t.Fatal(err)
	}
	if err := clearDataDir(data, true); err != nil || !exists(precious) || exists(filepath.Join(data, "server.json")) {
		t.Errorf("keeping volumes: %v; the volume exists: %t", err, exists(precious))
	}
	err := clearDataDir(data, false)
	if left, _ := os.ReadDir(data); err != nil || exists(precious) || len(left) > 0 {
		t.Errorf("removing volumes: %v; the volume exists: %t; left: %v", err, exists(precious), left)
	}
}
