{{- define "spanmq.webhookRules" -}}
# To keep its caBundle current.
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "spanmq.clusterName" . }}]
  verbs: [get, list, watch, patch]
{{- end }}

{{- define "spanmq.webhookSecretRules" -}}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "spanmq.name" . }}.webhook]
  verbs: [get, list, watch, create, patch]
{{- end }}

{{- if .Values.sidecar.inject }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "spanmq.clusterName" . }}
  labels: {{- include "spanmq.labels" . | nindent 4 }}
webhooks:
  - name: inject.spanmq.io
    admissionReviewVersions: [v1]
    # The operator sets caBundle. An upgrade leaves alone what the chart does not name.
    clientConfig:
      service:
        name: {{ include "spanmq.name" . }}
        namespace: {{ .Release.Namespace | quote }}
        path: /inject
        port: 443
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: spanmq.io/inject, operator: Exists}
    # Not a namespaceSelector: AKS edits that field, which Helm would then fight over.
    matchConditions:
      - name: namespace-is-served
        {{- if .Values.namespaced }}
        expression: request.namespace == {{ .Release.Namespace | squote }}
        {{- else }}
        expression: "!(request.namespace in ['kube-system', 'kube-node-lease'])"
        {{- end }}
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 5
{{- include "spanmq.grant" (dict "root" . "kind" "ClusterRole" "name" (print (include "spanmq.clusterName" .) ".webhook") "rules" "spanmq.webhookRules") }}
{{- include "spanmq.grant" (dict "root" . "kind" "Role" "name" (print (include "spanmq.name" .) "-webhook") "rules" "spanmq.webhookSecretRules") }}
{{- end }}
