"""A worker for queue:orders.new, made of generated stubs. docs/workers.md explains it.

python orders.py [HOST:PORT]
"""

import json
import logging
import sys
import time

import grpc
from spanmq.v1.broker_pb2 import AckRequest, ConsumeRequest, Delivery, NackRequest, Subscribe
from spanmq.v1.broker_pb2_grpc import BrokerStub

# After these, a new subscription brings back whatever was not acknowledged. The last is a stale
# token: an order timed out, and those that wait behind it here may have gone to another worker.
RETRY = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.FAILED_PRECONDITION,
)


def work(body: bytes) -> None:
    """May run more than once for an order, so a repeat must be harmless."""
    print("invoiced", json.loads(body)["item"], flush=True)


def handle(broker: BrokerStub, delivery: Delivery) -> None:
    try:
        work(delivery.body)
    except Exception as error:
        logging.warning("order %s failed: %r", delivery.id, error)
        broker.Nack(NackRequest(tokens=[delivery.token]), timeout=30)
    else:
        broker.Ack(AckRequest(tokens=[delivery.token]), timeout=30)


def consume(broker: BrokerStub) -> None:
    """Returns when the broker says to stay away."""
    subscribe = ConsumeRequest(subscribe=Subscribe(destination="queue:orders.new"))
    responses = broker.Consume(iter([subscribe]))
    try:
        for response in responses:
            if response.HasField("quit"):
                return
            for delivery in response.deliveries:
                handle(broker, delivery)
    finally:
        responses.cancel()


def main(server: str) -> None:
    # Pings find a connection that has died in silence.
    with grpc.insecure_channel(server, [("grpc.keepalive_time_ms", 20_000)]) as channel:
        while True:
            try:
                return consume(BrokerStub(channel))
            except grpc.RpcError as error:
                if error.code() not in RETRY:
                    raise
                logging.warning("reconnecting: %s", error.details())
                time.sleep(1)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:7400")
