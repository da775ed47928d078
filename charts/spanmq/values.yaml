# The operator's image. A network that names no image of its own takes this one when it is created.
image:
  repository: spanmq
  tag: "" # empty: the chart's appVersion
  digest: "" # such as sha256:...; it outranks the tag
  pullPolicy: IfNotPresent

# For the operator's pods. Brokers take theirs from spec.template.pod in the manifest.
imagePullSecrets: []

# One leads and the others stand by. All serve the webhook. Brokers carry on while none runs.
replicas: 2

# With several replicas, a drain takes one at a time.
podDisruptionBudget: true

# Give pods no user or group, for a platform that assigns them. OpenShift needs no setting.
assignedIds: false

# Serve only the release's namespace, with a Role in place of a ClusterRole.
namespaced: false

crds:
  # Install and upgrade the CRDs with the chart. They are kept on uninstall, and so are the networks.
  install: true

sidecar:
  # Add the sidecar to pods with the label spanmq.io/inject. The webhook that does so is
  # cluster-scoped, even with `namespaced`.
  inject: true
  # It runs on one thread. The memory limit is its budget, which it stays inside.
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {cpu: "1", memory: 256Mi}

# A filter such as "debug" or "info,kube=debug".
logLevel: info
# Of the operator: json or text.
logFormat: json

monitoring:
  # PodMonitors for the operator, the brokers and the sidecars. They need the Prometheus Operator.
  podMonitors: false
  # Where brokers are scraped; empty means everywhere. Any pod there that has a broker's labels is
  # sent the token that shows the names of queues.
  brokerNamespaces: []
  # A PrometheusRule with files/alerts.yaml.
  alerts: false
  # A ConfigMap with files/dashboard.json, labelled for Grafana's dashboard sidecar.
  dashboard: false
  # On all of these, for a Prometheus that selects by label, such as {release: kube-prometheus-stack}.
  labels: {}

resources:
  requests: {cpu: 50m, memory: 64Mi}

podAnnotations: {}
nodeSelector: {}
# Beside these, a pod leaves a node that has not been ready for 30 s.
tolerations: []
affinity: {}
priorityClassName: ""
