package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"wherry.dev/wherry/test/lab"
)

// use is what people do on their first day. Each step makes the server build something that an idle one never does.
const use = `
unset KUBECONFIG
mkdir -p /run/chart/templates; cp -r config/crd /run/chart/crds
printf 'apiVersion: v2\nname: chart\nversion: 1.0.0\n' >/run/chart/Chart.yaml
kubectl create configmap chart --dry-run=client -o yaml >/run/chart/templates/map.yaml
helm install chart /run/chart
kubectl create deployment applied --image "$0" --dry-run=client -o yaml -- sleep 100000 | kubectl apply -f -
kubectl rollout status deployment applied
kubectl explain pod.spec; kubectl explain machinepool.spec
kubectl get machines,machinepools,jointokens`

// footprints are Wherry's idle memory in the states that upstream is not measured in.
type footprints struct{ used, agent memory }

func measureFootprints(ctx context.Context, binary string) (f footprints, err error) {
	dir, err := os.MkdirTemp("", "wherry-bench-")
	if err != nil {
		return f, err
	}
	l, err := lab.Up(ctx, dir, 2)
	if err != nil {
		return f, err
	}
	defer func() { err = errors.Join(err, l.Down()) }()
	server, node, system := l.Hosts[0], l.Hosts[1], wherrySystem(binary)
	s := &session{host: server}
	if _, err := s.connect(ctx, system); err != nil {
		return f, err
	}
	if _, err := server.Run(ctx, "sh", "-ec", use, lab.Image); err != nil {
		return f, err
	}
	if f.used, err = settled(ctx, server, system); err != nil {
		return f, err
	}

	// With one file, the two hosts would share its pages and each be charged half.
	own := filepath.Join("/var/lib/home", filepath.Base(binary))
	token, err := server.Run(ctx, binary, "token", "create")
	if _, copyErr := node.Run(ctx, "cp", binary, own); errors.Join(err, copyErr) != nil {
		return f, errors.Join(err, copyErr)
	}
	agent, err := node.Start(ctx, own, "join", server.Addr().String(), "--token", token)
	if err == nil {
		err = agent.WaitForOutput(ctx, "Wherry is ready")
	}
	if err == nil {
		_, err = server.Run(ctx, "env", "-u", "KUBECONFIG", "kubectl", "run", "there", "--image", lab.Image,
			fmt.Sprintf(`--overrides={"spec": {"nodeName": %q}}`, node.Name()), "--", "sleep", "100000")
	}
	if err == nil {
		_, err = server.Run(ctx, "env", "-u", "KUBECONFIG", "kubectl", "wait", "--for=condition=Ready", "pod/there")
	}
	if err == nil {
		f.agent, err = settled(ctx, node, system)
	}
	return f, err
}

func settled(ctx context.Context, host *lab.Host, s system) (memory, error) {
	if err := sleep(ctx, idleWindow); err != nil {
		return memory{}, err
	}
	now, err := survey(host, s.programs)
	return now.memory, err
}
