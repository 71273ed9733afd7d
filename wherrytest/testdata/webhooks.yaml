apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: boats}
webhooks:
- name: paint.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {namespace: system, name: webhook-service, path: /paint}}
  rules: [{apiGroups: [example.com], apiVersions: [v1], operations: [CREATE], resources: [boats]}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: boats}
webhooks:
- name: survey.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {namespace: system, name: webhook-service, path: /survey}}
  rules: [{apiGroups: [example.com], apiVersions: [v1], operations: [CREATE], resources: [boats]}]
