package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// shopChart has what a typical chart has. Its database appends its version to a file on its volume.
const shopChart = `
{{- define "pod" }}
    metadata: {labels: {app: {{ .app }}}}
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: {{ .restart | default "Always" }}
      containers:
      - name: main
        image: busybox:lab
        command: [sh, -c, {{ .script | quote }}]
        resources: {requests: {cpu: 10m}}
{{- end }}
{{- $serve := printf "trap exit TERM; echo %s; sleep 3600 & wait" .Values.version }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  minReadySeconds: 2
  selector: {matchLabels: {app: db}}
  volumeClaimTemplates:
  - metadata: {name: data}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  template: {{ template "pod" dict "app" "db" "script" (printf "echo %s >>/data/versions; %s" .Values.version $serve) }}
        volumeMounts: [{name: data, mountPath: /data}]
        securityContext: {runAsUser: 1000}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template: {{ template "pod" dict "app" "agent" "script" $serve }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template: {{ template "pod" dict "app" "web" "script" $serve }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web}
spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, minReplicas: 2, maxReplicas: 2}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: migrate
  annotations: {helm.sh/hook: "pre-install,pre-upgrade", helm.sh/hook-delete-policy: hook-succeeded}
spec:
  template: {{ template "pod" dict "app" "migrate" "script" "true" "restart" "Never" }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report}
spec:
  schedule: "@every 5s"
  timeZone: Pacific/Auckland
  jobTemplate:
    spec:
      template: {{ include "report" . | nindent 4 }}
{{- define "report" }}{{ template "pod" dict "app" "report" "script" "true" "restart" "Never" }}{{ end }}
`

func TestChartSurvivesAKillInMidRollout(t *testing.T) {
	t.Parallel()
	chart, err := os.MkdirTemp(scratch, "chart-")
	must(t, errors.Join(err,
		os.Mkdir(filepath.Join(chart, "templates"), 0o755),
		os.WriteFile(filepath.Join(chart, "Chart.yaml"), []byte("{apiVersion: v2, name: shop, version: 1.0.0}"), 0o644),
		os.WriteFile(filepath.Join(chart, "templates", "all.yaml"), []byte(shopChart), 0o644)))
	c := ownHost(t)
	c.up(t)
	n := c.namespace(t)
	helm := func(args ...string) {
		t.Helper()
		c.run(t, append([]string{"env", "-u", "KUBECONFIG", "helm", "--namespace", n.name, "--timeout", patience.String()}, args...)...)
	}
	helm("install", "shop", chart, "--set", "version=v1", "--wait")
	n.kubectl("wait", "pdb/web", "--for=condition=DisruptionAllowed", "--timeout=1m")
	n.kubectl("wait", "cronjob/report", "--for=jsonpath={.status.lastSuccessfulTime}", "--timeout=1m")

	helm("upgrade", "shop", chart, "--set", "version=v2")
	must(t, c.process.Signal(syscall.SIGKILL))
	_ = c.process.Wait(t.Context()) // It reports the signal.
	c.up(t)
	awaitLog := func(workload, version string) {
		eventually(t, workload+" runs "+version, func() error {
			got, err := n.tryKubectl("", "logs", workload)
			return expect(got, version, err)
		})
	}
	for _, workload := range []string{"statefulset/db", "daemonset/agent", "deployment/web"} {
		n.kubectl("rollout", "status", workload)
		awaitLog(workload, "v2")
	}
	for _, pod := range []string{"db-0", "db-1"} {
		must(t, expect(n.kubectl("exec", pod, "--", "cat", "/data/versions"), "v1\nv2", nil))
	}
	n.kubectl("rollout", "undo", "daemonset/agent")
	n.kubectl("rollout", "status", "daemonset/agent")
	awaitLog("daemonset/agent", "v1")

	folder := n.kubectl("get", "pv", n.kubectl("get", "pvc/data-db-0", "-o", "jsonpath={.spec.volumeName}"), "-o", "jsonpath={.spec.local.path}")
	helm("uninstall", "shop", "--wait")
	eventually(t, "the pods are gone", func() error {
		got, err := n.tryKubectl("", "get", "pods,jobs,replicasets,controllerrevisions", "-o", "name")
		return expect(got, "", err)
	})
	must(t, expect(c.run(t, "cat", folder+"/versions"), "v1\nv2", nil))

	n.kubectl("delete", "pvc", "--all")
	eventually(t, "the volumes are gone", func() error {
		got, err := n.tryKubectl("", "get", "pv", "-o", "name")
		return expect(got, "", err)
	})
	aside := c.run(t, "sh", "-c", `cat "$0"/deleted/until-*_data-db-0_*/versions`, filepath.Dir(folder))
	must(t, expect(aside, "v1\nv2", nil))
}

func TestBusyPodIsScaledOut(t *testing.T) {
	t.Parallel()
	n := shared(t)
	n.apply(`
apiVersion: apps/v1
kind: Deployment
metadata: {name: busy}
spec:
  selector: {matchLabels: {app: busy}}
  template:
    metadata: {labels: {app: busy}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - {name: main, image: "busybox:lab", command: [sh, -c, "while :; do :; done"], resources: {limits: {cpu: 30m}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: busy}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: busy}
  maxReplicas: 2
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 20}}}]`)
	eventually(t, "a second pod is wanted", func() error {
		got, err := n.tryKubectl("", "get", "hpa/busy", "-o", "jsonpath={.status.desiredReplicas} {.status.conditions}")
		if err == nil && !strings.HasPrefix(got, "2 ") {
			err = fmt.Errorf("its status is %s", got)
		}
		return err
	})
	must(t, expect(n.kubectl("get", "deployment/busy", "-o", "jsonpath={.spec.replicas}"), "2", nil))
}

// The controllers mark a silent node and its pods, and count on the agent to undo that when it is back.
func TestAgentCorrectsBeingTakenForLost(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t)
	n := c.namespace(t)
	n.kubectl("run", "web", "--image=busybox:lab", "--", "sleep", "600")
	node := "node/" + n.awaitPod("web", "is ready", isReady).Spec.NodeName
	for object, status := range map[string]string{node: "Unknown", "pod/web": "False"} {
		n.kubectl("patch", object, "--subresource=status", "-p", `{"status": {"conditions": [{"type": "Ready", "status": "`+status+`"}]}}`)
		n.kubectl("wait", object, "--for=condition=Ready", "--timeout=1m")
	}
	n.kubectl("drain", node, "--force", "--grace-period=1")
	must(t, expect(n.kubectl("get", "pods", "-o", "name"), "", nil))
}
