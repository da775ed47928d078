"""`spanmq dev` with the hub b, which is the default home, and the spokes a, c and d."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

SPANMQ = os.environ["SPANMQ"]
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PATIENCE = 60

T = TypeVar("T")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, text: str) -> Address:
        host, port = text.rsplit(":", 1)
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def wait_for(what: str, condition: Callable[[], T | None]) -> T:
    """Gives the condition's first value that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return value


class Network:
    """It runs from `start`, in a `setUpModule`, until the module's tests have ended."""

    def __init__(self, replicas: int = 1, **spec: object) -> None:
        self.spec = {
            "brokers": [{"name": it, "replicas": replicas if it == "b" else 1} for it in "abcd"],
            "links": [{"from": it, "to": "b"} for it in "acd"],
            "defaultHome": "b",
            **spec,
        }
        self.stack = ExitStack()
        self.sidecars: dict[tuple[str, ...], Address] = {}

    def start(self) -> None:
        unittest.addModuleCleanup(self.stack.close)
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        manifest, data = self.folder / "network.yaml", self.folder / "data"
        head = {"apiVersion": "spanmq.io/v1alpha1", "kind": "BrokerNetwork"}
        manifest.write_text(json.dumps({**head, "metadata": {"name": "test"}, "spec": self.spec}))
        ready = self.spawn("dev", "-f", str(manifest), "--data", str(data), "--port", "0")
        assert ready == "ready\n", self.log()

    def spawn(self, *arguments: str) -> str:
        """Starts a command that goes on running, and gives its first line."""
        with (self.folder / "log").open("a") as log:
            command = [SPANMQ, *arguments]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        self.stack.enter_context(process)
        self.stack.callback(process.terminate)
        assert process.stdout is not None
        return process.stdout.readline()

    def log(self) -> str:
        """What the brokers and sidecars have logged."""
        return (self.folder / "log").read_text(errors="replace")

    def broker(self, name: str) -> dict[str, Any]:
        return dict(json.loads((self.folder / "data/network.json").read_text())["brokers"][name])

    def address(self, broker: str) -> Address:
        return Address.of(self.broker(broker)["addresses"][0])

    def sidecar(self, broker: str, *flags: str) -> Address:
        """One whose upstream is this broker."""
        key = (broker, *flags)
        if key not in self.sidecars:
            upstream = ",".join(self.broker(broker)["addresses"])
            line = self.spawn("sidecar", "-s", upstream, "--listen", "127.0.0.1:0", *flags)
            self.sidecars[key] = Address.of(line.split()[-1])
        return self.sidecars[key]

    def kill(self, name: str) -> None:
        """Ends a broker's leader with SIGKILL, and waits until it has been started again."""
        broker = wait_for(
            "a leader", lambda: it if (it := self.broker(name))["leader"] is not None else None
        )
        leader, pid = broker["leader"], broker["pids"][broker["leader"]]
        os.kill(pid, signal.SIGKILL)
        wait_for("its restart", lambda: self.broker(name)["pids"][leader] not in (pid, None))

    def spanmq(self, *arguments: str, at: str = "a") -> str:
        """Runs a command at a broker, and gives what it has printed."""
        command = [SPANMQ, *arguments, "-s", str(self.address(at))]
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, text=True, timeout=PATIENCE
        )


class Guarded(Network):
    """The broker b alone, with three replicas, TLS, and the users till, once and small."""

    # A STOMP frame has these escaped, and a CONNECT frame does not.
    PASSWORD = "open: \\sesame"

    def __init__(self, allowed: str = "queue:orders.>") -> None:
        users = {"till": {}, "once": {"connections": 1}, "small": {"storedBytes": "1Ki"}}
        rules = [
            {
                "user": user,
                "passwordSecretRef": {"name": "mq", "key": "password"},
                "publish": [allowed],
                "consume": [allowed],
                "limits": limits,
            }
            for user, limits in users.items()
        ]
        super().__init__(brokers=[{"name": "b", "replicas": 3}], links=[], access={"rules": rules})

    def spawn(self, *arguments: str) -> str:
        keys, secret = self.folder / "keys.json", self.folder / "mq"
        keys.write_text('{"keys": []}')
        secret.mkdir()
        (secret / "password").write_text(self.PASSWORD)
        flags = ("--tls", "--token-keys", str(keys), "--secrets", str(self.folder))
        return super().spawn(*arguments, *flags)

    def replicas(self) -> list[Address]:
        return [Address.of(it) for it in self.broker("b")["addresses"]]

    def ca(self) -> str:
        return str(self.folder / "data/tls/ca.crt")
