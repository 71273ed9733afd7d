package nodeagent

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/client-go/rest"

	"wherry.dev/wherry/nodeagent/network"
	"wherry.dev/wherry/nodeagent/podspec"
)

// The contents of the agent's folder, beside the volumes of claims.
const (
	podsDir      = "pods"
	seccompDir   = "seccomp"
	imagesFile   = "images.json"
	identityFile = "id"
)

// prepareDataDir returns the folder's path as the kernel's table of mounts spells it.
func prepareDataDir(dir string) (string, error) {
	if err := os.MkdirAll(filepath.Join(dir, podsDir), 0o700); err != nil {
		return "", err
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

// identity returns the mark on this node's containers. It derives from the cluster's CA, so that a cluster which is
// restored from a backup knows its containers. It is stored, so that it outlives that CA.
func identity(dir string, config *rest.Config, node string) (string, error) {
	const length = 16
	path := filepath.Join(dir, identityFile)
	switch stored, err := os.ReadFile(path); {
	case len(stored) == 2*length:
		return string(stored), nil
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return "", err
	}
	config = rest.CopyConfig(config)
	if err := rest.LoadTLSFiles(config); err != nil {
		return "", err
	}
	id := fmt.Sprintf("%.*x", length, sha256.Sum256(slices.Concat(config.CAData, []byte(node))))
	return id, os.WriteFile(path, []byte(id), 0o600)
}

// networkPatience is how long the network may take to come up before the node is reported as not Ready for it.
const networkPatience = 3 * time.Second

// reportNetwork passes the network's state to the Node. It is given a moment first: that saves a new node two writes,
// and keeps a restart of the agent from turning a working node, and with it every pod, unready.
func (a *agent) reportNetwork(ctx context.Context) {
	patience := time.After(networkPatience)
	for {
		changed, err := a.network.Status()
		if err == nil {
			patience = nil
		}
		if patience == nil {
			a.node.SetProblem("network", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-patience:
			patience = nil
		}
	}
}

func hostResolver(hostNetwork bool) (podspec.Resolver, error) {
	host, err := network.HostResolver(hostNetwork)
	r := podspec.Resolver{Searches: host.Searches, Options: host.Options}
	for _, addr := range host.Nameservers {
		r.Nameservers = append(r.Nameservers, addr.String())
	}
	return r, err
}
