"""A client made only of grpcio's generated stubs, against real brokers."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import grpc
from google.rpc.error_details_pb2 import ErrorInfo  # type: ignore[import-untyped]
from grpc_status import rpc_status
from spanmq.v1 import broker_pb2 as api
from spanmq.v1.broker_pb2_grpc import BrokerStub

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SPANMQ = os.environ["SPANMQ"]
PATIENCE = 60

addresses: dict[str, str] = {}


def setUpModule() -> None:
    stack = ExitStack()
    unittest.addModuleCleanup(stack.close)
    data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    manifest = EXAMPLES / "hub-and-spoke.yaml"
    command = [SPANMQ, "dev", "-f", str(manifest), "--port", "0", "--data", str(data)]
    quiet = {**os.environ, "SPANMQ_LOG": "error"}
    dev = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=quiet))
    stack.callback(dev.terminate)
    assert dev.stdout is not None and dev.stdout.readline() == b"ready\n"
    for name, broker in json.loads((data / "network.json").read_text())["brokers"].items():
        addresses[name] = broker["addresses"][0]


def run(*command: str) -> str:
    return subprocess.check_output(command, text=True, timeout=PATIENCE)


class GeneratedStubs(unittest.TestCase):
    def stub(self, broker: str) -> BrokerStub:
        channel = grpc.insecure_channel(addresses[broker], [("grpc.enable_http_proxy", 0)])
        self.addCleanup(channel.close)
        return BrokerStub(channel)

    def subscribe(self, broker: str, pattern: str) -> Iterator[api.Delivery]:
        request = api.ConsumeRequest(subscribe=api.Subscribe(destination=pattern))
        responses = self.stub(broker).Consume(iter([request]), timeout=PATIENCE)
        self.assertEqual(next(responses).subscribed.broker, broker)
        return (delivery for response in responses for delivery in response.deliveries)

    def publish(self, destination: str, body: bytes) -> str:
        request = api.PublishRequest(message=api.Message(destination=destination, body=body))
        return self.stub("a").Publish(request, timeout=PATIENCE).id

    def test_each_subscriber_gets_one_copy_in_order(self) -> None:
        subscribers = [self.subscribe(broker, "topic:stream.*") for broker in "cd"]
        bodies = [str(n).encode() for n in range(200)]
        requests = (
            api.ProduceRequest(messages=[api.Message(destination="topic:stream.x", body=body)])
            for body in bodies
        )
        responses = self.stub("a").Produce(requests, timeout=PATIENCE)
        ids = [outcome.id for response in responses for outcome in response.outcomes]
        sent = [*zip(ids, bodies, strict=True), (self.publish("topic:stream.y", b"end"), b"end")]
        for deliveries in subscribers:
            self.assertEqual([(d.id, d.body) for d in islice(deliveries, len(sent))], sent)

    def test_the_largest_body_fits_a_default_channel(self) -> None:
        deliveries = self.subscribe("c", "topic:large")
        body = os.urandom(3 << 20)
        self.publish("topic:large", body)
        self.assertTrue(next(deliveries).body == body)

    def test_a_stub_reads_what_the_command_packed(self) -> None:
        deliveries = self.subscribe("d", "topic:mixed")
        printed = run(SPANMQ, "pub", "topic:mixed", "é", "-H", "k=v", "-s", addresses["a"])
        got = next(deliveries)
        self.assertEqual((got.id, got.body.decode()), (printed.strip(), "é"))
        self.assertEqual(got.headers["k"].text, "v")

    def test_an_error_carries_its_reason(self) -> None:
        with self.assertRaises(grpc.RpcError) as raised:
            self.publish("prices", b"")
        call = raised.exception
        assert isinstance(call, grpc.Call)
        self.assertEqual(call.code(), grpc.StatusCode.INVALID_ARGUMENT)
        info = ErrorInfo()
        self.assertTrue(rpc_status.from_call(call).details[0].Unpack(info))
        self.assertEqual((info.domain, info.reason), ("spanmq.io", "INVALID_NAME"))

    def test_the_example_works(self) -> None:
        lines = run(sys.executable, str(EXAMPLES / "prices.py"), addresses["c"]).splitlines()
        self.assertEqual((lines[0], lines[2]), ("subscribed on c", "topic:prices.gold 2412.50"))
