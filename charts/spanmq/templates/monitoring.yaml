{{- define "spanmq.monitoringMetadata" -}}
{{ include "spanmq.metadata" . }}
{{- with .Values.monitoring.labels }}
{{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.podMonitors }}
{{- $selectors := dict
  "" (dict "matchLabels" (include "spanmq.selector" . | fromYaml))
  "-brokers" (dict "matchLabels" (dict "app.kubernetes.io/name" "spanmq" "app.kubernetes.io/component" "broker"))
  "-sidecars" (dict "matchExpressions" (list (dict "key" "spanmq.io/inject" "operator" "Exists"))) }}
{{- range $suffix, $selector := $selectors }}
{{- $metadata := include "spanmq.monitoringMetadata" $ | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- set $metadata "name" (print $metadata.name $suffix) | toYaml | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  {{- if and $suffix (not $.Values.namespaced) }}
  {{- if and (eq $suffix "-brokers") $.Values.monitoring.brokerNamespaces }}
  namespaceSelector: {matchNames: {{ toJson $.Values.monitoring.brokerNamespaces }}}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  {{- end }}
  podMetricsEndpoints:
    - port: spanmq-metrics
      {{- if eq $suffix "-brokers" }}
      # The operator makes this Secret.
      authorization:
        type: Bearer
        credentials: {name: {{ include "spanmq.name" $ }}.metrics, key: token}
      {{- end }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "spanmq.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "spanmq.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  spanmq.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
