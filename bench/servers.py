"""Starting and stopping the servers that the benchmarks measure."""

from __future__ import annotations

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

START_SECONDS = 120
STOP_SECONDS = 15
HUB_AND_SPOKE = Path(__file__).resolve().parent.parent / "examples" / "hub-and-spoke.yaml"


def arguments(description: str | None) -> argparse.ArgumentParser:
    """With the flags that bench/run gives to every benchmark."""
    parser = argparse.ArgumentParser(description=description)
    for program in ("--spanmq", "--load-client"):
        parser.add_argument(program, required=True, metavar="PATH")
    parser.add_argument("--peer-load", required=True, type=Path, metavar="DIR")
    parser.add_argument("--data", required=True, metavar="DIR", help="a folder on a real disk")
    return parser


def write_manifest(folder: Path, spec: dict[str, object]) -> Path:
    head = {"apiVersion": "spanmq.io/v1alpha1", "kind": "BrokerNetwork"}
    path = folder / "network.yaml"
    path.write_text(json.dumps({**head, "metadata": {"name": "bench"}, "spec": spec}))
    return path


def with_memory(limit: str) -> dict[str, object]:
    """The part of a manifest that sets each broker's budget."""
    return {"template": {"resources": {"limits": {"memory": limit}}}}


def lone_broker(folder: Path, **more: object) -> Path:
    return write_manifest(folder, {"brokers": [{"name": "a"}], **more})


@contextmanager
def workspace(parent: str) -> Iterator[tuple[ExitStack, Path]]:
    """A folder, and a stack for servers. Both are cleared away at the end, or on a signal."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=parent))
        yield stack, Path(folder).resolve()


@dataclass
class Server:
    """A process with its output in a file."""

    process: subprocess.Popen[bytes]
    log: Path

    @classmethod
    def start(cls, stack: ExitStack, log: Path, command: list[str]) -> Server:
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output)
        server = cls(process, log)
        stack.callback(server.stop)
        return server

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        self.process.kill()
        self.process.wait()

    def wait_for(self, pattern: str, times: int = 1) -> str:
        """The group of the pattern, once the log has it so many times."""
        deadline = time.monotonic() + START_SECONDS
        while len(found := re.findall(pattern, self.log.read_text(), re.MULTILINE)) < times:
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"bench: a server did not start:\n{self.log.read_text()}")
            time.sleep(0.002)
        return str(found[0])


@dataclass
class Dev:
    """A network under `spanmq dev`."""

    server: Server
    data: Path

    @classmethod
    def start(
        cls, stack: ExitStack, folder: Path, spanmq: Sequence[str], manifest: Path, *flags: str
    ) -> Dev:
        """`spanmq` is the program, after any that is to run it."""
        data = folder / "spanmq"
        command = [*spanmq, "dev", "-f", str(manifest), "--data", str(data), "--port", "0", *flags]
        dev = cls(Server.start(stack, folder / "spanmq.log", command), data)
        dev.wait_until_ready()
        return dev

    def wait_until_ready(self, restarts: int = 0) -> None:
        self.server.wait_for(r"^(ready)$", restarts + 1)

    def address(self, broker: str) -> str:
        return str(self._first(broker, "addresses"))

    def pid(self, broker: str) -> int:
        return int(self._first(broker, "pids"))

    def pids(self) -> list[int]:
        """Of every replica of every broker."""
        return [pid for broker in self._brokers().values() for pid in broker["pids"]]

    def leader_address(self, spanmq: str, broker: str) -> str:
        """A follower would pass its clients on, at a cost."""
        command = [spanmq, "topology", "-s", self.address(broker), "-o", "json"]
        shown = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        leader = next(it for it in shown["brokers"] if it["name"] == broker)["leader"] or 0
        return str(self._brokers()[broker]["addresses"][leader])

    def _first(self, broker: str, key: str) -> str | int:
        first: str | int = self._brokers()[broker][key][0]
        return first

    def _brokers(self) -> dict[str, dict[str, list[Any]]]:
        return dict(json.loads((self.data / "network.json").read_text())["brokers"])


def start_sidecar(stack: ExitStack, log: Path, spanmq: str, upstream: str) -> tuple[Server, str]:
    command = [spanmq, "sidecar", "-s", upstream, "--listen", "127.0.0.1:0"]
    sidecar = Server.start(stack, log, command)
    return sidecar, sidecar.wait_for(r"^listening on (\S+)\n")
