---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: machinepools.wherry.dev
spec:
  group: wherry.dev
  names:
    kind: MachinePool
    listKind: MachinePoolList
    plural: machinepools
    singular: machinepool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.replicas
      name: Desired
      type: integer
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .status.updatedReplicas
      name: Up-To-Date
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A MachinePool keeps a number of Machines, and replaces them one
          at a time when its template changes.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: MachinePoolSpec says how many machines there should be, and
              of what kind.
            properties:
              autoscale:
                description: Autoscale lets the pool change its own replicas.
                properties:
                  emptySeconds:
                    default: 600
                    description: EmptySeconds is how long a node must have had only
                      DaemonSets' pods.
                    format: int32
                    minimum: 1
                    type: integer
                  max:
                    format: int32
                    maximum: 500
                    type: integer
                  min:
                    format: int32
                    minimum: 0
                    type: integer
                required:
                - max
                - min
                type: object
                x-kubernetes-validations:
                - message: min must not exceed max
                  rule: self.min <= self.max
              replicas:
                default: 1
                format: int32
                maximum: 500
                minimum: 0
                type: integer
              template:
                description: MachineSpec says where a machine is made, and how it
                  starts Wherry.
                properties:
                  aws:
                    description: An AWSMachine is an EC2 instance.
                    properties:
                      allowedRanges:
                        description: AllowedRanges reach SSH, the cluster's own ports
                          and node ports. The VPC reaches all ports anyway.
                        items:
                          maxLength: 18
                          type: string
                        maxItems: 8
                        type: array
                        x-kubernetes-validations:
                        - message: each must be an IPv4 range, such as 10.0.0.0/8
                          rule: self.all(r, isCIDR(r) && cidr(r).ip().family() ==
                            4)
                      dataVolumeGiB:
                        description: DataVolumeGiB gives a server a volume for its
                          data folder, which outlives the instance.
                        format: int32
                        minimum: 1
                        type: integer
                      diskGiB:
                        default: 20
                        format: int32
                        minimum: 1
                        type: integer
                      image:
                        pattern: ^ami-[0-9a-f]+$
                        type: string
                      instanceType:
                        minLength: 1
                        type: string
                      reservedIP:
                        description: 'ReservedIP is a server''s Elastic IP: auto for
                          a new one, or one that you have allocated and that stays
                          yours.'
                        maxLength: 15
                        type: string
                        x-kubernetes-validations:
                        - message: must be auto, or an address
                          rule: self == 'auto' || isIP(self)
                      subnet:
                        description: Subnet must be in the VPC of the cloud config.
                        pattern: ^subnet-[0-9a-f]+$
                        type: string
                    required:
                    - image
                    - instanceType
                    - subnet
                    type: object
                  azure:
                    description: An AzureMachine is a virtual machine in the subnet
                      of the cloud config.
                    properties:
                      diskGiB:
                        default: 30
                        format: int32
                        minimum: 1
                        type: integer
                      image:
                        description: Image is PUBLISHER:OFFER:SKU:VERSION. The default
                          is Flatcar's, for amd64.
                        pattern: ^[^:]+(:[^:]+){3}$
                        type: string
                      size:
                        minLength: 1
                        type: string
                      zone:
                        enum:
                        - "1"
                        - "2"
                        - "3"
                        type: string
                    required:
                    - size
                    type: object
                  binary:
                    description: Binary is where a machine gets wherry.
                    properties:
                      sha256:
                        pattern: ^[0-9a-f]{64}$
                        type: string
                      url:
                        maxLength: 2048
                        pattern: ^https?://\S+$
                        type: string
                    required:
                    - sha256
                    - url
                    type: object
                  flatcar:
                    description: Flatcar has the machine set up by Ignition. Without
                      it, the image must have cloud-init.
                    properties:
                      channel:
                        default: stable
                        description: Channel is the one that it updates from, and
                          on Azure also the one that it is made from.
                        enum:
                        - stable
                        - beta
                        - alpha
                        type: string
                    type: object
                  gce:
                    description: A GCEMachine is a Compute Engine instance.
                    properties:
                      diskGiB:
                        default: 20
                        format: int32
                        minimum: 1
                        type: integer
                      image:
                        description: Image is a path such as projects/ubuntu-os-cloud/global/images/family/NAME.
                        minLength: 1
                        type: string
                      machineType:
                        pattern: ^[a-z][-a-z0-9]+$
                        type: string
                      publicIP:
                        type: boolean
                      zone:
                        description: Zone must be in the region of the cloud config.
                        pattern: ^[a-z][-a-z0-9]+$
                        type: string
                    required:
                    - image
                    - machineType
                    - zone
                    type: object
                  joinURL:
                    description: JoinURL is where the machine reaches the API. The
                      default is the address of a server.
                    maxLength: 300
                    pattern: ^https://[-.a-zA-Z0-9]+(:[0-9]+)?$
                    type: string
                  labels:
                    additionalProperties:
                      type: string
                    description: Labels are put on the Node.
                    maxProperties: 64
                    type: object
                  libvirt:
                    description: A LibvirtMachine is a domain whose disk is a layer
                      on a base image.
                    properties:
                      baseImage:
                        description: BaseImage names a volume of the storage pool.
                        minLength: 1
                        type: string
                      cpus:
                        default: 2
                        format: int32
                        minimum: 1
                        type: integer
                      directBoot:
                        description: DirectBoot is for a base image that has no boot
                          loader.
                        properties:
                          cmdline:
                            type: string
                          initrd:
                            type: string
                          kernel:
                            type: string
                        required:
                        - cmdline
                        - initrd
                        - kernel
                        type: object
                      diskGiB:
                        default: 20
                        description: DiskGiB is raised to the size of the base image.
                        format: int32
                        minimum: 1
                        type: integer
                      memoryMiB:
                        default: 2048
                        format: int32
                        minimum: 128
                        type: integer
                      network:
                        default: default
                        type: string
                    required:
                    - baseImage
                    type: object
                  ovirt:
                    description: An OVirtMachine is a virtual machine from a template,
                      with the template's disks and networks.
                    properties:
                      cluster:
                        minLength: 1
                        type: string
                      cpus:
                        default: 2
                        format: int32
                        minimum: 1
                        type: integer
                      memoryMiB:
                        default: 2048
                        format: int32
                        minimum: 128
                        type: integer
                      template:
                        minLength: 1
                        type: string
                    required:
                    - cluster
                    - template
                    type: object
                  role:
                    default: Node
                    description: A Role is what a machine runs.
                    enum:
                    - Node
                    - Server
                    - NewCluster
                    type: string
                  sshKeys:
                    description: SSHKeys may log in as the image's usual user.
                    items:
                      maxLength: 1024
                      pattern: ^[^\r\n]+$
                      type: string
                    maxItems: 8
                    minItems: 1
                    type: array
                required:
                - binary
                type: object
                x-kubernetes-validations:
                - message: a pool makes only nodes, since replacing servers by itself
                    could lose the cluster
                  rule: self.role == 'Node'
                - message: exactly one of libvirt, aws, azure, gce and ovirt must
                    be set
                  rule: '[has(self.libvirt), has(self.aws), has(self.azure), has(self.gce),
                    has(self.ovirt)].exists_one(x, x)'
                - message: aws.dataVolumeGiB and aws.reservedIP are for servers
                  rule: self.role != 'Node' || !has(self.aws) || !(has(self.aws.dataVolumeGiB)
                    || has(self.aws.reservedIP))
                - message: Azure makes no machine without sshKeys
                  rule: '!has(self.azure) || has(self.sshKeys)'
                - message: azure needs an image, or flatcar
                  rule: '!has(self.azure) || has(self.azure.image) || has(self.flatcar)'
            required:
            - template
            type: object
          status:
            description: MachinePoolStatus counts the machines that are neither broken
              nor being deleted.
            properties:
              conditions:
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      default: ""
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              readyReplicas:
                format: int32
                type: integer
              replicas:
                format: int32
                type: integer
              selector:
                type: string
              updatedReplicas:
                format: int32
                type: integer
            required:
            - readyReplicas
            - replicas
            - updatedReplicas
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: the name must start with a letter, have no dots, and be at most
            40 characters long
          rule: self.metadata.name.matches('^[a-z][-a-z0-9]{0,39}$')
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
