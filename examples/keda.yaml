# Scales the Deployment order-workers on queue:orders.eu of the network default/demo: one worker for
# each 100 messages. It needs KEDA, and a Prometheus that scrapes the brokers.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: order-workers}
spec:
  scaleTargetRef: {name: order-workers}
  minReplicaCount: 0
  maxReplicaCount: 20
  # While the depth is not known, the workers that run stay, and at least one does.
  fallback: {failureThreshold: 3, replicas: 1, behavior: currentReplicasIfHigher}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # What workers hold counts too, or they would be stopped in the middle of it.
        query: >-
          sum(spanmq_queue_depth{network="default/demo", queue="queue:orders.eu"}
          + spanmq_queue_inflight{network="default/demo", queue="queue:orders.eu"})
        threshold: "100"
        # A missing metric, as while a broker fails over, is an error and not an empty queue.
        ignoreNullValues: "false"
