{{- define "spanmq.networkRules" -}}
- apiGroups: [spanmq.io]
  resources: [brokernetworks, destinations]
  verbs: [get, list, watch]
- apiGroups: [spanmq.io]
  resources: [brokernetworks/status, destinations/status]
  verbs: [update]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
# A network's admin account, and its optional policy.
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
{{- if not .Values.namespaced }}
# The keys that tokens are signed with, and a verdict on a token whose key is not among them.
- nonResourceURLs: [/openid/v1/jwks]
  verbs: [get]
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
{{- end }}
# Each network's plan, its CA, its brokers' certificates and its users' passwords. They are read by name,
# never listed or watched.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create, update, delete]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create, update]
# To replace a replicated broker's pods in a safe order, to have kubelets mount new certificates at
# once, and to take a pod that is dead or cut off out of its Services.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# To see whether the platform assigns user IDs there.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- if not .Values.namespaced }}
# To name dead nodes and shared zones, and to keep the volume of a replica whose node is gone.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get, patch]
# To copy a network's CA to the other namespaces that have its sidecars.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch, delete]
{{- end }}
# To grow them, and to delete that of a replica that has left its group or is rebuilt.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [list, patch, delete]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
{{- end }}

{{- define "spanmq.leaseRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "spanmq.name" . }}]
  verbs: [get, patch]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata: {{- include "spanmq.metadata" . | nindent 2 }}
{{- $name := include "spanmq.name" . }}
{{- $kind := ternary "Role" "ClusterRole" .Values.namespaced }}
{{- include "spanmq.grant" (dict "root" . "kind" $kind "name" $name "rules" "spanmq.networkRules") }}
{{- include "spanmq.grant" (dict "root" . "kind" "Role" "name" (print $name "-lease") "rules" "spanmq.leaseRules") }}
