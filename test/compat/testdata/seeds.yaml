# One or more valid objects of each kind, with as many fields set as go together. The tests change them
# one field at a time. All are in the namespace "seeds".
apiVersion: v1
kind: Pod
metadata: {name: containers, labels: {app: a}, annotations: {example.com/note: a}}
spec:
  automountServiceAccountToken: false
  schedulerName: nobody
  restartPolicy: OnFailure
  terminationGracePeriodSeconds: 10
  activeDeadlineSeconds: 1000
  hostname: a
  subdomain: b
  hostAliases: [{ip: 192.0.2.1, hostnames: [a.example]}]
  dnsPolicy: None
  dnsConfig: {nameservers: [192.0.2.53], searches: [a.example], options: [{name: ndots, value: "2"}]}
  readinessGates: [{conditionType: example.com/open}]
  imagePullSecrets: [{name: pull}]
  os: {name: linux}
  securityContext:
    runAsUser: 1
    runAsGroup: 1
    fsGroup: 1
    fsGroupChangePolicy: Always
    supplementalGroups: [2]
    supplementalGroupsPolicy: Merge
    sysctls: [{name: net.ipv4.tcp_syncookies, value: "1"}]
    seccompProfile: {type: Localhost, localhostProfile: a.json}
    appArmorProfile: {type: Localhost, localhostProfile: a}
  volumes: [{name: data}]
  initContainers:
  - {name: init, image: a, command: [b]}
  - {name: sidecar, image: "a:1", restartPolicy: Always, startupProbe: {grpc: {port: 90}}}
  containers:
  - name: main
    image: a:1
    imagePullPolicy: Never
    args: [a]
    workingDir: /a
    terminationMessagePolicy: FallbackToLogsOnError
    ports: [{name: http, containerPort: 80, hostPort: 8080, protocol: TCP}]
    envFrom: [{prefix: A_, configMapRef: {name: a}}, {secretRef: {name: a, optional: true}}]
    env:
    - {name: A, value: a}
    - {name: B, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}
    - {name: C, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}}
    - {name: D, valueFrom: {configMapKeyRef: {name: a, key: b}}}
    - {name: E, valueFrom: {secretKeyRef: {name: a, key: b}}}
    resources: {requests: {cpu: 100m, memory: 1Mi}, limits: {cpu: "1", memory: 2Mi, example.com/gpu: "1"}}
    resizePolicy: [{resourceName: cpu, restartPolicy: NotRequired}]
    volumeMounts: [{name: data, mountPath: /a, subPath: b, readOnly: true, recursiveReadOnly: Enabled, mountPropagation: None}]
    livenessProbe: {httpGet: {path: /a, port: http, scheme: HTTPS, httpHeaders: [{name: A, value: b}]}, successThreshold: 1, terminationGracePeriodSeconds: 5}
    readinessProbe: {tcpSocket: {port: 80}, initialDelaySeconds: 1, periodSeconds: 2, timeoutSeconds: 3, failureThreshold: 4}
    lifecycle: {postStart: {exec: {command: [a]}}, preStop: {sleep: {seconds: 5}}}
    securityContext: {runAsUser: 1, allowPrivilegeEscalation: false, privileged: false, procMount: Default, capabilities: {add: [NET_ADMIN]}}
