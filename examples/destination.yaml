# A team's own rule for its queues. It counts because the network mq/demo has this in spec.access.rules:
#   {serviceAccount: shop/*, manage: ["queue:shop.>", "queue:dlq.shop.>"], publish: [...], consume: [...]}
apiVersion: spanmq.io/v1alpha1
kind: Destination
metadata: {name: orders, namespace: shop}
spec:
  network: {name: demo, namespace: mq}
  match: "queue:shop.orders.>"
  maxBytes: 1Gi
  whenFull: Refuse
  maxDeliveries: 5
