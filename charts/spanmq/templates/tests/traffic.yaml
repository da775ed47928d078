# `helm test`: a network of two brokers, and a pod that publishes on one and consumes on the other.
{{- $network := print "test-" (.Release.Name | replace "." "-") | trunc 40 | trimSuffix "-" }}
{{- define "spanmq.testMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: spanmq
  app.kubernetes.io/instance: {{ .Release.Name | quote }}
  app.kubernetes.io/component: test
annotations:
  helm.sh/hook: test
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
apiVersion: spanmq.io/v1alpha1
kind: BrokerNetwork
metadata:
  name: {{ $network }}
  {{- include "spanmq.testMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "-1"
spec:
  brokers: [{name: a}, {name: b}]
  template:
    storage: {size: 1Gi, whenDeleted: Delete}
    pod:
      spec:
        imagePullSecrets: {{ .Values.imagePullSecrets | default list | toJson }}
        containers: [{name: broker, imagePullPolicy: {{ .Values.image.pullPolicy }}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $network }}
  {{- include "spanmq.testMetadata" . | nindent 2 }}
spec:
  # Its containers fail until the brokers are ready.
  restartPolicy: OnFailure
  imagePullSecrets: {{ .Values.imagePullSecrets | default list | toJson }}
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  containers:
    {{- range $broker, $args := dict "a" (list "pub" "queue:test" "hello") "b" (list "sub" "queue:test" "--count=1") }}
    - name: {{ first $args }}
      image: {{ include "spanmq.image" $ | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      args: {{ concat $args (list "-s" (print $network "-spanmq-" $broker ":7400") "--ca=/spanmq/ca.crt" "--token-file=/spanmq/token") | toJson }}
      volumeMounts: [{name: spanmq, mountPath: /spanmq, readOnly: true}]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
    {{- end }}
  volumes:
    - name: spanmq
      projected:
        sources:
          - configMap: {name: {{ $network }}-spanmq-ca}
          - serviceAccountToken: {path: token, audience: spanmq.io/{{ .Release.Namespace }}/{{ $network }}}
