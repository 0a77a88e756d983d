{{- $cdi := eq .Values.agent.deviceStrategy "cdi" -}}
{{- /* Values that are reused from an earlier release have neither key. */ -}}
{{- $logs := ne (toString .Values.agent.readLogs) "false" -}}
apiVersion: apps/v1
kind: DaemonSet
{{ include "migfit.metadata" (list . "migfit-agent") }}
spec:
  selector:
    matchLabels:
      {{- include "migfit.selector" "agent" | nindent 6 }}
  updateStrategy:
    # Two agents on one node would take the kubelet's registration from each other, and fail pods.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    {{- include "migfit.podMetadata" (list "agent" .Values.agent) | nindent 4 }}
    spec:
      serviceAccountName: migfit-agent
      # The driver leaves out processes that the caller's PID namespace cannot see.
      hostPID: true
      # Time to zero the device counts and to let bound pods in.
      terminationGracePeriodSeconds: 90
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- include "migfit.placement" (list . .Values.agent) | nindent 6 }}
      containers:
        # It has no probes: the kubelet could not tell a slow driver from a dead agent, and a kill can fail pods.
        - name: agent
          {{- include "migfit.image" . | nindent 10 }}
          args:
            - agent
            - {{ printf "--peak-interval=%s" .Values.agent.peakInterval | quote }}
            - {{ printf "--steady-after=%s" .Values.agent.steadyAfter | quote }}
            - {{ printf "--recover-after=%s" .Values.agent.recoverAfter | quote }}
            - {{ printf "--host-state-dir=%s" .Values.agent.stateDir | quote }}
            {{- if $logs }}
            - --pod-logs-dir=/var/log/pods
            {{- end }}
            - --log-format={{ .Values.logFormat }}
            {{- if $cdi }}
            - --device-strategy=cdi
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: RUST_LOG, value: {{ printf "warn,migfit=%s" .Values.logLevel | quote }}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- if .Values.agent.driverRoot }}
            # Not a flag, so that doctor finds the library too when it is run in this container.
            - {name: MIGFIT_DRIVER_ROOT, value: /driver-root}
            {{- end }}
            {{- with .Values.agent.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # Carving needs the driver's capability devices, which some toolkits give to privileged containers only.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          resources:
            {{- toYaml .Values.agent.resources | nindent 12 }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/migfit}
            {{- if $logs }}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            {{- end }}
            {{- if $cdi }}
            - {name: cdi-generated, mountPath: /var/run/cdi}
            - {name: cdi-static, mountPath: /etc/cdi, readOnly: true}
            {{- else }}
            # The specs there show whether NVIDIA's runtime is in a mode that envvar does not work with.
            - {name: cdi-generated, mountPath: /var/run/cdi, readOnly: true}
            {{- end }}
            {{- if .Values.agent.driverRoot }}
            # A driver container mounts its files there later.
            - {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- with .Values.agent.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # This one does not move with the kubelet's root.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" .Values.agent.kubeletDir | quote }}, type: Directory}
        - name: state
          hostPath: {path: {{ .Values.agent.stateDir | quote }}, type: DirectoryOrCreate}
        {{- if $logs }}
        - name: pod-logs
          hostPath: {path: {{ .Values.agent.podLogsDir | default "/var/log/pods" | quote }}, type: DirectoryOrCreate}
        {{- end }}
        - name: cdi-generated
          hostPath: {path: {{ .Values.agent.dynamicCdiDir | default "/var/run/cdi" | quote }}, type: DirectoryOrCreate}
        {{- if $cdi }}
        - name: cdi-static
          hostPath: {path: {{ .Values.agent.staticCdiDir | default "/etc/cdi" | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.agent.driverRoot }}
        - name: driver-root
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.agent.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
