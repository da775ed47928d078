groups:
  - name: spanmq
    rules:
      - alert: SpanmqNoBroker
        # The second half is for when the operator is gone too.
        expr: >-
          max by (network) (spanmq_network_ready_brokers) == 0
          or (max by (network) (max_over_time(spanmq_leading[1h]))
          unless max by (network) (spanmq_leading)
          unless on () spanmq_operator_leading == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No broker of {{ $labels.network }} runs."
          description: Run kubectl describe brokernetwork, and see that the operator runs.
      - alert: SpanmqBrokerHasNoLeader
        expr: max by (network, broker) (spanmq_leading) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} has no leader."
          description: Run spanmq doctor.
      - alert: SpanmqStoreLost
        expr: spanmq_store_lost == 1
        labels: {severity: critical}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} came back without its data."
          description: Bring its volume back, or run spanmq forget.
      - alert: SpanmqDiskFull
        expr: spanmq_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} stores nothing new."
          description: Drain its queues, or raise template.storage.size.
      - alert: SpanmqBridgeDown
        # A site that is away has an alert of its own.
        expr: >-
          spanmq_bridge_up == 0
          unless on (network, peer) label_replace(spanmq_network_broker_away, "peer", "$1", "broker", "(.*)")
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} has no bridge to {{ $labels.peer }}."
          description: Run spanmq doctor.
      - alert: SpanmqSiteAway
        expr: max by (network, site) (spanmq_network_site{state="Away"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} of {{ $labels.network }} is not heard."
          description: What has its home there is out of reach. See the sites in kubectl describe brokernetwork.
      - alert: SpanmqSiteNotAttached
        expr: max by (network) (spanmq_network_condition{condition="Attached"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "This cluster is not attached to the first cluster of {{ $labels.network }}."
          description: The condition Attached in kubectl describe brokernetwork has the reason.
      - alert: SpanmqReplicaDown
        expr: max without (instance, pod) (spanmq_network_problem{reason=~"ReplicaDown"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.replica }} of {{ $labels.network }}, on node {{ $labels.replica_node }}, is down."
          description: The problems in kubectl describe brokernetwork say more, and so does spanmq doctor.
      - alert: SpanmqPodUnschedulable
        expr: max without (instance, pod) (spanmq_network_problem{reason=~"Unschedulable"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.replica }} of {{ $labels.network }} cannot be scheduled."
          description: The problems in kubectl describe brokernetwork say more, and so does spanmq doctor.
      - alert: SpanmqRolloutHeld
        expr: max without (instance, pod) (spanmq_network_problem{reason=~"RolloutHeld"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A rollout of {{ $labels.network }} waits for pod {{ $labels.replica }}."
          description: The problems in kubectl describe brokernetwork say more, and so does spanmq doctor.
      - alert: SpanmqReplicasFailTogether
        expr: max without (instance, pod) (spanmq_network_problem{reason=~"SharedNode|SharedZone"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replicas of broker {{ $labels.broker }} of {{ $labels.network }} share a node or a zone."
          description: The problems in kubectl describe brokernetwork say more, and so does spanmq doctor.
      - alert: SpanmqBrokerRestarted
        expr: max without (instance, pod) (spanmq_network_problem{reason=~"Restarted"})
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.replica }} of {{ $labels.network }}, on node {{ $labels.replica_node }}, has ended and started again."
          description: The problems in kubectl describe brokernetwork say more, and so does spanmq doctor.
      - alert: SpanmqCertificatesExpireSoon
        expr: spanmq_network_certificate_expiry_seconds - time() < 90 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.network }} runs out within 90 days."
          description: The operator should have renewed it, so read the network's status.
      - alert: SpanmqNetworkDegraded
        expr: spanmq_network_condition{condition="Degraded"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Network {{ $labels.network }} is degraded."
          description: The condition in kubectl describe brokernetwork has the reason.
      - alert: SpanmqReplicasOutOfStep
        expr: spanmq_replicas_in_step < spanmq_replicas
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} lacks a replica."
          description: One more failure may stop it, so look at its pods.
      - alert: SpanmqOperatorAway
        expr: max by (network) (spanmq_operator_attached) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No broker of {{ $labels.network }} hears the operator."
          description: Traffic goes on, but edits and the renewal of certificates wait.
      - alert: SpanmqVolumeFillingUp
        expr: spanmq_volume_free_bytes / spanmq_volume_size_bytes < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} has under 15% of its volume free."
          description: Drain its queues, or raise template.storage.size.
      - alert: SpanmqQueueNearlyFull
        expr: spanmq_queue_bytes / spanmq_queue_max_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} in {{ $labels.network }} is at over 90% of its maxBytes."
          description: Run spanmq doctor.
      - alert: SpanmqQueueHasNoConsumer
        expr: spanmq_queue_depth{queue!~"queue:dlq.*", durable=""} > 0 and spanmq_queue_consumers == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} in {{ $labels.network }} has messages and no consumer."
          description: Run spanmq doctor.
      - alert: SpanmqQueuesNotScraped
        expr: max by (network, broker) (spanmq_scrape_authorized) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} shows Prometheus no queues, so their alerts cannot fire."
          description: Have the scrape send the token in the operator's metrics Secret.
      - alert: SpanmqDeadLetters
        expr: increase(spanmq_messages_total{event="dead-lettered"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} has made dead letters."
          description: Find them with spanmq queue ls, and send them back with spanmq queue redrive.
      - alert: SpanmqSubscribersMissMessages
        expr: increase(spanmq_gaps_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} of {{ $labels.network }} keeps telling live subscribers of gaps."
          description: Run spanmq doctor.
      - alert: SpanmqSidecarCutOff
        expr: spanmq_sidecar_cut_off == 1 and spanmq_sidecar_streams + spanmq_sidecar_calls > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar of {{ $labels.namespace }}/{{ $labels.pod }} reaches no broker."
          description: Its log has the cause.
