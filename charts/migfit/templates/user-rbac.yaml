# Whoever can view a namespace can read its GpuWorkloads.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "migfit.clusterMetadata" (list . "migfit-view") }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [migfit.io], resources: [gpuworkloads], verbs: [get, list, watch]}
---
# A GpuWorkload's owner sets its limits, or deletes it to have the work measured afresh.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "migfit.clusterMetadata" (list . "migfit-edit") }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [migfit.io], resources: [gpuworkloads], verbs: [create, update, patch, delete]}
