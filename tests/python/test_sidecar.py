"""Generated stubs with no retry code, behind a sidecar whose broker is killed."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import grpc
from spanmq.v1 import broker_pb2 as api
from spanmq.v1.broker_pb2_grpc import BrokerStub
from test_stubs import EXAMPLES, PATIENCE, SPANMQ


class BehindASidecar(unittest.TestCase):
    def setUp(self) -> None:
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        data = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        manifest = str(EXAMPLES / "hub-and-spoke.yaml")
        self.assertEqual(self.start("dev", "-f", manifest, "--port=0", f"--data={data}"), "ready")
        self.hub = json.loads((data / "network.json").read_text())["brokers"]["b"]
        listening = self.start("sidecar", "-s", self.hub["addresses"][0], "--listen=127.0.0.1:0")
        options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
        channel = grpc.insecure_channel(listening.removeprefix("listening on "), options)
        self.stub = BrokerStub(self.stack.enter_context(channel))

    def start(self, *arguments: str) -> str:
        """Starts a server, and returns its first line."""
        quiet = {**os.environ, "SPANMQ_LOG": "error"}
        server = subprocess.Popen([SPANMQ, *arguments], stdout=subprocess.PIPE, env=quiet)
        self.stack.enter_context(server)
        self.stack.callback(server.terminate)
        assert server.stdout is not None
        return server.stdout.readline().decode().strip()

    def publish(self, destination: str, body: bytes) -> str:
        request = api.PublishRequest(message=api.Message(destination=destination, body=body))
        return self.stub.Publish(request, timeout=PATIENCE).id

    def test_streams_and_calls_outlive_the_broker(self) -> None:
        requests: SimpleQueue[api.ConsumeRequest | None] = SimpleQueue()
        self.addCleanup(requests.put, None)
        pulls = api.Subscribe(destination="queue:pulled", prefetch=0)
        requests.put(api.ConsumeRequest(subscribe=pulls, pull=api.Pull(count=1)))
        pulling = self.stub.Consume(iter(requests.get, None), timeout=PATIENCE)
        live = api.ConsumeRequest(subscribe=api.Subscribe(destination="topic:t"))
        listening = self.stub.Consume(iter([live]), timeout=PATIENCE)
        self.assertEqual([next(it).subscribed.broker for it in (pulling, listening)], ["b", "b"])
        receive = api.ReceiveRequest(destination="queue:received")
        receiving = self.stub.Receive.future(receive, timeout=PATIENCE)

        os.kill(self.hub["pids"][0], signal.SIGKILL)
        sent = [self.publish(queue, b"job") for queue in ("queue:pulled", "queue:received")]

        got = [*next(pulling).deliveries, *receiving.result().deliveries]
        self.assertEqual([delivery.id for delivery in got], sent)
        requests.put(api.ConsumeRequest(settle=api.Settle(id=1, tokens=[got[0].token])))
        self.assertEqual(next(pulling).settled, api.Settled(id=1))
        self.stub.Commit(api.CommitRequest(tokens=[got[1].token]), timeout=PATIENCE)

        self.assertEqual(next(listening).gap.reason, api.GAP_REASON_RECONNECTED)
        after = self.publish("topic:t", b"after")
        self.assertEqual(next(d.id for response in listening for d in response.deliveries), after)
