"""Retained topics on one broker with 256 MiB: a replay of 128-byte messages beside JetStream's
ordered consumers, the time to start at a time or an ID, and the memory for last values.

It reads memory from /proc, and so needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import nats
from servers import Dev, arguments, lone_broker, with_memory, workspace
from usage import memory_mib

BUDGET_MIB = 256
RULES = [
    {"match": "topic:replay", "retain": {"maxAge": "1d"}},
    {"match": "topic:values.>", "keepLast": True},
]
Figures = dict[str, float]


def step(client: list[str], name: str, count: int) -> Figures:
    done = subprocess.run([*client, name, str(count)], stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(f"bench: the step {name} of {Path(client[0]).name} failed")
    figures: Figures = json.loads(done.stdout)
    return figures


@contextmanager
def broker(args: argparse.Namespace) -> Iterator[tuple[Dev, list[str]]]:
    """A new broker, and the command of its client."""
    with workspace(args.data) as (stack, folder):
        manifest = lone_broker(folder, destinations=RULES, **with_memory(f"{BUDGET_MIB}Mi"))
        dev = Dev.start(stack, folder, [args.spanmq], manifest)
        yield dev, [args.load_client, "retention", dev.address("a")]


def judge(what: str, figure: float, goal: float, *, is_limit: bool) -> None:
    met = figure <= goal if is_limit else figure >= goal
    print(f"{what}: {figure:.2f}; the goal of {goal:g} is {'met' if met else 'MISSED'}", flush=True)


def replay(args: argparse.Namespace) -> None:
    count, found = args.messages, nats.find()
    print(f"\na replay of {count:,} messages; medians of {args.rounds} rounds\n", flush=True)
    with broker(args) as (_, ours), workspace(args.data) as (stack, folder):
        step(ours, "fill", count)
        readers = {"spanmq": (ours, "replay")}
        if found:
            store = f'jetstream {{store_dir: "{folder}"}}'
            server = nats.start_server(stack, folder, found[0], "a", store)
            address = server.wait_for(r"Listening for client connections on (\S+)\n")
            theirs = [str(args.peer_load / "nats-replay"), address]
            step(theirs, "fill", count)
            readers |= {f"JetStream {found[1]}, {how}": (theirs, how) for how in ("push", "pull")}
        rounds = [
            {name: count / step(*how, count)["seconds"] for name, how in readers.items()}
            for _ in range(args.rounds)
        ]
    rates = {name: median(it[name] for it in rounds) for name in readers}
    for name, rate in rates.items():
        print(f"{name:28}{rate:12,.0f} messages/s")
    if found:
        ratio = rates.pop("spanmq") / max(rates.values())
        judge("rate, spanmq / the faster ordered consumer", ratio, 5, is_limit=False)


def start(args: argparse.Namespace) -> None:
    print("\nfrom subscribing to the first message; medians over the whole topic\n", flush=True)
    times = []
    for count in (args.messages // 100, args.messages):
        with broker(args) as (_, ours):
            step(ours, "fill", count)
            times.append(step(ours, "start", count))
        at_time, at_id = (times[-1][key] * 1e3 for key in ("time", "id"))
        print(f"{count:12,} retained: {at_time:.2f} ms at a time, {at_id:.2f} ms after an ID")
    for key in ("time", "id"):
        ratio = times[1][key] / times[0][key]
        judge(f"start by {key}, 100 times as many retained", ratio, 2, is_limit=True)


def values(args: argparse.Namespace) -> None:
    count = args.messages // 10
    print(f"\n{count:,} last values, read back after SIGKILL\n", flush=True)
    with broker(args) as (dev, ours):
        fill = step(ours, "fill-values", count)["seconds"]
        peak = memory_mib(dev.pid("a"), "VmHWM")
        os.kill(dev.pid("a"), signal.SIGKILL)
        dev.wait_until_ready(restarts=1)
        read = step(ours, "read-values", count)["seconds"]
        peak = max(peak, memory_mib(dev.pid("a"), "VmHWM"))
    print(f"published in {fill:.1f} s, read in {read:.1f} s")
    judge("peak MiB", peak, BUDGET_MIB, is_limit=True)


def main() -> None:
    cases = {"replay": replay, "start": start, "values": values}
    parser = arguments(__doc__)
    parser.add_argument("--case", choices=cases, action="append", help="only this")
    parser.add_argument(
        "--messages", type=int, metavar="N", help="10 million; there are a tenth as many values"
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="of the replay")
    parser.add_argument("--quick", action="store_true", help="with 200,000 messages")
    parser.set_defaults(messages=200_000 if parser.parse_args().quick else 10_000_000)
    args = parser.parse_args()
    if args.messages < 1_000:
        parser.error("--messages must be 1,000 or more")
    for name in args.case or cases:
        cases[name](args)


if __name__ == "__main__":
    main()
