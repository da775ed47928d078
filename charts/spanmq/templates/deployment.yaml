apiVersion: apps/v1
kind: Deployment
metadata: {{- include "spanmq.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "spanmq.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "spanmq.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "spanmq.name" . }}
      enableServiceLinks: false
      securityContext:
        # The user is the image's own, unless the platform assigns one.
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "spanmq.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --broker-image={{ include "spanmq.image" . }}
            - --control-address={{ include "spanmq.name" . }}.{{ .Release.Namespace }}.svc:7402
            - --lease={{ include "spanmq.name" . }}
            - --peers=app.kubernetes.io/name=spanmq,app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/component=operator
            {{- if .Values.assignedIds }}
            - --assigned-ids
            {{- end }}
            {{- if .Values.namespaced }}
            - --watch-namespace={{ .Release.Namespace }}
            {{- end }}
            {{- if .Values.sidecar.inject }}
            - --webhook-service={{ include "spanmq.name" . }}
            - {{ print "--sidecar-resources=" (toJson (.Values.sidecar.resources | default dict)) | quote }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
            - {name: SPANMQ_LOG, value: {{ .Values.logLevel | quote }}}
            - {name: SPANMQ_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - {name: SPANMQ_METRICS_LISTEN, value: "0.0.0.0:7409"}
          ports:
            - {name: spanmq-metrics, containerPort: 7409}
            - {name: tls-control, containerPort: 7402}
          {{- if .Values.sidecar.inject }}
            - {name: https-webhook, containerPort: 7443}
          # The webhook answers once it has a certificate that the API server trusts.
          startupProbe:
            httpGet: {scheme: HTTPS, port: 7443, path: /ready}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          # It goes on answering until the Service has dropped this pod.
          lifecycle:
            preStop: {sleep: {seconds: 3}}
          {{- end }}
          readinessProbe:
            grpc: {port: 7402}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            grpc: {port: 7402}
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      topologySpreadConstraints:
        {{- range $key, $when := dict "kubernetes.io/hostname" "DoNotSchedule" "topology.kubernetes.io/zone" "ScheduleAnyway" }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: {{ $when }}
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "spanmq.selector" $ | nindent 14 }}
        {{- end }}
      {{- $tolerations := .Values.tolerations | default list }}
      {{- range $key := list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
      {{- if not (contains $key (toJson $.Values.tolerations)) }}
      {{- $tolerations = append $tolerations (dict "key" $key "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 30) }}
      {{- end }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- if and .Values.podDisruptionBudget (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "spanmq.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "spanmq.selector" . | nindent 6 }}
{{- end }}
