{{- /* Helm never upgrades what lies under crds/. These are upgraded, and outlive the release with all history. */}}
{{- range splitList "\n---\n" (.Files.Get "files/crds.yaml") }}
{{- $definition := fromYaml . }}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{- $_ := set $definition.metadata "annotations" $kept }}
---
{{ toYaml $definition }}
{{- end }}
