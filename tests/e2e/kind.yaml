# The workers take no pods until a scenario starts them.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - {role: worker, labels: {topology.kubernetes.io/zone: zone-1}}
  - {role: worker, labels: {topology.kubernetes.io/zone: zone-2}}
  - {role: worker, labels: {topology.kubernetes.io/zone: zone-3}}
  - {role: worker, labels: {topology.kubernetes.io/zone: zone-4}}
