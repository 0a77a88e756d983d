{{- $values := .Values.metrics }}
{{- if $values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "migfit.selectedMetadata" (list . "migfit" $values.serviceMonitor) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: migfit}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ $values.serviceMonitor.interval }}}
{{- end }}
{{- if $values.prometheusRule.enabled }}
{{- $longWait := printf "> %d * 60" (int $values.prometheusRule.longWaitMinutes) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "migfit.selectedMetadata" (list . "migfit" $values.prometheusRule) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "> 30 * 60" $longWait | trim | nindent 2 }}
{{- end }}
{{- if $values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "migfit.selectedMetadata" (list . "migfit-dashboard" $values.dashboard) }}
data:
  migfit.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
