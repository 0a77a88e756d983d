apiVersion: v1
kind: Service
{{ include "migfit.metadata" (list . "migfit") }}
spec:
  selector:
    {{- include "migfit.selector" "controller" | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: metrics, port: 8080, targetPort: health}
{{- if not .Values.certManager.enabled }}
---
# The controller fills this in, and the caBundle below.
apiVersion: v1
kind: Secret
{{ include "migfit.metadata" (list . "migfit") }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "migfit.clusterMetadata" (list . "migfit") }}
  {{- if .Values.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/migfit
  {{- end }}
webhooks:
  - name: pods.migfit.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: migfit, namespace: {{ .Release.Namespace | quote }}, path: {{ include "migfit.webhookPath" . }}}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      # Only for the dry run by which the controller checks that pods would reach the webhook.
      - {apiGroups: [migfit.io], apiVersions: [v1alpha1], resources: [gpuworkloads], operations: [CREATE]}
      {{- if (.Values.kueue).enabled }}
      - {apiGroups: [kueue.x-k8s.io], apiVersions: [v1beta2], resources: [workloads], operations: [CREATE, UPDATE]}
      {{- end }}
    failurePolicy: Ignore
    reinvocationPolicy: Never
    sideEffects: None
    timeoutSeconds: 5
    namespaceSelector:
      matchExpressions:
        - {key: migfit.io/mode, operator: Exists}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ .Release.Namespace | quote }}]}
    matchConditions:
      - name: asks-for-a-gpu
        expression: >-
          request.resource.resource == 'gpuworkloads'
          ? object.metadata.?generateName.orValue('') == 'migfit-webhook-check-'
          {{- if (.Values.kueue).enabled }}
          : request.resource.resource == 'workloads'
          ? object.spec.podSets.exists(set, (set.template.spec.containers + set.template.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/'))))
          {{- end }}
          : (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/')))
          || 'migfit.io/admitted' in object.metadata.?annotations.orValue({})
      {{- if (.Values.kueue).enabled }}
      # Kueue rewrites a waiting Workload when its Job is edited, which drops the rebate.
      - name: is-new-or-rewritten
        expression: >-
          request.operation == 'CREATE'
          || request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:migfit-controller'
          && (object.spec.podSets != oldObject.spec.podSets || object.spec.?queueName != oldObject.spec.?queueName)
      {{- end }}
