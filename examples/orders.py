"""Places orders and works through them, behind a sidecar: no TLS, no token and no retry code.

In a pod with the label spanmq.io/inject: python orders.py
"""

import sys
from itertools import islice

import grpc
from spanmq.v1.broker_pb2 import CommitRequest, ConsumeRequest, Message, PublishRequest, Subscribe
from spanmq.v1.broker_pb2_grpc import BrokerStub

ITEMS = ["tea", "milk", "scones"]


def main(sidecar: str) -> None:
    with grpc.insecure_channel(sidecar) as channel:
        broker = BrokerStub(channel)
        for item in ITEMS:
            order = Message(destination="queue:orders.new", body=item.encode())
            broker.Publish(PublishRequest(message=order), timeout=60)

        subscribe = ConsumeRequest(subscribe=Subscribe(destination="queue:orders.new"))
        responses = broker.Consume(iter([subscribe]))
        orders = (delivery for response in responses for delivery in response.deliveries)
        for delivery in islice(orders, len(ITEMS)):
            # The order is acknowledged and its invoice published, or neither.
            invoice = Message(destination="queue:orders.invoiced", body=delivery.body)
            broker.Commit(CommitRequest(tokens=[delivery.token], messages=[invoice]), timeout=60)
            print("invoiced", delivery.body.decode())


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:7400")
