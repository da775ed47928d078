"""A load, and the systems that take turns under it."""

from __future__ import annotations

import json
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from usage import cpu_seconds

# How much longer than its round a client may take.
PATIENCE_SECONDS = 180
Report = dict[str, float]


@dataclass(frozen=True)
class Load:
    size: int = 128
    # Unconfirmed messages to a queue; with none, transient messages to a topic.
    inflight: int = 0
    # Messages a second; with none, flat out.
    rate: int = 0
    # For the Java client: so many threads send, each of which waits for every confirm.
    threads: int = 0
    # So many producers, each with its own connection, queue and worker. The home is then on a.
    services: int = 0
    # How many copies of its queues the home keeps.
    replicas: int = 1

    def flags(self, seconds: float) -> list[str]:
        flags = ["--size", str(self.size), "--duration", f"{seconds * 1000:.0f}ms"]
        flags += ["--inflight", str(self.inflight), "--prefetch", "1024"] if self.inflight else []
        if self.services:
            flags += ["--producers", str(self.services), "--destinations", str(self.services)]
        return flags + (["--rate", str(self.rate)] if self.rate else [])

    def endpoints(self, addresses: dict[str, str]) -> list[str]:
        return ["--pub", addresses["a"], *(f"--sub={addresses[at]}" for at in self.consumers())]

    def consumers(self) -> str:
        return "c" if self.inflight else "cd"


# Runs a round of so many seconds, and gives its report and the client's CPU seconds.
Client = Callable[[float], tuple[Report, float]]


def client_process(command: list[str], load: Load) -> Client:
    def run(seconds: float) -> tuple[Report, float]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        whole, limit = [*command, *load.flags(seconds)], seconds + PATIENCE_SECONDS
        try:
            done = subprocess.run(whole, stdout=subprocess.PIPE, check=True, timeout=limit)
        except subprocess.SubprocessError as failure:
            sys.exit(f"bench: {failure}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return json.loads(done.stdout), used

    return run


@dataclass
class Contender:
    """A running network, its client, and its results so far."""

    name: str
    client: Client
    server_pids: list[int]
    # Tells apart the clients of one system. The best of them stands for it.
    variant: str = ""
    rounds: list[Report] = field(default_factory=list)

    def run(self, seconds: float) -> Report:
        before = cpu_seconds(self.server_pids)
        report, client_seconds = self.client(seconds)
        used = {
            "brokerCpuUs": cpu_seconds(self.server_pids) - before,
            "clientCpuUs": client_seconds,
        }
        report |= {
            key: round(it * 1e6 / max(report["published"], 1), 3) for key, it in used.items()
        }
        self.rounds.append(report)
        if report["lost"] or report["duplicates"]:
            sys.exit(f"bench: {self.label()} lost or doubled messages: {json.dumps(report)}")
        return report

    def label(self) -> str:
        return f"{self.name}, {self.variant}" if self.variant else self.name

    def median(self, key: str) -> float:
        return median(report[key] for report in self.rounds)


def on_threads(name: str, command: list[str], load: Load, pids: list[int]) -> list[Contender]:
    """A peer, with its client both ways."""
    variants = {"client on one thread": command, "client on all cores": [*command, "--threads"]}
    return [Contender(name, client_process(it, load), pids, how) for how, it in variants.items()]


def take_turns(title: str, contenders: Sequence[Contender], rounds: int, seconds: float) -> None:
    for _ in range(rounds):
        for contender in contenders:
            contender.run(seconds)
    width = max(len(contender.label()) for contender in contenders)
    print(f"\n{title}; medians of {rounds} rounds of {seconds:g} s\n")
    print(f"{'':{width}}  messages/s     p50 µs     p99 µs  broker CPU µs  client CPU µs")
    for c in contenders:
        print(
            f"{c.label():{width}}  {c.median('rate'):10,.0f}  {c.median('p50Us'):9,.0f}"
            f"  {c.median('p99Us'):9,.0f}  {c.median('brokerCpuUs'):13.2f}"
            f"  {c.median('clientCpuUs'):13.2f}",
            flush=True,
        )
