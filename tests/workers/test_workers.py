"""The example workers, each against a real broker."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from threading import Timer
from typing import Any

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SPANMQ = os.environ["SPANMQ"]
PATIENCE = 90
QUEUE = "queue:orders.new"
DEAD = "queue:dead.orders.new"
RULE = {
    "match": QUEUE,
    "maxDeliveries": 3,
    "deadLetter": "queue:dead.{name}",
    "redelivery": {"delay": "10ms"},
}
MANIFEST = {
    "apiVersion": "spanmq.io/v1alpha1",
    "kind": "BrokerNetwork",
    "metadata": {"name": "workers"},
}
# A worker is at work on this order until its output is read, which is more than a pipe holds.
LARGE = "x" * (1 << 20)


class Workers(unittest.TestCase):
    rule = RULE

    def setUp(self) -> None:
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        self.data = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        manifest = self.data / "network.yaml"
        spec = {"brokers": [{"name": "a"}], "destinations": [self.rule]}
        manifest.write_text(json.dumps({**MANIFEST, "spec": spec}))
        dev = self.start(SPANMQ, "dev", f"-f{manifest}", "--port=0", f"--data={self.data}/dev")
        self.assertEqual(self.read(dev), "ready\n")
        self.address: str = self.broker()["addresses"][0]

    def start(self, *command: str) -> subprocess.Popen[str]:
        """The process is ended after PATIENCE, so that no read of its output waits for ever."""
        env = {**os.environ, "SPANMQ_LOG": "error", "no_grpc_proxy": "127.0.0.1"}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=env, text=True)
        self.stack.enter_context(process)
        self.stack.callback(process.terminate)
        watchdog = Timer(PATIENCE, process.terminate)
        watchdog.start()
        self.stack.callback(watchdog.cancel)
        return process

    def read(self, process: subprocess.Popen[str], most: int = -1) -> str:
        assert process.stdout is not None
        return process.stdout.readline(most)

    def broker(self) -> dict[str, Any]:
        return dict(json.loads((self.data / "dev/network.json").read_text())["brokers"]["a"])

    def spanmq(self, *arguments: str, given: str = "") -> list[Any]:
        command = [SPANMQ, *arguments, "-o", "json", "-s", self.address]
        printed = subprocess.check_output(command, input=given, text=True, timeout=PATIENCE)
        return [json.loads(line) for line in printed.splitlines()]

    def order(self, item: str) -> None:
        self.spanmq("pub", QUEUE, "--key=table-4", given=json.dumps({"item": item}))

    def is_up(self) -> bool:
        command = [SPANMQ, "queue", "ls", "-s", self.address]
        return subprocess.run(command, capture_output=True, timeout=PATIENCE).returncode == 0

    def is_drained(self) -> bool:
        (listed,) = self.spanmq("queue", "ls", QUEUE)
        return not any(queue["depth"] + queue["inflight"] for queue in listed["queues"])

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)

    def check(self, *command: str) -> None:
        # A worker that dies at work has not acknowledged.
        self.order(LARGE)
        worker = self.start(*command, self.address)
        self.assertEqual(self.read(worker, 10), "invoiced x")
        worker.kill()
        worker = self.start(*command, self.address)
        self.assertTrue(self.read(worker) == f"invoiced {LARGE}\n")

        # A failure is a nack, and the worker goes on.
        self.spanmq("pub", QUEUE, "not an order", "--key=table-4")
        self.order("tea")
        self.assertEqual(self.read(worker), "invoiced tea\n")
        (dead,) = self.spanmq("sub", DEAD, "--count=1")
        reason = dead["headers"]["spanmq-dead-reason"]
        self.assertEqual((dead["body"], reason), ("not an order", "nacked"))
        self.wait_until(self.is_drained)

        # It outlives its broker. An acknowledgement that was on its way may be lost with it.
        os.kill(self.broker()["pids"][0], signal.SIGKILL)
        self.wait_until(self.is_up)
        self.order("milk")
        line = self.read(worker)
        self.assertEqual(self.read(worker) if "tea" in line else line, "invoiced milk\n")
        self.wait_until(self.is_drained)

        # It stays away when it is told to.
        (listed,) = self.spanmq("clients")
        (client,) = listed["consumers"]
        self.spanmq("clients", "quit", client["id"])
        self.assertEqual(worker.wait(PATIENCE), 0)

    def test_python(self) -> None:
        self.check(sys.executable, str(EXAMPLES / "orders.py"))

    def test_go(self) -> None:
        self.check(os.environ["GO_WORKER"])

    def test_node(self) -> None:
        self.check("node", str(EXAMPLES / "node/orders.js"))


class SlowWorkers(Workers):
    rule = RULE | {"ackTimeout": "1s", "maxDeliveries": 0}

    def check(self, *command: str) -> None:
        """A worker whose job has timed out does not run what another has done meanwhile."""
        self.order(LARGE)
        self.spanmq("pub", QUEUE, json.dumps({"item": "tea"}))
        worker = self.start(*command, self.address)
        self.assertEqual(self.read(worker, 10), "invoiced x")
        self.spanmq("sub", QUEUE, "--count=2")
        self.order("milk")
        self.read(worker)
        self.assertEqual(self.read(worker, 100), "invoiced milk\n")
