"""Runs spanmq's rows of `compare` through this build and another, in turns, and prints the ratios.

Each build has its own brokers, sidecars and client. The plain stub is the same for both.
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path

from compare import CASES, JMS_CASES
from contender import Contender, Load
from ours import OURS, SIDECARS, STUB, TLS, Spanmq
from servers import arguments, workspace


def start(
    stack: ExitStack, folder: Path, args: argparse.Namespace, row: str, load: Load
) -> Contender:
    if load.services:
        brokers = Spanmq.for_services(stack, folder, args, load)
    else:
        brokers = Spanmq.start(stack, folder, args, TLS if row == TLS else OURS)
    if row == STUB:
        return brokers.stub(args.load_client, load)
    return (brokers.behind_sidecars(stack) if row == SIDECARS else brokers).contender(load)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("other", metavar="PATH", help="the other build's spanmq")
    parser.add_argument("--case", choices=CASES, action="append", help="only this")
    parser.add_argument("--rounds", type=int, default=5, metavar="N")
    parser.add_argument("--seconds", type=float, default=1, help="of each round")
    args = parser.parse_args()
    other = argparse.Namespace(**vars(args) | {"spanmq": args.other})

    print(f"\n{'':37}  {'figure':>6}  {'this':>9}  {'other':>9}  ratio  brokers' CPU, ratio")
    for name in args.case or [it for it in CASES if it not in JMS_CASES]:
        case = CASES[name]
        for row, figure in dict.fromkeys((goal.of, goal.figure) for goal in case.goals):
            with workspace(args.data) as (stack, folder):
                both = [start(stack, folder, build, row, case.load) for build in (args, other)]
                for contender in both * args.rounds:
                    contender.run(args.seconds)
            ours, theirs = (it.median(figure) for it in both)
            cpu = both[0].median("brokerCpuUs") / both[1].median("brokerCpuUs")
            print(
                f"{name:10}  {row:25}  {figure:>6}  {ours:9,.0f}  {theirs:9,.0f}"
                f"  {ours / theirs:5.2f}  {cpu:5.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