---
apiVersion: v1
kind: Pod
metadata: {name: volumes}
spec:
  automountServiceAccountToken: false
  schedulerName: nobody
  containers: [{name: main, image: a, volumeDevices: [{name: claim, devicePath: /dev/a}]}]
  volumes:
  - {name: host, hostPath: {path: /a, type: Directory}}
  - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
  - {name: secret, secret: {secretName: a, defaultMode: 256, items: [{key: a, path: b, mode: 256}]}}
  - {name: config, configMap: {name: a, items: [{key: a, path: b}]}}
  - {name: nfs, nfs: {server: a, path: /b}}
  - {name: claim, persistentVolumeClaim: {claimName: a}}
  - {name: csi, csi: {driver: a.example}}
  - {name: iscsi, iscsi: {targetPortal: "192.0.2.1:3260", iqn: "iqn.2001-04.com.example:a", lun: 1}}
  - {name: rbd, rbd: {monitors: [a], image: a}}
  - {name: ebs, awsElasticBlockStore: {volumeID: a}}
  - {name: azure, azureDisk: {diskName: a, diskURI: "https://a.example/b"}}
  - name: downward
    downwardAPI:
      items: [{path: a, fieldRef: {fieldPath: metadata.labels}}, {path: b, resourceFieldRef: {containerName: main, resource: limits.memory}}]
  - name: projected
    projected:
      defaultMode: 256
      sources:
      - secret: {name: a, items: [{key: a, path: a}]}
      - configMap: {name: a, items: [{key: a, path: b}]}
      - serviceAccountToken: {path: c, audience: a, expirationSeconds: 600}
  - name: ephemeral
    ephemeral: {volumeClaimTemplate: {metadata: {labels: {a: b}}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}
---
apiVersion: v1
kind: Pod
metadata: {name: placement, labels: {app: a, rev: "1"}}
spec:
  automountServiceAccountToken: false
  containers: [{name: main, image: a}]
  priorityClassName: system-node-critical
  nodeSelector: {a: b}
  schedulingGates: [{name: example.com/wait}]
  tolerations: [{key: a, operator: Equal, value: b, effect: NoExecute, tolerationSeconds: 1}]
  topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, minDomains: 2, nodeTaintsPolicy: Honor, labelSelector: {matchLabels: {app: a}}}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: a, operator: In, values: [b]}], matchFields: [{key: metadata.name, operator: In, values: [a]}]}]
      preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [{key: a, operator: Gt, values: ["1"]}]}}]
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone, namespaces: [a], labelSelector: {matchLabels: {app: a}}, matchLabelKeys: [rev]}]
      preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, podAffinityTerm: {topologyKey: zone}}]
---
apiVersion: v1
kind: Service
metadata: {name: balanced}
spec:
  type: LoadBalancer
  selector: {app: a}
  ports: [{name: a, port: 80, targetPort: http, protocol: TCP, appProtocol: http}, {name: b, port: 81}]
  externalIPs: [192.0.2.1]
  externalTrafficPolicy: Local
  internalTrafficPolicy: Local
  loadBalancerClass: example.com/a
  loadBalancerSourceRanges: [192.0.2.0/24]
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 10}}
  ipFamilies: [IPv4]
  ipFamilyPolicy: SingleStack
  trafficDistribution: PreferClose
---
{apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None, selector: {app: a}, ports: [{port: 80}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: manual}, spec: {clusterIP: None}}
---
{apiVersion: v1, kind: Service, metadata: {name: alias}, spec: {type: ExternalName, externalName: a.example}}
---
apiVersion: v1
kind: Endpoints
metadata: {name: a}
subsets: [{addresses: [{ip: 192.0.2.1, hostname: a, nodeName: a}], ports: [{name: a, port: 80, protocol: UDP}]}]
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: a, finalizers: [example.com/a]}, data: {a: b}, binaryData: {c: ZA==}, immutable: true}
---
{apiVersion: v1, kind: Secret, metadata: {name: tls}, type: kubernetes.io/tls, data: {tls.crt: YQ==}, stringData: {tls.key: b}}
---
{apiVersion: v1, kind: Secret, metadata: {name: pull}, type: kubernetes.io/dockerconfigjson, stringData: {.dockerconfigjson: "{}"}, immutable: true}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: a}, imagePullSecrets: [{name: a}], automountServiceAccountToken: false}
---
{apiVersion: v1, kind: Namespace, metadata: {name: other, labels: {pod-security.kubernetes.io/enforce: baseline}}, spec: {finalizers: [example.com/a]}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: a, namespace: other}
spec:
  limits:
  - {type: Container, min: {cpu: 10m}, max: {cpu: "2"}, default: {cpu: "1"}, defaultRequest: {cpu: 500m}, maxLimitRequestRatio: {cpu: "4"}}
  - {type: PersistentVolumeClaim, max: {storage: 1Gi}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: a, namespace: other}
