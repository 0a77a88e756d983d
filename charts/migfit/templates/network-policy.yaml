{{- $values := .Values.networkPolicy }}
{{- if $values.enabled }}
{{- range $component := list "agent" "controller" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "migfit.metadata" (list $ (printf "migfit-%s" $component)) }}
spec:
  podSelector:
    matchLabels:
      {{- include "migfit.selector" $component | nindent 6 }}
  policyTypes: [Ingress{{ if $values.egress }}, Egress{{ end }}]
  {{- if eq $component "controller" }}
  # No selector names the API server on every cluster, so a port is open to all until its callers are listed.
  ingress:
    {{- range $port, $callers := dict "8443" $values.webhookFrom "8080" $values.metricsFrom }}
    - ports: [{port: {{ $port }}, protocol: TCP}]
      {{- with $callers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- with $values.egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
