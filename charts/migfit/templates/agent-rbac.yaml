apiVersion: v1
kind: ServiceAccount
{{ include "migfit.metadata" (list . "migfit-agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "migfit.clusterMetadata" (list . "migfit-agent") }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [migfit.io], resources: [gpunodes], verbs: [list, watch, create]}
  - {apiGroups: [migfit.io], resources: [gpunodes/status], verbs: [patch]}
---
{{ include "migfit.binding" (list . "ClusterRole" "migfit-agent") }}
{{- with .Values.agent.securityContextConstraints }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "migfit.metadata" (list $ "migfit-agent") }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ quote . }}], verbs: [use]}
---
{{ include "migfit.binding" (list $ "Role" "migfit-agent") }}
{{- end }}
