"""A queue with three partitions on three homes, beside a plain one on one home.

The clients use a fourth broker, so that a home does only a home's work.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from contender import Contender, Load, client_process, take_turns
from servers import Dev, arguments, workspace, write_manifest
from usage import cpu_seconds, written_bytes

HOMES = "bcd"
KEYS = 10_000
SYNC_US = 5_000


def start(stack: ExitStack, parent: Path, program: list[str]) -> Dev:
    folder = Path(tempfile.mkdtemp(dir=parent))
    spec: dict[str, object] = {
        "brokers": [{"name": name} for name in f"a{HOMES}"],
        "links": [{"from": "a", "to": home} for home in HOMES],
        "defaultHome": HOMES[0],
        "destinations": [{"match": "queue:partitioned", "partitions": 3, "homes": [*HOMES]}],
    }
    return Dev.start(stack, folder, program, write_manifest(folder, spec))


def contenders(dev: Dev, args: argparse.Namespace, load: Load, keys: int) -> list[Contender]:
    """The plain queue, and the partitioned one."""
    flags = ["-o", "json", "-s", dev.address("a"), *(["--keys", str(keys)] if keys else [])]
    pids = [dev.pid(name) for name in f"a{HOMES}"]
    return [
        Contender(name, client_process([args.spanmq, "bench", f"queue:{name}", *flags], load), pids)
        for name in ("plain", "partitioned")
    ]


def cost(contender: Contender, pids: list[int], seconds: float) -> list[list[float]]:
    """Each process's microseconds of CPU, bytes written and bytes dirtied, for each message."""

    def totals() -> list[tuple[float, ...]]:
        return [(cpu_seconds([pid]) * 1e6, *written_bytes(pid)) for pid in pids]

    before = totals()
    count = contender.run(seconds)["published"]
    return [
        [(last - first) / count for first, last in zip(*both, strict=True)]
        for both in zip(before, totals(), strict=True)
    ]


def shares(dev: Dev, args: argparse.Namespace, size: int) -> None:
    both = contenders(dev, args, Load(size=size, inflight=4096), KEYS)
    pids = [dev.pid(home) for home in HOMES]
    rounds = [[cost(it, pids, args.seconds) for it in both] for _ in range(args.rounds)]

    def of(queue: int, home: int) -> list[float]:
        return [median(it[queue][home][field] for it in rounds) for field in range(3)]

    print(f"\nA home's work for each message of {size} bytes, with {KEYS:,} keys; goal 0.33\n")
    print(f"{'':19}     CPU µs  of plain    written  of plain    dirtied  of plain")
    plain = of(0, 0)
    rows = {f"partitioned, at {home}": of(1, at) for at, home in enumerate(HOMES)}
    for name, row in {f"plain, at {HOMES[0]}": plain, **rows}.items():
        pairs = zip(row, plain, strict=True)
        cells = (f"  {it:9.2f}  {it / max(whole, 1e-9):8.2f}" for it, whole in pairs)
        print(f"{name:19}{''.join(cells)}", flush=True)


def slow_disk(dev: Dev, args: argparse.Namespace) -> None:
    for inflight, keys in ((1, KEYS), (256, KEYS), (256, 0)):
        plain, partitioned = contenders(dev, args, Load(inflight=inflight), keys)
        title = (
            f"A sync takes 5 ms; {inflight} in flight, with {f'{keys:,}' if keys else 'no'} keys"
        )
        take_turns(title, [plain, partitioned], args.rounds, args.seconds)
        if plain.median("p50Us") < SYNC_US:
            sys.exit("bench: the disk was not slowed; the binary must be linked dynamically")
        print(
            f"partitioned ÷ plain: {partitioned.median('rate') / plain.median('rate'):.2f}; goal 1"
        )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--case", choices=("shares", "slow-disk"), action="append", help="only this"
    )
    parser.add_argument("--quick", action="store_true", help="one short round of each")
    args = parser.parse_args()
    args.rounds, args.seconds = (1, 0.5) if args.quick else (3, 2)
    cases = args.case or ["shares", "slow-disk"]
    if "shares" in cases:
        with workspace(args.data) as (stack, folder):
            dev = start(stack, folder, [args.spanmq])
            for size in (128, 1024):
                shares(dev, args, size)
    if "slow-disk" in cases:
        with workspace(args.data) as (stack, folder):
            source, library = Path(__file__).with_name("slow_sync.c"), folder / "slow_sync.so"
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
            slow_disk(start(stack, folder, ["env", f"LD_PRELOAD={library}", args.spanmq]), args)


if __name__ == "__main__":
    main()
