{{- if .Values.priorityClassQuota -}}
apiVersion: v1
kind: ResourceQuota
{{ include "migfit.metadata" (list . "migfit-critical-pods") }}
spec:
  # It only has to exist. A limit that could be reached would leave a new node without an agent.
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
