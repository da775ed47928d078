"""Rolls a loaded network from the last release to this build, one process at a time.

All traffic comes from the release's own command, and from stubs of the release's .proto files.
"""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path
from threading import Event, Thread

import grpc
from network import PATIENCE, Network, wait_until
from spanmq.v1 import broker_pb2 as api
from spanmq.v1.broker_pb2_grpc import BrokerStub

OLD, NEW = os.environ["RELEASED_SPANMQ"], os.environ["SPANMQ"]
BACKLOG = [f"kept-{number}" for number in range(5_000)]
# `dev` needs one broker to start with. The others join it, and may be of another build.
FIRST = {"brokers": [{"name": "first"}]}
WHOLE = {
    "brokers": [{"name": "first"}, {"name": "a"}, {"name": "b", "replicas": 3}, {"name": "c"}],
    "links": [{"from": spoke, "to": "b"} for spoke in ("first", "a", "c")],
    "defaultHome": "b",
    "destinations": [
        {"match": "queue:dlq.>", "home": "c"},
        {"match": "topic:>", "home": "c"},
        {"match": "queue:failing", "maxDeliveries": 1},
    ],
}
PROCESSES = [("a", 0), ("b", 2), ("c", 0), ("b", 1), ("b", 0)]


class OperatorLast(unittest.TestCase):
    operator = OLD

    def setUp(self) -> None:
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.network = Network(self.stack, folder, self.operator, FIRST)
        self.network.install(OLD)
        self.network.after_ready(lambda: self.network.edit(WHOLE))
        self.confirmed, self.is_stopping = 0, Event()

    def old(self, *arguments: str, given: str = "") -> list[str]:
        return self.network.run(OLD, *arguments, given=given).stdout.splitlines()

    def stub(self, address: str) -> BrokerStub:
        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        return BrokerStub(self.stack.enter_context(channel))

    def start_sidecar(self, build: str, output: str) -> subprocess.Popen[bytes]:
        flags = ["-s", self.network.servers("a"), "--listen=127.0.0.1:0"]
        sidecar = self.network.start(build, "sidecar", *flags, output=output)
        wait_until("the sidecar listened", lambda: bool(self.network.lines(output)))
        self.sidecar = self.stub(self.network.lines(output)[0].removeprefix("listening on "))
        return sidecar

    def publish_until_stopped(self) -> None:
        """It has no retry code, so a call that fails stops the traffic and fails the test."""
        while not self.is_stopping.wait(0.005):
            for destination in ("queue:live", "topic:live"):
                body, options = str(self.confirmed).encode(), api.Options(key="k")
                message = api.Message(destination=destination, body=body, options=options)
                self.sidecar.Publish(api.PublishRequest(message=message), timeout=PATIENCE)
            self.confirmed += 1

    def received(self, output: str) -> list[int]:
        """In the order of first delivery. Any later one must be marked."""
        firsts: dict[int, None] = {}
        for delivery in map(json.loads, self.network.lines(output)):
            number = int(delivery["body"])
            self.assertTrue(number not in firsts or delivery["redelivered"], delivery)
            firsts[number] = None
        return list(firsts)

    def wait_for_traffic(self, count: int) -> None:
        wait_until("the queue went on", lambda: len(self.received("queue")) >= count)
        wait_until("the subscription went on", lambda: len(self.received("durable")) >= count)

    def load(self) -> None:
        self.old("pub", "queue:backlog", given="\n".join(BACKLOG))
        self.old("pub", "queue:failing", "failed")
        self.old("sub", "queue:failing", "--count=1", "--nack")
        listed = ("queue", "ls", "-o", "json")
        wait_until("it was a dead letter", lambda: "dlq.failing" in "".join(self.old(*listed)))

    def start_traffic(self) -> Thread:
        flags = ["-o", "json", "-s", self.network.servers("c")]
        self.network.start(OLD, "sub", "queue:live", *flags, output="queue")
        self.network.start(OLD, "sub", "topic:live", "--durable=d", *flags, output="durable")
        listed = ("queue", "ls", "-o", "json")
        wait_until("the subscription was made", lambda: "topic:live" in "".join(self.old(*listed)))
        publisher = Thread(target=self.publish_until_stopped, daemon=True)
        publisher.start()
        self.stack.callback(self.is_stopping.set)
        self.wait_for_traffic(20)
        return publisher

    def test_nothing_is_lost_doubled_or_reordered(self) -> None:
        self.load()
        backup = str(self.network.folder / "backup")
        self.assertIn("too old to take a snapshot", self.network.run(NEW, "backup", backup).stderr)
        old_sidecar = self.start_sidecar(OLD, "old-sidecar")
        publisher = self.start_traffic()

        self.network.install(NEW)
        for number, process in enumerate([("first", 0), *PROCESSES]):
            self.assertFalse(self.network.runs_installed(*process))
            self.network.restart(*process)
            self.assertTrue(self.network.runs_installed(*process))
            self.wait_for_traffic(self.confirmed + 20)
            # So the new sidecar meets an old broker, and the old sidecar a new one.
            if number == (0 if self.operator == NEW else 3):
                self.start_sidecar(NEW, "new-sidecar")
                self.wait_for_traffic(self.confirmed + 20)
                old_sidecar.terminate()
        self.is_stopping.set()
        publisher.join()
        self.wait_for_traffic(self.confirmed)
        for output in ("queue", "durable"):
            self.assertEqual(self.received(output), list(range(self.confirmed)), output)

        self.check_stored()
        self.old("restore", backup)
        self.check_stored()
        self.check_old_stub()
        for looking in ("stats", "topology", "clients", "doctor"):
            self.assertTrue(self.old(looking), looking)
        self.assertNotIn("panicked", (self.network.folder / "log").read_text())

    def check_stored(self) -> None:
        self.assertEqual(self.old("sub", "queue:backlog", f"--count={len(BACKLOG)}"), BACKLOG)
        self.old("queue", "redrive", "queue:dlq.failing")
        self.assertEqual(self.old("sub", "queue:failing", "--count=1"), ["failed"])

    def check_old_stub(self) -> None:
        near, far = (self.stub(self.network.servers(name)) for name in "ac")
        subscribe = api.ConsumeRequest(subscribe=api.Subscribe(destination="topic:out"))
        responses = far.Consume(iter([subscribe]), timeout=PATIENCE)
        self.assertEqual(next(responses).subscribed.broker, "c")
        job = api.Message(destination="queue:in", body=b"job")
        sent = near.Publish(api.PublishRequest(message=job), timeout=PATIENCE)
        receive = api.ReceiveRequest(destination="queue:in")
        (delivery,) = far.Receive(receive, timeout=PATIENCE).deliveries
        self.assertEqual(delivery.id, sent.id)
        result = api.Message(destination="topic:out", body=b"result")
        far.Commit(api.CommitRequest(tokens=[delivery.token], messages=[result]), timeout=PATIENCE)
        self.assertEqual([it.body for it in next(responses).deliveries], [b"result"])


class OperatorFirst(OperatorLast):
    operator = NEW
