# A hub in the first cluster, a second region in another cluster, and a shop on a plain machine.
# Apply this in the first cluster. Then run `spanmq invite us -o yaml` and `spanmq invite shop17`.
apiVersion: spanmq.io/v1alpha1
kind: BrokerNetwork
metadata:
  name: retail
spec:
  # With no `links`, each site dials the exposed hub, and needs no inbound rule of its own.
  brokers:
    - name: hub
      replicas: 3
      expose: {type: LoadBalancer}
    - name: east
      site: us
      replicas: 3
    - name: till
      site: shop17
      storeAndForward: {enabled: true} # it sells on while its line is down
  destinations:
    - {match: "queue:orders.us.>", home: east}
    - {match: "queue:shop17.>", home: till}
    - {match: "topic:prices.>", keepLast: true}
  # The accounts of a site may do only what a rule grants.
  access:
    rules:
      - serviceAccount: us/shop/checkout
        publish: ["queue:orders.us.>"]
        consume: ["topic:prices.>"]
      - serviceAccount: us/shop/fulfilment
        consume: ["queue:orders.us.>"]
      - serviceAccount: shop17/local/default # every program on the shop's machine
        publish: ["queue:orders.shop17", "queue:shop17.>"]
        consume: ["topic:prices.>", "queue:shop17.>"]
