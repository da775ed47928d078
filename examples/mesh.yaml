# Four brokers, each linked to every other. Three links become bridges, and three stand by.
apiVersion: spanmq.io/v1alpha1
kind: BrokerNetwork
metadata:
  name: mesh
spec:
  brokers:
    - name: east
    - name: north
    - name: south
    - name: west
  links:
    - {from: east, to: north}
    - {from: west, to: north}
    - {from: south, to: east}
    - {from: south, to: west}
    - {from: east, to: west}
    - {from: south, to: north, cost: 10} # dearer than the way round, so it stands by
  defaultHome: north
  destinations:
    - match: "topic:prices.>"
      home: east
      slowAfter: 5s
