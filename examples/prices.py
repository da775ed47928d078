"""Subscribes and publishes with nothing but generated stubs; docs/clients.md says how to make them.

With `spanmq dev` running: python prices.py localhost:7400
"""

import sys

import grpc
from spanmq.v1.broker_pb2 import ConsumeRequest, Message, PublishRequest, Subscribe
from spanmq.v1.broker_pb2_grpc import BrokerStub


def main(server: str) -> None:
    with grpc.insecure_channel(server) as channel:
        broker = BrokerStub(channel)
        subscribe = ConsumeRequest(subscribe=Subscribe(destination="topic:prices.*"))
        responses = broker.Consume(iter([subscribe]), timeout=30)
        print("subscribed on", next(responses).subscribed.broker)

        price = Message(destination="topic:prices.gold", body=b"2412.50")
        print("published", broker.Publish(PublishRequest(message=price), timeout=30).id)

        for delivery in next(responses).deliveries:
            print(delivery.destination, delivery.body.decode())


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:7400")
