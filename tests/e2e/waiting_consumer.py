"""One transacted prefetch-0 consumer waits through a failover, behind E2E_CONSUMERS others.

Each of those has received once and committed. Half have closed, and half are still open.
It has one connection, to a sidecar, and no retry code. COMMAND causes the failover:
waiting_consumer.py HOST:PORT COMMAND...
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
from google.protobuf.duration_pb2 import Duration
from spanmq.v1 import broker_pb2 as api
from spanmq.v1.broker_pb2_grpc import BrokerStub

# In each half.
OTHERS = int(os.environ.get("E2E_CONSUMERS", "10000")) // 2
QUEUES = 50
AT_ONCE = 32
PATIENCE = 300
TIMED_WAIT = 3
# The sidecar gives a silent broker one second more; the rest is for a busy machine.
LATENESS = 3


class Consumer:
    """Subscribes with prefetch 0, and asks for one message."""

    def __init__(self, broker: BrokerStub, queue: str) -> None:
        self.broker = broker
        self.requests: SimpleQueue[api.ConsumeRequest | None] = SimpleQueue()
        subscribe = api.Subscribe(destination=queue, prefetch=0)
        self.requests.put(api.ConsumeRequest(subscribe=subscribe, pull=api.Pull(count=1)))
        self.responses = broker.Consume(iter(self.requests.get, None), timeout=PATIENCE)
        assert next(self.responses).HasField("subscribed")

    def commit_one(self) -> bytes:
        (delivery,) = next(self.responses).deliveries
        assert not delivery.redelivered, delivery
        self.broker.Commit(api.CommitRequest(tokens=[delivery.token]), timeout=PATIENCE)
        return delivery.body

    def close(self) -> None:
        self.requests.put(api.ConsumeRequest(quit=api.Quit()))
        self.requests.put(None)
        assert not any(response.deliveries for response in self.responses)


def churn(broker: BrokerStub, then: Callable[[Consumer], None]) -> None:
    jobs = [
        api.Message(destination=f"queue:short.{number % QUEUES}", body=b"%d" % number)
        for number in range(OTHERS)
    ]
    responses = broker.Produce(iter([api.ProduceRequest(messages=jobs)]), timeout=PATIENCE)
    assert sum(bool(it.id) for response in responses for it in response.outcomes) == OTHERS

    def take_one(job: api.Message) -> bytes:
        consumer = Consumer(broker, job.destination)
        body = consumer.commit_one()
        then(consumer)
        return body

    with ThreadPoolExecutor(AT_ONCE) as pool:
        assert sorted(pool.map(take_one, jobs)) == sorted(job.body for job in jobs)


def main(sidecar: str, command: list[str]) -> None:
    options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
    with grpc.insecure_channel(sidecar, options) as channel:
        broker = BrokerStub(channel)
        waiting = Consumer(broker, "queue:awaited")
        still_open: list[Consumer] = []
        churn(broker, Consumer.close)
        churn(broker, still_open.append)

        # Timed receives follow each other for as long as the command runs.
        timed = api.ReceiveRequest(destination="queue:empty", wait=Duration(seconds=TIMED_WAIT))
        with subprocess.Popen(command, stdout=sys.stderr) as failover:
            while True:
                started = time.monotonic()
                assert not broker.Receive(timed, timeout=PATIENCE).deliveries
                took = time.monotonic() - started
                assert took < TIMED_WAIT + LATENESS, f"a timed receive took {took:.1f} s"
                if failover.poll() is not None:
                    break
        assert failover.returncode == 0

        awaited = api.Message(destination="queue:awaited", body=b"at last")
        broker.Publish(api.PublishRequest(message=awaited), timeout=PATIENCE)
        print(waiting.commit_one().decode())
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(Consumer.close, [waiting, *still_open]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
