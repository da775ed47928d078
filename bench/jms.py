"""The Java program on ActiveMQ's client, which is the same for ActiveMQ and for spanmq."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from contender import PATIENCE_SECONDS, Client, Contender, Load, Report
from usage import cpu_seconds

SOURCE = Path(__file__).resolve().parent / "activemq-load" / "Load.java"


@dataclass(frozen=True)
class JavaClients:
    # For a topic and for a queue.
    processes: dict[bool, subprocess.Popen[str]]
    log: Path

    @classmethod
    def start(
        cls, stack: ExitStack, folder: Path, home: Path, addresses: dict[str, str]
    ) -> JavaClients:
        """`home` is ActiveMQ's."""
        classes, log = f"{home}/lib/*:{folder}", folder / "clients.log"
        subprocess.run(["javac", "-cp", classes, "-d", folder, SOURCE], check=True)

        def start(kind: str, brokers: str) -> subprocess.Popen[str]:
            command = ["java", "-cp", classes, "Load", kind, *(addresses[at] for at in brokers)]
            with log.open("a") as errors:
                pipe = subprocess.PIPE
                java = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True)
            stack.enter_context(java)
            stack.callback(java.kill)
            return java

        return cls({False: start("topic", "acd"), True: start("queue", "ac")}, log)

    def client(self, load: Load) -> Client:
        java = self.processes[load.inflight > 0]

        def run(seconds: float) -> tuple[Report, float]:
            before = cpu_seconds([java.pid])
            words = (load.size, round(seconds * 1000), load.inflight, load.threads)
            print(*words, file=java.stdin, flush=True)
            assert java.stdout is not None
            answered, _, _ = select.select([java.stdout], [], [], seconds + PATIENCE_SECONDS)
            if not answered or not (line := java.stdout.readline()):
                sys.exit(f"bench: the Java client has failed:\n{self.log.read_text()[-4000:]}")
            return json.loads(line), cpu_seconds([java.pid]) - before

        return run


def describe_client(contender: Contender) -> str:
    """How far the Java client is from being what bounds a row."""
    client, brokers = contender.median("clientCpuUs"), contender.median("brokerCpuUs")
    cpus = os.cpu_count() or 1
    return (
        f"{contender.name}: the client takes {client / (client + brokers):.0%} of the CPU that is"
        f" used, and with all {cpus} CPUs to itself would reach {cpus * 1e6 / client:,.0f}"
        f" messages/s; a sending thread is busy {contender.median('senderBusy'):.0%} of the time"
    )
