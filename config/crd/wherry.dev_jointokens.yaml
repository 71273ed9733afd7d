---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: jointokens.wherry.dev
spec:
  group: wherry.dev
  names:
    kind: JoinToken
    listKind: JoinTokenList
    plural: jointokens
    singular: jointoken
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.expires
      name: Expires
      type: string
    - jsonPath: .spec.singleUse
      name: Single-Use
      type: boolean
    - jsonPath: .spec.controlPlane
      name: Control-Plane
      type: boolean
    - jsonPath: .status.usedBy
      name: Used-By
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A JoinToken lets hosts join the cluster. Deleting it revokes
          it; nodes that have joined stay.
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
            description: JoinTokenSpec says who may join, and until when.
            properties:
              controlPlane:
                description: ControlPlane lets hosts join as servers too. A server
                  is given all of the cluster's keys.
                type: boolean
              expires:
                description: Expires is when the token stops working.
                format: date-time
                type: string
              secretHash:
                description: SecretHash is the SHA-256 of the token's secret, in hexadecimal.
                  The secret itself is not stored.
                pattern: ^[0-9a-f]{64}$
                type: string
              singleUse:
                description: SingleUse lets only one node join.
                type: boolean
            required:
            - expires
            - secretHash
            type: object
          status:
            description: JoinTokenStatus says what has become of a single-use token.
            properties:
              usedBy:
                description: UsedBy is the node that has used it.
                type: string
              usedKey:
                description: UsedKey is the fingerprint of that node's key. Only it
                  may repeat a join that was cut short.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
