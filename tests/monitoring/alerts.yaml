# For `promtool test rules`. Each alert has a series that fires it, beside a healthy one.
rule_files: [../../charts/spanmq/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'spanmq_leading{broker="well", pod="0"}', values: '1x70'}
      - {series: 'spanmq_leading{broker="well", pod="1"}', values: '0x70'}
      - {series: 'spanmq_leading{broker="ill", pod="0"}', values: '0x70'}
      - {series: 'spanmq_store_lost{broker="well"}', values: '0x70'}
      - {series: 'spanmq_store_lost{broker="ill"}', values: '1x70'}
      - {series: 'spanmq_disk_full{broker="well"}', values: '0x70'}
      - {series: 'spanmq_disk_full{broker="ill"}', values: '1x70'}
      - {series: 'spanmq_bridge_up{broker="well"}', values: '1x70'}
      - {series: 'spanmq_bridge_up{broker="ill"}', values: '0x70'}
      - {series: 'spanmq_bridge_up{network="well", broker="hub", peer="till"}', values: '0x70'}
      - {series: 'spanmq_network_broker_away{network="well", site="shop", broker="till"}', values: '1x70'}
      - {series: 'spanmq_network_site{network="well", site="shop", state="Invited"}', values: '1x70'}
      - {series: 'spanmq_network_site{network="ill", site="shop", state="Away"}', values: '1x70'}
      - {series: 'spanmq_network_condition{network="well", condition="Attached"}', values: '1x70'}
      - {series: 'spanmq_network_condition{network="ill", condition="Attached"}', values: '0x70'}
      - {series: 'spanmq_replicas{broker="well"}', values: '3x70'}
      - {series: 'spanmq_replicas{broker="ill"}', values: '3x70'}
      - {series: 'spanmq_replicas_in_step{broker="well"}', values: '3x70'}
      - {series: 'spanmq_replicas_in_step{broker="ill"}', values: '2x70'}
      - {series: 'spanmq_volume_size_bytes{broker="well"}', values: '100x70'}
      - {series: 'spanmq_volume_size_bytes{broker="ill"}', values: '100x70'}
      - {series: 'spanmq_volume_free_bytes{broker="well"}', values: '50x70'}
      - {series: 'spanmq_volume_free_bytes{broker="ill"}', values: '10x70'}
      - {series: 'spanmq_queue_max_bytes{broker="well", queue="queue:q"}', values: '100x70'}
      - {series: 'spanmq_queue_max_bytes{broker="ill", queue="queue:q"}', values: '100x70'}
      - {series: 'spanmq_queue_bytes{broker="well", queue="queue:q"}', values: '50x70'}
      - {series: 'spanmq_queue_bytes{broker="ill", queue="queue:q"}', values: '95x70'}
      - {series: 'spanmq_queue_depth{broker="well", queue="queue:q"}', values: '5x70'}
      - {series: 'spanmq_queue_depth{broker="ill", queue="queue:q"}', values: '5x70'}
      - {series: 'spanmq_queue_consumers{broker="well", queue="queue:q"}', values: '1x70'}
      - {series: 'spanmq_queue_consumers{broker="ill", queue="queue:q"}', values: '0x70'}
      - {series: 'spanmq_messages_total{broker="well", event="dead-lettered"}', values: '7x70'}
      - {series: 'spanmq_messages_total{broker="ill", event="dead-lettered"}', values: '0+1x70'}
      - {series: 'spanmq_scrape_authorized{broker="well"}', values: '1x70'}
      - {series: 'spanmq_scrape_authorized{broker="ill"}', values: '0x70'}
      - {series: 'spanmq_gaps_total{broker="well"}', values: '0x60 1x10'}
      - {series: 'spanmq_gaps_total{broker="ill"}', values: '0+1x70'}
      - {series: 'spanmq_sidecar_cut_off{broker="well"}', values: '1x70'}
      - {series: 'spanmq_sidecar_cut_off{broker="ill"}', values: '1x70'}
      - {series: 'spanmq_sidecar_streams{broker="well"}', values: '0x70'}
      - {series: 'spanmq_sidecar_streams{broker="ill"}', values: '1x70'}
      - {series: 'spanmq_sidecar_calls{broker="well"}', values: '0x70'}
      - {series: 'spanmq_sidecar_calls{broker="ill"}', values: '0x70'}
      - {series: 'spanmq_network_condition{broker="well", condition="Degraded"}', values: '0x70'}
      - {series: 'spanmq_network_condition{broker="ill", condition="Degraded"}', values: '1x70'}
      - {series: 'spanmq_network_certificate_expiry_seconds{broker="well"}', values: '30000000x70'}
      - {series: 'spanmq_network_certificate_expiry_seconds{broker="ill"}', values: '1000000x70'}
      - {series: 'spanmq_queue_depth{broker="well", queue="queue:dlq.q"}', values: '5x70'}
      - {series: 'spanmq_queue_consumers{broker="well", queue="queue:dlq.q"}', values: '0x70'}
      - {series: 'spanmq_operator_attached{network="well", pod="0"}', values: '0x70'}
      - {series: 'spanmq_operator_attached{network="well", pod="1"}', values: '1x70'}
      - {series: 'spanmq_operator_attached{network="ill"}', values: '0x70'}
      - {series: 'spanmq_network_problem{network="ill", reason="ReplicaDown"}', values: '1x70'}
      - {series: 'spanmq_network_problem{network="ill", reason="Unschedulable"}', values: '1x70'}
      - {series: 'spanmq_network_problem{network="ill", reason="RolloutHeld"}', values: '1x70'}
      - {series: 'spanmq_network_problem{network="ill", reason="SharedZone"}', values: '1x70'}
      - {series: 'spanmq_network_problem{network="ill", reason="Restarted"}', values: '1x70'}
      - {series: 'spanmq_network_ready_brokers{network="well"}', values: '1x70'}
      - {series: 'spanmq_network_ready_brokers{network="ill"}', values: '0x70'}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 65m
        exp_samples: [{labels: "{}", value: 23}]
      - expr: ALERTS{alertstate="firing", broker!="ill", network!="ill"}
        eval_time: 65m
        exp_samples: []
  # Every broker of a network vanishes. That is a fault unless an operator is there, and says nothing.
  - interval: 1m
    input_series:
      - {series: 'spanmq_leading{network="gone"}', values: '1x10 stale'}
      - {series: 'spanmq_leading{network="well"}', values: '1x40'}
      - {series: 'spanmq_operator_leading', values: '1x20 stale'}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 19m, exp_samples: []}
      - expr: count by (alertname, network) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="SpanmqNoBroker", network="gone"}', value: 1}]
