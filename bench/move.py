"""Moves a queue with a large backlog to another broker, while it is published to and consumed.

Every message must come once, in order, and not marked as redelivered.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

from servers import Dev, arguments, workspace, write_manifest


def manifest(folder: Path, home: str, replicas: int) -> Path:
    brokers = [{"name": "a"}, *({"name": name, "replicas": replicas} for name in "bc")]
    links = [{"from": "a", "to": "b"}, {"from": "b", "to": "c"}]
    return write_manifest(folder, {"brokers": brokers, "links": links, "defaultHome": home})


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--messages", type=int, default=8_400_000, metavar="N")
    parser.add_argument("--replicas", type=int, choices=(1, 3), default=1, help="of each home")
    args = parser.parse_args()

    with workspace(args.data) as (stack, folder):
        dev = Dev.start(stack, folder, [args.spanmq], manifest(folder, "b", args.replicas))

        def load(step: str) -> list[str]:
            return [
                args.load_client,
                "backlog",
                dev.address("a"),
                step,
                "plain",
                str(args.messages),
            ]

        subprocess.run(load("fill"), stdout=subprocess.DEVNULL, check=True)
        flow = subprocess.Popen(load("flow"), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.callback(flow.kill)
        assert flow.stdout is not None
        flow.stdout.readline()
        started = time.monotonic()
        manifest(folder, "c", args.replicas)
        dev.server.wait_for("(the manifest is in force)")
        took = time.monotonic() - started
        output, _ = flow.communicate()
        if flow.returncode != 0:
            sys.exit(f"bench: the flow failed:\n{dev.server.log.read_text()[-4000:]}")

    rate, longest = map(float, output.split())
    print(f"\n{args.messages:,} messages of 128 bytes; {os.cpu_count()} CPUs\n")
    print(f"moved in {took:.1f} s, under {rate:,.0f} messages a second")
    print(f"longest pause {longest * 1000:.0f} ms")


if __name__ == "__main__":
    main()
