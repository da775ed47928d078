# Hub b with spokes a, c and d. Each spoke dials the hub; traffic flows both ways.
apiVersion: spanmq.io/v1alpha1
kind: BrokerNetwork
metadata:
  name: demo
spec:
  brokers:
    - name: a
    - name: b
    - name: c
    - name: d
  links:
    - {from: a, to: b}
    - {from: c, to: b}
    - {from: d, to: b}
