"""Measures what a sidecar costs: its memory when idle, its latency, and its share of the rate.

The same load runs on one broker directly and through sidecars, in turns. It reads memory from
/proc, and so needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from backlog import MANIFEST, memory_mib
from compare import WINDOWS, Contender, print_table
from servers import Dev, Server, workspace

SETTLE_SECONDS = 3
TRANSIENT = ["topic:bench", "--transient"]


def start_sidecar(stack: ExitStack, log: Path, spanmq: str, upstream: str) -> tuple[Server, str]:
    command = [spanmq, "sidecar", "-s", upstream, "--listen", "127.0.0.1:0"]
    sidecar = Server.start(stack, log, command)
    return sidecar, sidecar.wait_for(r"^listening on (\S+)\n")


def print_memory(when: str, sidecar: Server) -> None:
    time.sleep(SETTLE_SECONDS)
    fields = ("VmRSS", "RssAnon", "VmHWM")
    resident, own, peak = (memory_mib(sidecar.process.pid, field) for field in fields)
    print(f"{when}: {resident:.1f} MiB resident, {own:.1f} MiB of it its own; peak {peak:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spanmq", required=True, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--size", default="128", metavar="BYTES")
    parser.add_argument("--duration", default="3s", help="of each round")
    parser.add_argument("--rate", default="1000", metavar="N", help="a second, for the latency")
    parser.add_argument("--data", required=True, metavar="DIR", help="a folder on a real disk")
    args = parser.parse_args()

    with workspace(args.data) as (stack, folder):
        manifest = folder / "network.yaml"
        manifest.write_text(json.dumps(MANIFEST))
        dev = Dev.start(stack, folder, args.spanmq, manifest)
        broker = dev.address("a")
        near, publishing = start_sidecar(stack, folder / "pub.log", args.spanmq, broker)
        far, consuming = start_sidecar(stack, folder / "sub.log", args.spanmq, broker)
        pids = [dev.pid("a"), near.process.pid, far.process.pid]
        paths = {
            "direct": (broker, broker),
            "a sidecar for the producer": (publishing, broker),
            "a sidecar for the consumer": (broker, consuming),
            "a sidecar for each": (publishing, consuming),
        }

        def measure(title: str, load: list[str]) -> list[Contender]:
            command = [args.spanmq, "bench", *load, "-o", "json"]
            contenders = [
                Contender(name, [*command, "--pub", publisher, "--sub", consumer], pids)
                for name, (publisher, consumer) in paths.items()
            ]
            for _ in range(args.rounds):
                for contender in contenders:
                    contender.run(["--size", args.size, "--duration", args.duration])
            print(f"\n{args.size}-byte {title}; medians of {args.rounds} rounds\n")
            print_table(contenders)
            if any(c.total("lost") or c.total("duplicates") for c in contenders):
                sys.exit("bench: messages were lost or doubled, so the figures do not compare")
            return contenders

        print(f"\nsidecars on one broker; {os.cpu_count()} CPUs\n")
        idle = [args.spanmq, "sub", "topic:idle", "-s", consuming]
        Server.start(stack, folder / "idle.log", idle).wait_for(r"^(ready)$")
        print_memory("idle, connected, with one subscriber", far)

        direct, *others = measure(
            f"transient messages, {args.rate} a second", [*TRANSIENT, "--rate", args.rate]
        )
        print()
        for other in others:
            added = other.median("p50Us") - direct.median("p50Us")
            print(f"{other.name} adds {added:.0f} µs at the median")

        for title, load in (("transient", TRANSIENT), ("persistent", ["queue:bench", *WINDOWS])):
            direct, *_, both = measure(f"{title} messages, flat out", load)
            print(f"\n{both.name} / direct: {both.median('rate') / direct.median('rate'):.2f}")

        print()
        print_memory("the producer's sidecar, idle again", near)
        print_memory("the consumer's sidecar, idle again", far)


if __name__ == "__main__":
    main()
