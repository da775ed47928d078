"""A broker whose wall clock is stepped while it runs, by libfaketime."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
import unittest
from contextlib import ExitStack
from pathlib import Path

import grpc
from google.protobuf.duration_pb2 import Duration
from spanmq.v1 import broker_pb2 as api
from spanmq.v1.broker_pb2_grpc import BrokerStub
from test_stubs import PATIENCE, SPANMQ

HOUR = 3600
MANIFEST = {
    "apiVersion": "spanmq.io/v1alpha1",
    "kind": "BrokerNetwork",
    "metadata": {"name": "clock"},
    "spec": {"brokers": [{"name": "a"}]},
}


class SteppedClock(unittest.TestCase):
    def setUp(self) -> None:
        stack = ExitStack()
        self.addCleanup(stack.close)
        self.data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.set_clock(0)
        manifest = self.data / "network.yaml"
        manifest.write_text(json.dumps(MANIFEST))
        library = subprocess.check_output(["faketime", "-m", "now", "printenv", "LD_PRELOAD"])
        env = {
            **os.environ,
            "SPANMQ_LOG": "error",
            "LD_PRELOAD": library.decode().strip(),
            "FAKETIME_TIMESTAMP_FILE": str(self.data / "offset"),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        command = [SPANMQ, "dev", f"-f{manifest}", "--port=0", f"--data={self.data}/dev"]
        dev = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=env))
        stack.callback(dev.terminate)
        assert dev.stdout is not None and dev.stdout.readline() == b"ready\n"
        broker = json.loads((self.data / "dev/network.json").read_text())["brokers"]["a"]
        channel = grpc.insecure_channel(broker["addresses"][0], [("grpc.enable_http_proxy", 0)])
        self.stub = BrokerStub(stack.enter_context(channel))

    def set_clock(self, ahead_seconds: int) -> None:
        (self.data / "next").write_text(f"{ahead_seconds:+}")
        (self.data / "next").replace(self.data / "offset")

    def publish(self, queue: str, body: bytes, options: api.Options | None = None) -> None:
        message = api.Message(destination=queue, body=body, options=options)
        self.stub.Publish(api.PublishRequest(message=message), timeout=PATIENCE)

    def receive(self, queue: str) -> api.Delivery:
        request = api.ReceiveRequest(destination=queue)
        (delivery,) = self.stub.Receive(request, timeout=PATIENCE).deliveries
        return delivery

    def test_timestamps_follow_it_both_ways(self) -> None:
        for ahead in (2 * HOUR, -2 * HOUR):
            self.set_clock(ahead)
            self.publish("queue:q", b"published")
            committed = api.Message(destination="queue:q", body=b"committed")
            self.stub.Commit(api.CommitRequest(messages=[committed]), timeout=PATIENCE)
            for _ in range(2):
                stamp = self.receive("queue:q").published_at.ToSeconds()
                self.assertAlmostEqual(stamp, time.time() + ahead, delta=PATIENCE)

    def test_a_step_forward_ends_delays_and_lives_but_no_hold(self) -> None:
        self.publish("queue:held", b"held")
        held = self.receive("queue:held")
        self.publish("queue:delayed", b"due", api.Options(delay=Duration(seconds=HOUR)))
        self.publish("queue:mortal", b"expired", api.Options(ttl=Duration(seconds=HOUR)))
        self.publish("queue:mortal", b"alive", api.Options(ttl=Duration(seconds=3 * HOUR)))
        request = api.ReceiveRequest(destination="queue:delayed")
        waiting = self.stub.Receive.future(request, timeout=PATIENCE)
        self.publish("queue:other", b"after the call has begun")

        self.set_clock(2 * HOUR)
        self.assertEqual([it.body for it in waiting.result().deliveries], [b"due"])
        self.assertEqual(self.receive("queue:mortal").body, b"alive")
        self.stub.Ack(api.AckRequest(tokens=[held.token]), timeout=PATIENCE)

    def test_after_a_step_back_new_messages_keep_their_times(self) -> None:
        self.set_clock(-2 * HOUR)
        self.publish("queue:q", b"later", api.Options(delay=Duration(seconds=HOUR)))
        soon = api.Options(delay=Duration(nanos=200_000_000), ttl=Duration(seconds=HOUR))
        self.publish("queue:q", b"soon", soon)
        first = self.receive("queue:q")
        self.stub.Nack(api.NackRequest(tokens=[first.token]), timeout=PATIENCE)
        self.assertEqual([first.body, self.receive("queue:q").body], [b"soon", b"soon"])
