apiVersion: v1
kind: ServiceAccount
{{ include "migfit.metadata" (list . "migfit-controller") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "migfit.clusterMetadata" (list . "migfit-controller") }}
rules:
  - {apiGroups: [""], resources: [nodes, resourcequotas, limitranges], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  # To annotate a pod with its slice and peak, to replace one that waits, and to preempt. The chart's policy lets it delete no other.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  # To give the new pod the old one's place in line, to mark one that is preempted, and to set nominatedNodeName.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # To replace a pod that restarts in place on a slice too small.
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To preempt the pods that break the fewest budgets.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # To zero the device counts of a node whose agent has crashed.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To tell whether a pod repeats earlier work.
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  # To check a namespace's claim for JAX's compilation cache before a pod is made to depend on it.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # To know which nodes a pod's bound volumes allow.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For deadlines and retries, to count a Job's replaced pods, and to resume one that an earlier release suspended.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch]}
  - {apiGroups: [migfit.io], resources: [gpunodes], verbs: [list, watch, patch]}
  - {apiGroups: [migfit.io], resources: [gpuworkloads], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [migfit.io], resources: [gpuworkloads/status], verbs: [update]}
  {{- if (.Values.kueue).enabled }}
  # To change a Workload's rebate, and to requeue it.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, watch, patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues, clusterqueues, resourceflavors], verbs: [list, watch]}
  # A rebate would hide a RuntimeClass's overhead from Kueue, so that is copied.
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
  {{- end }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [migfit]
    verbs: [list, watch{{ if not .Values.certManager.enabled }}, patch{{ end }}]
---
{{ include "migfit.binding" (list . "ClusterRole" "migfit-controller") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "migfit.metadata" (list . "migfit-controller") }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "migfit.secret" . }}]
    verbs: [list, watch{{ if not .Values.certManager.enabled }}, update{{ end }}]
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [migfit], verbs: [get, patch]}
  # RBAC cannot confine this verb to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
{{ include "migfit.binding" (list . "Role" "migfit-controller") }}