spec:
  hard: {pods: "1", limits.cpu: "1"}
  scopes: [Terminating]
  scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [a]}]}
---
apiVersion: v1
kind: Node
metadata: {name: a}
spec: {podCIDR: 192.0.2.0/24, providerID: "a://b", unschedulable: true, taints: [{key: a, value: b, effect: NoSchedule}]}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: a}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  storageClassName: a
  persistentVolumeReclaimPolicy: Retain
  volumeMode: Filesystem
  local: {path: /a}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: a, operator: Exists}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: b}
spec:
  accessModes: [ReadWriteOncePod]
  storageClassName: b
  volumeMode: Block
  resources: {requests: {storage: 1Gi}}
  selector: {matchLabels: {a: b}}
  dataSource: {kind: PersistentVolumeClaim, name: c}
---
{apiVersion: v1, kind: PodTemplate, metadata: {name: a}, template: {metadata: {labels: {a: b}}, spec: {containers: [{name: a, image: a}]}}}
---
apiVersion: v1
kind: ReplicationController
metadata: {name: a}
spec: {replicas: 0, minReadySeconds: 1, selector: {app: rc}, template: {metadata: {labels: {app: rc}}, spec: {containers: [{name: a, image: a}]}}}
---
{apiVersion: v1, kind: Event, metadata: {name: a}, involvedObject: {kind: Pod, namespace: seeds, name: a}, reason: A, message: b, type: Normal, count: 1}
---
apiVersion: events.k8s.io/v1
kind: Event
metadata: {name: b}
eventTime: "2020-01-01T00:00:00.000000Z"
regarding: {kind: Pod, namespace: seeds, name: a}
reportingController: example.com/a
reportingInstance: a
action: A
reason: B
note: c
type: Warning
series: {count: 2, lastObservedTime: "2020-01-01T00:00:01.000000Z"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: a}
spec:
  replicas: 0
  minReadySeconds: 1
  revisionHistoryLimit: 1
  progressDeadlineSeconds: 10
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0%}}
  selector: {matchLabels: {app: deploy}}
  template: {metadata: {labels: {app: deploy}, annotations: {a: b}}, spec: {restartPolicy: Always, containers: [{name: a, image: a}]}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: a}
spec:
  replicas: 0
  selector: {matchExpressions: [{key: app, operator: In, values: [rs]}]}
  template: {metadata: {labels: {app: rs}}, spec: {containers: [{name: a, image: a}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: a}
spec:
  replicas: 0
  serviceName: a
  podManagementPolicy: Parallel
  ordinals: {start: 1}
  updateStrategy: {type: RollingUpdate, rollingUpdate: {partition: 1}}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector: {matchLabels: {app: sts}}
  template: {metadata: {labels: {app: sts}}, spec: {containers: [{name: a, image: a, volumeMounts: [{name: data, mountPath: /a}]}]}}
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: a}
spec:
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector: {matchLabels: {app: ds}}
  template: {metadata: {labels: {app: ds}}, spec: {nodeSelector: {on-no: node}, containers: [{name: a, image: a}]}}
---
{apiVersion: apps/v1, kind: ControllerRevision, metadata: {name: a}, revision: 1, data: {a: b}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: a}
spec:
  suspend: true
  managedBy: example.com/nobody
  completions: 4
  parallelism: 2
  completionMode: Indexed
  backoffLimitPerIndex: 1
  maxFailedIndexes: 2
  activeDeadlineSeconds: 10
  ttlSecondsAfterFinished: 10
  podReplacementPolicy: Failed
  successPolicy: {rules: [{succeededIndexes: "0,2-3", succeededCount: 2}]}
  podFailurePolicy:
    rules:
    - {action: FailIndex, onExitCodes: {containerName: a, operator: In, values: [1, 2]}}
    - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: a}
