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
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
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
            {{- if .Values.namespaced }}
            - --watch-namespace={{ .Release.Namespace }}
            {{- end }}
            {{- if .Values.sidecar.inject }}
            - --webhook-service={{ include "spanmq.name" . }}
            - {{ print "--sidecar-resources=" (toJson (.Values.sidecar.resources | default dict)) | quote }}
            {{- end }}
          env:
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
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
