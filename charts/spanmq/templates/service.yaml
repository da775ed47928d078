# Brokers hold their control streams to this. An operator on standby refuses them, and they redial.
apiVersion: v1
kind: Service
metadata: {{- include "spanmq.metadata" . | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{- include "spanmq.selector" . | nindent 4 }}
  ports:
    - {name: tls-control, port: 7402}
    {{- if .Values.sidecar.inject }}
    # Every replica answers here.
    - {name: https-webhook, port: 443, targetPort: 7443}
    {{- end }}