spec:
  suspend: true
  schedule: "*/5 * * * *"
  timeZone: Europe/Oslo
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 10
  successfulJobsHistoryLimit: 1
  jobTemplate: {spec: {backoffLimit: 1, template: {spec: {restartPolicy: OnFailure, containers: [{name: a, image: a}]}}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: a}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: none}
  minReplicas: 1
  maxReplicas: 2
  metrics:
  - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}
  - {type: ContainerResource, containerResource: {name: memory, container: a, target: {type: AverageValue, averageValue: 1Mi}}}
  - {type: Pods, pods: {metric: {name: a}, target: {type: AverageValue, averageValue: "1"}}}
  - {type: Object, object: {describedObject: {apiVersion: v1, kind: Service, name: a}, metric: {name: a}, target: {type: Value, value: "1"}}}
  - {type: External, external: {metric: {name: a}, target: {type: Value, value: "1"}}}
  behavior: {scaleDown: {stabilizationWindowSeconds: 10, selectPolicy: Min, policies: [{type: Pods, value: 1, periodSeconds: 10}]}}
---
apiVersion: autoscaling/v1
kind: HorizontalPodAutoscaler
metadata: {name: b}
spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: none}, maxReplicas: 2, targetCPUUtilizationPercentage: 50}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: a}, spec: {minAvailable: 50%, unhealthyPodEvictionPolicy: AlwaysAllow, selector: {matchLabels: {a: b}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: a}
spec:
  ingressClassName: a
  defaultBackend: {resource: {apiGroup: example.com, kind: A, name: a}}
  tls: [{hosts: ["*.a.example"], secretName: a}]
  rules: [{host: a.example, http: {paths: [{path: /a, pathType: Prefix, backend: {service: {name: a, port: {number: 80}}}}]}}]
---
{apiVersion: networking.k8s.io/v1, kind: IngressClass, metadata: {name: a}, spec: {controller: example.com/a, parameters: {apiGroup: example.com, kind: A, name: a, scope: Namespace, namespace: a}}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: a}
spec:
  podSelector: {matchLabels: {a: b}}
  policyTypes: [Ingress, Egress]
  ingress: [{from: [{podSelector: {}, namespaceSelector: {matchLabels: {a: b}}}], ports: [{port: http}]}]
  egress: [{to: [{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.0/28]}}], ports: [{protocol: UDP, port: 1, endPort: 2}]}]
