apiVersion: apps/v1
kind: Deployment
{{ include "migfit.metadata" (list . "migfit-controller") }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "migfit.selector" "controller" | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    {{- include "migfit.podMetadata" (list "controller" .Values.controller) | nindent 4 }}
    spec:
      serviceAccountName: migfit-controller
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- include "migfit.placement" (list . .Values.controller) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "migfit.selector" "controller" | nindent 14 }}
      containers:
        - name: controller
          {{- include "migfit.image" . | nindent 10 }}
          args:
            - controller
            - --check-path
            {{- if .Values.certManager.enabled }}
            - --certificate-secret={{ include "migfit.secret" . }}
            {{- else }}
            - --certificate-lifetime={{ .Values.controller.certificateLifetime }}
            {{- end }}
            {{- /* helm upgrade --reuse-values leaves out the defaults of values that are new. */}}
            - --default-policy={{ .Values.defaultPolicy | default "balanced" }}
            {{- if eq (toString .Values.preemption) "false" }}
            - --no-preemption
            {{- end }}
            {{- if (.Values.kueue).enabled }}
            - --kueue
            {{- end }}
            - --log-format={{ .Values.logFormat }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: RUST_LOG, value: {{ printf "warn,migfit=%s" .Values.logLevel | quote }}}
            {{- with .Values.controller.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: webhook, containerPort: 8443}
            - {name: health, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: health}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            {{- toYaml .Values.controller.resources | nindent 12 }}
{{- if .Values.controller.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "migfit.metadata" (list . "migfit-controller") }}
spec:
  maxUnavailable: 1
  # A replica that never gets ready must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "migfit.selector" "controller" | nindent 6 }}
{{- end }}
