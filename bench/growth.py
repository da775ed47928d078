"""Shows how the brokers' CPU for one delivery grows with what else they hold, from a to c.

It then times small messages on bridges that are full of large ones.
"""

from __future__ import annotations

import argparse
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import rounds
from contender import Load
from ours import Spanmq
from servers import arguments, with_memory, workspace, write_manifest
from usage import cpu_seconds

# The flag that grows, from and to, and the other flags of `load rounds`.
SHAPES = {
    "subscriptions": ("--unrelated", 1_000, 100_000, "--rounds 3000"),
    "queues": ("--destinations", 100, 10_000, "--rounds 1000 --queues"),
    "subscribers": ("--subscribers", 10, 1_000, "--rounds 300 --destinations 1 --round 10"),
    "connections": ("--destinations", 100, 10_000, "--rounds 1000 --streams 1"),
}
# The default budget has no room for 100,000 streams on one broker.
ROOMY = {
    "brokers": [{"name": it} for it in "abcd"],
    "links": [{"from": spoke, "to": "b"} for spoke in "acd"],
    **with_memory("4Gi"),
}


def cpu_us(args: argparse.Namespace, folder: Path, flags: list[str]) -> float:
    with ExitStack() as stack:
        network = Spanmq.start(stack, folder, args, manifest=write_manifest(folder, ROOMY))
        ends = ["--pub", network.addresses["a"], "--sub", network.addresses["c"]]
        command = [args.load_client, "rounds", *ends, *flags]
        seconds, deliveries = rounds.measure(command, lambda: cpu_seconds(network.pids))
    return seconds * 1e6 / deliveries


def grow(args: argparse.Namespace, folder: Path, shape: str) -> None:
    flag, few, many, others = SHAPES[shape]
    runs = [
        [cpu_us(args, folder, [flag, str(count), *others.split()]) for count in (few, many)]
        for _ in range(args.rounds)
    ]
    small, large = (median(costs) for costs in zip(*runs, strict=True))
    ratios = [large / small for small, large in runs]
    print(
        f"{shape}: {small:.2f} µs with {few:,}, {large:.2f} µs with {many:,}:"
        f" {large / small:.2f} ({min(ratios):.2f} to {max(ratios):.2f}); the goal is 2 at most",
        flush=True,
    )


def beside_large_messages(args: argparse.Namespace, folder: Path, rate: int) -> None:
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        network = Spanmq.start(stack, folder, args)
        large = network.contender(Load(size=3 << 20, rate=rate), "large")
        small = network.contender(Load(rate=200), "small")
        for _ in range(args.rounds):
            stream = pool.submit(large.run, 5.5)
            small.run(5)
            stream.result()
    print(
        f"beside {large.median('rate'):.0f} messages of 3 MiB a second, a small one takes"
        f" {small.median('p50Us') / 1000:.1f} ms at p50 and {small.median('p99Us') / 1000:.1f} ms"
        " at p99; the goal is 20 ms at most"
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--case", choices=[*SHAPES, "large"], action="append", help="only this")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with workspace(args.data) as (_, folder):
        for case in args.case or [*SHAPES, "large"]:
            if case in SHAPES:
                grow(args, folder, case)
            else:
                beside_large_messages(args, folder, rate=20)
                beside_large_messages(args, folder, rate=0)


if __name__ == "__main__":
    main()