---
{apiVersion: networking.k8s.io/v1, kind: IPAddress, metadata: {name: 192.0.2.1}, spec: {parentRef: {group: example.com, resource: a, namespace: a, name: a}}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: a}
addressType: IPv4
endpoints: [{addresses: [192.0.2.1], hostname: a, nodeName: a, conditions: {ready: true}, hints: {forZones: [{name: a}]}}]
ports: [{name: a, port: 80, protocol: TCP, appProtocol: http}]
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: a}, rules: [{apiGroups: [""], resources: [pods], resourceNames: [a], verbs: [get]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: a}, rules: [{nonResourceURLs: [/a], verbs: [get]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: b}, aggregationRule: {clusterRoleSelectors: [{matchLabels: {a: b}}]}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: a}, roleRef: {kind: Role, name: a}, subjects: [{kind: ServiceAccount, name: a}, {kind: User, name: a}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: a}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: a}
subjects: [{kind: ServiceAccount, name: a, namespace: a}, {apiGroup: rbac.authorization.k8s.io, kind: Group, name: a}]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: a}
provisioner: example.com/a
parameters: {a: b}
reclaimPolicy: Retain
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [a]}]}]
---
{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: a}, driverName: a.example, parameters: {a: b}}
---
{apiVersion: storage.k8s.io/v1, kind: VolumeAttachment, metadata: {name: a}, spec: {attacher: a.example, nodeName: none, source: {persistentVolumeName: none}}}
---
{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: a.example}, spec: {attachRequired: false, fsGroupPolicy: File, volumeLifecycleModes: [Ephemeral], tokenRequests: [{audience: a, expirationSeconds: 600}]}}
---
{apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: a}, spec: {drivers: [{name: a.example, nodeID: a, topologyKeys: [zone], allocatable: {count: 1}}]}}
---
{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, metadata: {name: a}, storageClassName: a, capacity: 1Gi, nodeTopology: {matchLabels: {a: b}}}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: a}, value: 1, preemptionPolicy: Never, description: a}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: a}, handler: a, overhead: {podFixed: {cpu: 10m}}, scheduling: {nodeSelector: {a: b}, tolerations: [{key: a, operator: Exists}]}}
---
{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: a}, spec: {holderIdentity: a, leaseDurationSeconds: 1, leaseTransitions: 1}}
---
apiVersion: certificates.k8s.io/v1
kind: CertificateSigningRequest
metadata: {name: a}
spec:
  signerName: example.com/a
  expirationSeconds: 600
  usages: [client auth]
  request: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0KTUlIS01ISUNBUUF3RURFT01Bd0dBMVVFQXd3RmNtOWliM1F3V1RBVEJnY3Foa2pPUFFJQkJnZ3Foa2pPUFFNQgpCd05DQUFSenZyUVNjcW9BaGE2Vi9wazFIa0ZTenRnbkFlaU9DWDZoTVJzby9tN1AwZnBrYUNrRFVjMG5jdGlSCkViK3JXR2dPK0VlVkVseEJFdmw5Zk16MmJONFlvQUF3Q2dZSUtvWkl6ajBFQXdJRFNBQXdSUUloQUlld044UHUKNVVLb3J4L3loSksyanIzSVFkcEt6NmI5cXVMZVFlalFSME9XQWlCLzJuNldGeUI0RFpHR1RVTUpaNnlBRG9HegowNmcwL2dZSmZ5RGxHLzVmZFE9PQotLS0tLUVORCBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0K
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: a}
spec:
  matchingPrecedence: 500
  priorityLevelConfiguration: {name: a}
  distinguisherMethod: {type: ByUser}
  rules:
  - subjects: [{kind: User, user: {name: a}}, {kind: ServiceAccount, serviceAccount: {namespace: a, name: a}}]
    resourceRules: [{verbs: [get], apiGroups: [""], resources: [pods], namespaces: [a]}]
    nonResourceRules: [{verbs: [get], nonResourceURLs: [/a]}]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: a}
spec: {type: Limited, limited: {nominalConcurrencyShares: 1, lendablePercent: 1, limitResponse: {type: Queue, queuing: {queues: 16, handSize: 2, queueLengthLimit: 1}}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: a}
webhooks:
- name: a.b.example
  admissionReviewVersions: [v1]
  sideEffects: None
  timeoutSeconds: 1
  failurePolicy: Ignore
  clientConfig: {service: {namespace: a, name: a, path: /a, port: 443}}
  rules: [{operations: [CREATE], apiGroups: [none.example], apiVersions: [v1], resources: [a], scope: Cluster}]
  matchConditions: [{name: a, expression: "true"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: a}
webhooks: [{name: a.b.example, admissionReviewVersions: [v1], sideEffects: None, reinvocationPolicy: IfNeeded, matchPolicy: Exact, clientConfig: {url: "https://a.example"}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: a}
spec:
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints: {resourceRules: [{operations: [CREATE], apiGroups: [none.example], apiVersions: [v1], resources: [a]}]}
  variables: [{name: a, expression: "1"}]
  validations: [{expression: variables.a == 1, message: a, messageExpression: "'a'", reason: Invalid}]
  auditAnnotations: [{key: a, valueExpression: "'a'"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: a}
spec: {policyName: a, validationActions: [Deny], paramRef: {name: a, namespace: a, parameterNotFoundAction: Allow}, matchResources: {objectSelector: {matchLabels: {a: b}}}}
