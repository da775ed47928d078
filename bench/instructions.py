"""Counts with callgrind what the four brokers' engines execute for one message.

A count does not depend on the machine's load, so a slowdown shows where a rate would hide it. This
fails if a count is a tenth above the one in instructions.json, which --record rewrites.
"""

from __future__ import annotations

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import rounds
from servers import HUB_AND_SPOKE, Dev, arguments, workspace

RECORD = Path(__file__).with_suffix(".json")
MOST_GROWTH = 1.1
ENGINE = ("Supervisor::handle", "Supervisor::poll")
CASES = {
    "transient, alone": "--destinations 1 --round 1 --rounds 2000",
    "transient, 256 together": "--destinations 1 --round 256 --rounds 400",
    "persistent, alone": "--destinations 1 --round 1 --rounds 1000 --queues",
    "persistent, 256 together": "--destinations 1 --round 256 --rounds 400 --queues",
}


def count(args: argparse.Namespace, flags: str) -> dict[str, float]:
    with workspace(args.data) as (stack, folder):
        callgrind = [
            "valgrind",
            "-q",
            "--tool=callgrind",
            "--trace-children=yes",
            "--compress-strings=no",
        ]
        callgrind += [f"--callgrind-out-file={folder}/callgrind.%p"]
        callgrind += [f"--toggle-collect=spanmq_engine::supervisor::{it}" for it in ENGINE]
        dev = Dev.start(stack, folder, [*callgrind, args.spanmq], HUB_AND_SPOKE)
        pids = [str(dev.pid(name)) for name in "abcd"]

        def dump() -> float:
            """The second dump of each process has what came after the first."""
            subprocess.run(["callgrind_control", "--dump", *pids], capture_output=True, check=True)
            return 0

        ends = ["--pub", dev.address("a"), "--sub", dev.address("c")]
        _, messages = rounds.measure([args.load_client, "rounds", *ends, *flags.split()], dump)
        dumps = "".join((folder / f"callgrind.{pid}.2").read_text() for pid in pids)
    instructions = sum(map(int, re.findall(r"^totals: (\d+)", dumps, re.M)))
    allocations = sum(map(int, re.findall(r"^cfn=mi_w?[mz]alloc\w*\ncalls=(\d+)", dumps, re.M)))
    if not allocations or not all(name in dumps for name in ENGINE):
        sys.exit(
            f"bench: the count is incomplete; have {ENGINE} or mimalloc's functions other names?"
        )
    return {
        "instructions": round(instructions / messages),
        "allocations": round(allocations / messages, 2),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--record", action="store_true", help="keep these counts")
    args = parser.parse_args()
    if not shutil.which("valgrind"):
        sys.exit("bench: install valgrind first")
    recorded = json.loads(RECORD.read_text())
    mine, slower = recorded.setdefault(platform.machine(), {}), []
    for case, flags in CASES.items():
        counts, before = count(args, flags), mine.get(case)
        print(f"{case}: {counts}; recorded: {before}", flush=True)
        if before and counts["instructions"] > MOST_GROWTH * before["instructions"]:
            slower.append(case)
        mine[case] = counts
    if args.record:
        RECORD.write_text(json.dumps(recorded, indent=2) + "\n")
    elif slower:
        sys.exit(f"bench: the engine has become slower: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
