"""A client made only of grpcio's generated stubs, against real brokers."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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

    def test_gzip_is_accepted_and_the_limits_apply_to_what_it_holds(self) -> None:
        command = [SPANMQ, "sidecar", "-s", addresses["a"], "--listen=127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sidecar:
            try:
                assert sidecar.stdout is not None
                for address in addresses["a"], sidecar.stdout.readline().split()[-1]:
                    self.check_gzip(address)
            finally:
                sidecar.terminate()

    def check_gzip(self, address: str) -> None:
        deliveries = self.subscribe("c", "topic:gzip")
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(address, options, grpc.Compression.Gzip) as channel:
            stub = BrokerStub(channel)
            # grpcio sends the first as it is, since it would not shrink.
            bodies = [b"", b"a" * 1000, b"ab" * (1 << 20)]
            messages = [api.Message(destination="topic:gzip", body=body) for body in bodies]
            requests = (api.ProduceRequest(messages=[message]) for message in messages)
            list(stub.Produce(requests, timeout=PATIENCE))
            stub.Publish(api.PublishRequest(message=messages[1]), timeout=PATIENCE)
            self.assertTrue([it.body for it in islice(deliveries, 4)] == [*bodies, bodies[1]])

            bomb = api.PublishRequest(message=api.Message(body=bytes(70 << 20)))
            with self.fails(grpc.StatusCode.INVALID_ARGUMENT, "BODY_TOO_LARGE"):
                stub.Publish(bomb, timeout=PATIENCE)

    def test_a_stub_reads_what_the_command_packed(self) -> None:
        deliveries = self.subscribe("d", "topic:mixed")
        printed = run(SPANMQ, "pub", "topic:mixed", "é", "-H", "k=v", "-s", addresses["a"])
        got = next(deliveries)
        self.assertEqual((got.id, got.body.decode()), (printed.strip(), "é"))
        self.assertEqual(got.headers["k"].text, "v")

    def receive(self, queue: str) -> api.Delivery:
        request = api.ReceiveRequest(destination=queue)
        (delivery,) = self.stub("c").Receive(request, timeout=PATIENCE).deliveries
        return delivery

    def test_a_queue_works_with_unary_calls_on_any_broker(self) -> None:
        sent = self.publish("queue:unary", b"job")
        first = self.receive("queue:unary")
        self.stub("d").Nack(api.NackRequest(tokens=[first.token]), timeout=PATIENCE)
        second = self.receive("queue:unary")
        self.assertEqual((second.id, second.redelivered, second.delivery_count), (sent, True, 2))

        result = api.Message(destination="queue:unary.done", body=b"result")
        commit = api.CommitRequest(id="once", tokens=[second.token], messages=[result])
        ids = [self.stub(broker).Commit(commit, timeout=PATIENCE).ids for broker in "ad"]
        done = self.receive("queue:unary.done")
        self.assertEqual(ids, [[done.id], [done.id]])

        ack = api.AckRequest(tokens=[done.token])
        self.stub("a").Ack(ack, timeout=PATIENCE)
        with self.fails(grpc.StatusCode.FAILED_PRECONDITION, "STALE_TOKEN"):
            self.stub("a").Ack(ack, timeout=PATIENCE)
        listed = json.loads(run(SPANMQ, "queue", "ls", "-o", "json", "-s", addresses["a"]))
        self.assertEqual([q["depth"] + q["inflight"] for q in listed["queues"]], [0, 0])

    def test_an_error_carries_its_reason(self) -> None:
        with self.fails(grpc.StatusCode.INVALID_ARGUMENT, "INVALID_NAME"):
            self.publish("prices", b"")

    @contextmanager
    def fails(self, code: grpc.StatusCode, reason: str) -> Iterator[None]:
        with self.assertRaises(grpc.RpcError) as raised:
            yield
        call = raised.exception
        assert isinstance(call, grpc.Call)
        self.assertEqual(call.code(), code)
        info = ErrorInfo()
        self.assertTrue(rpc_status.from_call(call).details[0].Unpack(info))
        self.assertEqual((info.domain, info.reason), ("spanmq.io", reason))

    def test_the_example_works(self) -> None:
        lines = run(sys.executable, str(EXAMPLES / "prices.py"), addresses["c"]).splitlines()
        self.assertEqual((lines[0], lines[2]), ("subscribed on c", "topic:prices.gold 2412.50"))
