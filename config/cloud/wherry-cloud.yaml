# Runs wherry-cloud in a pod. It needs an image with the program at /wherry-cloud and the usual CA certificates, and:
#   kubectl -n kube-system create secret generic wherry-cloud --from-file cloud.conf
# Whoever may create JoinTokens can add a server, so this account is as good as an administrator.
apiVersion: v1
kind: ServiceAccount
metadata: {name: wherry-cloud, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: wherry-cloud}
rules:
- {apiGroups: [wherry.dev], resources: ["*"], verbs: ["*"]}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [jointokens.wherry.dev, machines.wherry.dev, machinepools.wherry.dev]
  verbs: [get, create, patch]
- {apiGroups: [""], resources: [nodes, nodes/status], verbs: [get, list, watch, update, patch, delete]}
- {apiGroups: [""], resources: [services, services/status], verbs: [get, list, watch, update]}
- {apiGroups: [""], resources: [pods, persistentvolumes], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: wherry-cloud}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wherry-cloud}
subjects: [{kind: ServiceAccount, name: wherry-cloud, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: wherry-cloud, namespace: kube-system}
rules:
- {apiGroups: [""], resources: [secrets], verbs: [get, create, delete]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [kube-root-ca.crt], verbs: [get]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: wherry-cloud, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: wherry-cloud}
subjects: [{kind: ServiceAccount, name: wherry-cloud, namespace: kube-system}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: wherry-cloud, namespace: kube-system}
spec:
  selector: {matchLabels: {app: wherry-cloud}}
  template:
    metadata: {labels: {app: wherry-cloud}}
    spec:
      serviceAccountName: wherry-cloud
      # On a server, it never drains itself.
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      priorityClassName: system-cluster-critical
      securityContext: {runAsUser: 65534, runAsNonRoot: true}
      containers:
      - name: wherry-cloud
        image: wherry-cloud:local
        command: [/wherry-cloud, --cloud-config, /etc/wherry-cloud/cloud.conf]
        securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: config, mountPath: /etc/wherry-cloud}
        - {name: scratch, mountPath: /tmp}
      volumes:
      - {name: config, secret: {secretName: wherry-cloud}}
      - {name: scratch, emptyDir: {}}
