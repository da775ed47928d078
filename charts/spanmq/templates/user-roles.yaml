# Kubernetes adds these to its own view, edit and admin roles.
{{- if not .Values.namespaced }}
{{- $view := dict "into" (list "view" "edit" "admin") "verbs" (list "get" "list" "watch") }}
{{- $edit := dict "into" (list "edit" "admin") "verbs" (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $name, $role := dict "view" $view "edit" $edit }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "spanmq.clusterName" $ }}.{{ $name }}
  labels: {{- include "spanmq.labels" $ | nindent 4 }}
    {{- range $role.into }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: "true"
    {{- end }}
rules:
  - apiGroups: [spanmq.io]
    resources: [brokernetworks, destinations]
    verbs: {{ toJson $role.verbs }}
{{- end }}
{{- end }}
