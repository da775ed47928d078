"""What the trace costs in throughput. A few percent hide in the noise of `compare`, so this
takes many short pairs, each on new networks and in alternating order."""

from __future__ import annotations

import argparse
import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, stdev

from contender import Load
from ours import Spanmq
from servers import arguments, workspace

LOADS = {"transient": Load(), "persistent": Load(inflight=256)}
WARM_UP_SECONDS = 0.2


def rate(folder: Path, args: argparse.Namespace, launcher: list[str], load: Load) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as own, ExitStack() as stack:
        contender = Spanmq.start(stack, Path(own), args, launcher=launcher).contender(load)
        contender.run(WARM_UP_SECONDS)
        return contender.run(args.seconds)["rate"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--case", action="append", choices=LOADS, help="only this; may be repeated")
    parser.add_argument("--pairs", type=int, default=60, choices=range(2, 1000), metavar="N")
    parser.add_argument("--seconds", type=float, default=1, help="of each round")
    parser.add_argument("--against", metavar="SPANMQ", help="in place of SPANMQ_TRACE_STEPS=0")
    args = parser.parse_args()
    untraced = [args.against] if args.against else ["env", "SPANMQ_TRACE_STEPS=0", args.spanmq]
    sides = [(1, [args.spanmq]), (-1, untraced)]
    with workspace(args.data) as (_, folder):
        for name in args.case or LOADS:
            load, logs = LOADS[name], []
            for _ in range(args.pairs):
                sides.reverse()
                logs.append(sum(by * math.log(rate(folder, args, it, load)) for by, it in sides))
            error = 2 * stdev(logs) / math.sqrt(len(logs))
            low, ratio, high = (math.exp(mean(logs) + it) for it in (-error, 0, error))
            print(
                f"{name}: with the trace, {ratio:.3f} of the rate without"
                f" ({low:.3f} to {high:.3f} at 95% confidence); the goal is 0.97",
                flush=True,
            )


if __name__ == "__main__":
    main()
