"""Fills one broker's queue with 128-byte messages, kills it with SIGKILL, and drains it.

It runs with a tenth of the messages and with all of them, so the times per message can be compared:
plain, through two selectors, and with keys. It reads memory from /proc, and so needs Linux.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time

from servers import Dev, arguments, lone_broker, with_memory, workspace
from usage import memory_mib

MODES = ("plain", "selector", "keys")
SETTLE_SECONDS = 2
COLUMNS = (
    "fill µs/message",
    "drain µs/message",
    "peak MiB",
    "settled MiB",
    "kill to delivery s",
)


def measure(args: argparse.Namespace, mode: str, count: int) -> tuple[float, ...]:
    """A figure for each of COLUMNS."""
    with workspace(args.data) as (stack, folder):
        manifest = lone_broker(folder, **with_memory("256Mi"))
        dev = Dev.start(stack, folder, [args.spanmq], manifest)

        def load(step: str) -> float:
            command = [args.load_client, "backlog", dev.address("a"), step, mode, str(count)]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
            if done.returncode != 0:
                sys.exit(f"bench: the {step} failed:\n{dev.server.log.read_text()[-4000:]}")
            return float(done.stdout)

        fill = load("fill")
        time.sleep(SETTLE_SECONDS)
        pid = dev.pid("a")
        settled, peak = memory_mib(pid, "VmRSS"), memory_mib(pid, "VmHWM")

        killed_at = time.time()
        os.kill(pid, signal.SIGKILL)
        recovery = load("peek") - killed_at
        dev.wait_until_ready(restarts=1)
        drain = load("drain")
        peak = max(peak, memory_mib(dev.pid("a"), "VmHWM"))
    return fill * 1e6 / count, drain * 1e6 / count, peak, settled, recovery


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--messages", type=int, default=10_000_000, metavar="N")
    parser.add_argument("--mode", choices=MODES, help="run only this one")
    args = parser.parse_args()
    if args.messages < 10:
        parser.error("--messages must be 10 or more")

    print(f"\na backlog of 128-byte messages on one broker with 256 MiB; {os.cpu_count()} CPUs\n")
    print(f"{'':8}  {'messages':>10}  " + "  ".join(COLUMNS))
    for mode in [args.mode] if args.mode else MODES:
        for count in (args.messages // 10, args.messages):
            figures = zip(measure(args, mode, count), COLUMNS, strict=True)
            cells = "  ".join(f"{figure:{len(heading)}.2f}" for figure, heading in figures)
            print(f"{mode:8}  {count:10,}  {cells}", flush=True)


if __name__ == "__main__":
    main()
