{{- if .Values.certManager.enabled -}}
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "migfit.metadata" (list . "migfit") }}
spec:
  secretName: {{ include "migfit.secret" . }}
  commonName: migfit
  dnsNames: [migfit.{{ .Release.Namespace }}.svc]
  duration: {{ .Values.controller.certificateLifetime }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    {{- .Values.certManager.issuerRef | default (dict "kind" "Issuer" "name" "migfit-ca") | toYaml | nindent 4 }}
{{- if not .Values.certManager.issuerRef }}
---
# A certificate that signed itself would change the caBundle at each renewal, and calls would fail meanwhile.
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "migfit.metadata" (list . "migfit-ca") }}
spec:
  ca: {secretName: migfit-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "migfit.metadata" (list . "migfit-ca") }}
spec:
  secretName: migfit-ca
  commonName: migfit-ca
  isCA: true
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: migfit-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "migfit.metadata" (list . "migfit-self-signed") }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
