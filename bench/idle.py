"""One broker of each system with nothing to do: its start, its memory and its timers."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import activemq
import nats
from servers import Dev, lone_broker
from usage import memory_mib, wakeups

STARTS = 3
# Starts a broker in a folder, waits until it serves, and gives its process.
Start = Callable[[ExitStack, Path], int]


def start_spanmq(program: str) -> Start:
    """The time is that of `spanmq dev`, which plans the network and then starts the broker."""
    return lambda stack, folder: Dev.start(stack, folder, [program], lone_broker(folder)).pid("a")


def start_nats(program: str) -> Start:
    return lambda stack, folder: nats.start_server(stack, folder, program, "a", "").process.pid


def start_activemq(home: Path) -> Start:
    def start(stack: ExitStack, folder: Path) -> int:
        server = activemq.start_server(stack, folder, home, "a", activemq.free_address())
        activemq.wait_until_started(server)
        return server.process.pid

    return start


def measure(parent: Path, starts: dict[str, Start], seconds: float) -> dict[str, dict[str, float]]:
    ready_ms: dict[str, list[float]] = {name: [] for name in starts}
    for turn in range(1, STARTS + 1):
        with ExitStack() as stack:
            pids = {}
            for name, start in starts.items():
                began = time.monotonic()
                pids[name] = start(stack, Path(tempfile.mkdtemp(dir=parent)))
                ready_ms[name].append((time.monotonic() - began) * 1000)
            if turn == STARTS:
                results = watch(pids, seconds)
    print(f"\nan idle broker; the median of {STARTS} starts, then {seconds:g} s of rest\n")
    print(f"{'':10}  ready in ms  resident MiB  its own MiB  wake-ups/s")
    for name in starts:
        it = results[name]
        it["readyMs"] = round(median(ready_ms[name]))
        print(
            f"{name:10}  {it['readyMs']:11,.0f}  {it['residentMib']:12.1f}  {it['ownMib']:11.1f}"
            f"  {it['wakeupsPerSecond']:10.1f}"
        )
    return results


def watch(pids: dict[str, int], seconds: float) -> dict[str, dict[str, float]]:
    time.sleep(seconds / 2)
    before = {name: wakeups(pid) for name, pid in pids.items()}
    time.sleep(seconds / 2)
    return {
        name: {
            "residentMib": round(memory_mib(pid, "VmRSS"), 1),
            "ownMib": round(memory_mib(pid, "RssAnon"), 1),
            "wakeupsPerSecond": max(wakeups(pid) - before[name], 0) / (seconds / 2),
        }
        for name, pid in pids.items()
    }
