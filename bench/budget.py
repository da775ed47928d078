"""Long jobs beside another queue, many idempotency keys and many queues, in brokers with 256 MiB.

Clients are at broker a, and their home is b. It reads memory from /proc, and so needs Linux.
"""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from servers import Dev, arguments, with_memory, workspace, write_manifest
from usage import memory_mib

# The step, its messages, and the replicas of the home.
JOBS = (
    ("select", 400_000, 1),
    ("select", 4_000_000, 3),
    ("redrive", 1_000_000, 1),
    ("redrive", 1_000_000, 3),
)
# 20,000 a second, for the ten minutes of the default window.
KEYS = 12_000_000
# In seconds: five minutes longer than commits and producers are remembered, and then nearly all of
# that is repeated.
WINDOW = (7_500, 7_190)
# The first lot fills the tables that have a fixed size, such as that of `stats`.
QUEUES = (35_000, 45_000)
SETTLE_SECONDS = 5
UPSETS = re.compile(r"bridge down|this replica leads|no longer leads")


@dataclass
class Network:
    dev: Dev
    load_client: str

    def load(self, step: str, count: int) -> list[float]:
        command = [self.load_client, "budget", self.dev.address("a"), step, str(count)]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if done.returncode != 0:
            sys.exit(f"bench: {step} failed:\n{self.dev.server.log.read_text()[-4000:]}")
        return [float(figure) for figure in done.stdout.split()]

    def upsets(self) -> int:
        return len(UPSETS.findall(self.dev.server.log.read_text()))


@contextmanager
def network(
    args: argparse.Namespace, replicas: int = 1, memory: str = "256Mi"
) -> Iterator[Network]:
    spec = {
        "brokers": [{"name": "a"}, {"name": "b", "replicas": replicas}],
        "links": [{"from": "a", "to": "b"}],
        "defaultHome": "b",
        "destinations": [{"match": "queue:tenant.>", "whenExpired": "Drop"}],
        **with_memory(memory),
    }
    with workspace(args.data) as (stack, folder):
        dev = Dev.start(stack, folder, [args.spanmq], write_manifest(folder, spec))
        yield Network(dev, args.load_client)


def jobs(args: argparse.Namespace) -> None:
    print("\njob       messages  replicas  seconds  quiet p99  busy p99  ratio  longest  upsets")
    for step, count, replicas in JOBS:
        with network(args, replicas) as it:
            before = it.upsets()
            seconds, quiet, busy, longest = it.load(step, count)
            print(
                f"{step:7}  {count:9,}  {replicas:8}  {seconds:7.2f}  {quiet:9.2f}  {busy:8.2f}"
                f"  {busy / quiet:5.1f}  {longest:7.1f}  {it.upsets() - before:6}",
                flush=True,
            )
    print("Round trips of another queue are in ms. An upset is an election or a bridge down.")


def keys(args: argparse.Namespace) -> None:
    with network(args) as it:
        (rate,) = it.load("keys", KEYS)
        peak = memory_mib(it.dev.pid("b"), "VmHWM")
        os.kill(it.dev.pid("b"), signal.SIGKILL)
        it.dev.wait_until_ready(restarts=1)
        it.load("repeat", KEYS)
        print(f"\n{KEYS:,} keys: {rate:,.0f} a second, peak {peak:.0f} MiB, known after SIGKILL")


def window(args: argparse.Namespace) -> None:
    print("\nremembered  slowest minute, a second  peak MiB  start, s")
    for kind in ("producers", "commits"):
        with workspace(args.data) as (_, folder):
            command = [args.load_client, "repeats", str(folder), kind]
            with subprocess.Popen([*command, *map(str, WINDOW)], stdout=subprocess.PIPE) as load:
                assert load.stdout
                figures = [float(figure) for figure in load.stdout.read().split()]
                peak_mib = os.wait4(load.pid, 0)[2].ru_maxrss / 1024
            if not figures:
                sys.exit(f"bench: {kind} failed")
            print(f"{kind:10}  {figures[0]:24,.0f}  {peak_mib:8.0f}  {figures[1]:8.1f}", flush=True)


def queues(args: argparse.Namespace) -> None:
    # Otherwise the trace would still be growing to its fixed size.
    os.environ["SPANMQ_TRACE_STEPS"] = "1000"
    print()
    for step, what in (("empty-queues", "empty"), ("queues", "with a message")):
        with network(args, memory="1Gi") as it:
            sizes = []
            for count in QUEUES:
                it.load(step, count)
                time.sleep(SETTLE_SECONDS)
                sizes.append(memory_mib(it.dev.pid("b"), "RssAnon"))
            print(f"an idle queue, {what}: {(sizes[1] - sizes[0]) * 2**20 / QUEUES[1]:,.0f} bytes")


def main() -> None:
    parts = {part.__name__: part for part in (jobs, keys, queues, window)}
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=parts, help="`window` is long, and runs only if named")
    args = parser.parse_args()
    for name in [args.only] if args.only else ["jobs", "keys", "queues"]:
        parts[name](args)


if __name__ == "__main__":
    main()
