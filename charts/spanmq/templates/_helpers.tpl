{{- define "spanmq.name" -}}
{{ .Release.Name | replace "." "-" }}-operator
{{- end }}

{{/* For what has no namespace, so that releases of one name in two namespaces do not collide. */}}
{{- define "spanmq.clusterName" -}}
{{ include "spanmq.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "spanmq.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
{{ .repository }}@{{ .digest }}
{{- else -}}
{{- /* toJson keeps a number from being printed as 2.0261225e+07. */ -}}
{{ .repository }}:{{ .tag | toJson | trimAll "\"" | trimPrefix "null" | default $.Chart.AppVersion }}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "spanmq.selector" -}}
app.kubernetes.io/name: spanmq
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "spanmq.labels" -}}
{{ include "spanmq.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "spanmq.metadata" -}}
name: {{ include "spanmq.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "spanmq.labels" . | nindent 2 }}
{{- end }}

{{/* A role with these rules, bound to the operator. It takes root, kind, name and rules. */}}
{{- define "spanmq.grant" -}}
{{- range $suffix := list "" "Binding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $.kind }}{{ $suffix }}
metadata:
  name: {{ $.name }}
  {{- if eq $.kind "Role" }}
  namespace: {{ $.root.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "spanmq.labels" $.root | nindent 4 }}
{{- if $suffix }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $.kind }}, name: {{ $.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "spanmq.name" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- else }}
rules: {{- include $.rules $.root | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
