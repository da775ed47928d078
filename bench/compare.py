"""Runs each load through spanmq and its peers, in turns, and prints the ratios.

Each has hub b with spokes a, c and d. Transient messages go from a to both c and d. Persistent
ones go from a to a queue, and on to a consumer on c.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import activemq
import chart
import idle
import jms
import nats
import rabbitmq
from contender import Contender, Load, take_turns
from ours import JMS, OURS, SIDECARS, STUB, TLS, Spanmq
from servers import arguments, workspace


@dataclass(frozen=True)
class Goal:
    """A rate's ratio must reach `ratio`, and that of a latency or of CPU must stay within it."""

    of: str
    to: str
    ratio: float
    figure: str = "rate"


@dataclass(frozen=True)
class Case:
    title: str
    load: Load
    goals: list[Goal]


OVERHEADS = [Goal(TLS, OURS, 0.7), Goal(SIDECARS, OURS, 0.5)]
JMS_CPU = Goal(JMS, activemq.NAME, 0.2, "brokerCpuUs")
JMS_CASES = {
    "jms-threads": Case(
        "JMS, persistent queue, 16 threads",
        Load(inflight=16, threads=16),
        [Goal(JMS, activemq.NAME, 5), JMS_CPU],
    ),
    "jms-single": Case(
        "JMS, persistent queue, one thread",
        Load(inflight=1, threads=1),
        [Goal(JMS, activemq.NAME, 1), JMS_CPU],
    ),
    "jms-topic": Case("JMS, non-persistent topic", Load(), [Goal(JMS, activemq.NAME, 2), JMS_CPU]),
}
CASES = {
    "transient": Case(
        "transient topic, 128 bytes",
        Load(),
        [
            Goal(OURS, nats.CORE, 6),
            Goal(OURS, activemq.NAME, 25),
            *OVERHEADS,
            Goal(STUB, nats.CORE, 1),
        ],
    ),
    "kib": Case("transient topic, 1 KiB", Load(size=1024), [Goal(OURS, nats.CORE, 2.5)]),
    "persistent": Case(
        "persistent queue, 256 in flight",
        Load(inflight=256),
        [
            Goal(OURS, nats.UNSYNCED, 5),
            Goal(OURS, nats.SYNCED, 50),
            Goal(OURS, activemq.NAME, 1),
            *OVERHEADS,
        ],
    ),
    "services": Case(
        "64 services, each waiting for its confirm",
        Load(inflight=1, services=64),
        [
            Goal(STUB, nats.UNSYNCED, 1.2),
            Goal(STUB, nats.UNSYNCED, 0.5, "brokerCpuUs"),
            Goal(OURS, nats.UNSYNCED, 2),
            Goal(STUB, nats.SYNCED, 1),
        ],
    ),
    "replicas": Case(
        "64 services, with three replicas",
        Load(inflight=1, services=64, replicas=3),
        [
            Goal(STUB, rabbitmq.NAME, 3),
            Goal(OURS, rabbitmq.NAME, 3),
            Goal(STUB, nats.UNSYNCED, 1),
            Goal(STUB, nats.SYNCED, 1),
        ],
    ),
    "single": Case(
        "persistent queue, one in flight", Load(inflight=1), [Goal(OURS, nats.SYNCED, 1.3)]
    ),
    "latency": Case(
        "transient topic, 1,000 a second",
        Load(rate=1000),
        [Goal(OURS, nats.CORE, 1, "p50Us"), Goal(OURS, nats.CORE, 1, "p99Us")],
    ),
    **JMS_CASES,
}


class Field:
    """Starts each system when it is first wanted."""

    def __init__(self, stack: ExitStack, folder: Path, args: argparse.Namespace) -> None:
        self.stack, self.folder, self.args = stack, folder, args
        self.nats = None if args.jms else nats.find()
        self.activemq_home = None if args.no_activemq else activemq.find()
        self.versions = {"nats-server": self.nats[1]} if self.nats else {}
        self.ours: dict[str, Spanmq] = {}
        self.activemq: activemq.ActiveMq | None = None
        self.java: jms.JavaClients | None = None

    def contenders(self, name: str, load: Load, case_stack: ExitStack) -> list[Contender]:
        if load.services and name in (OURS, STUB):
            own = Spanmq.for_services(case_stack, self.folder, self.args, load)
            return [own.contender(load) if name == OURS else own.stub(self.args.load_client, load)]
        if name == rabbitmq.NAME:
            return self.rabbitmq(load, case_stack) if rabbitmq.is_installed() else []
        if name == STUB:
            return [self.spanmq(OURS).stub(self.args.load_client, load)]
        if name in (OURS, TLS, SIDECARS):
            return [self.spanmq(name).contender(load)]
        if name == activemq.NAME:
            return [self.warm_activemq(self.activemq_home, load)] if self.activemq_home else []
        if name == JMS:
            return [self.warm_jms(self.activemq_home, load)] if self.activemq_home else []
        if not self.nats:
            return []
        program, clients = self.nats[0], self.args.peer_load
        return nats.Nats.start(case_stack, self.folder, program, clients, name, load).contenders(
            load
        )

    def rabbitmq(self, load: Load, stack: ExitStack) -> list[Contender]:
        version, contenders = rabbitmq.contenders(stack, self.folder, self.args.peer_load, load)
        self.versions[rabbitmq.NAME] = version
        # The first round declares the queues.
        contenders[0].run(self.args.seconds)
        contenders[0].rounds.clear()
        return contenders

    def spanmq(self, name: str) -> Spanmq:
        if name not in self.ours:
            self.ours[name] = (
                self.spanmq(OURS).behind_sidecars(self.stack)
                if name == SIDECARS
                else Spanmq.start(self.stack, self.folder, self.args, name)
            )
        return self.ours[name]

    def warm_activemq(self, home: Path, load: Load) -> Contender:
        self.activemq = self.activemq or activemq.ActiveMq.start(self.stack, self.folder, home)
        self.versions[activemq.NAME] = self.activemq.version
        self.activemq.contender(load).run(self.args.warm_up)
        return self.activemq.contender(load)

    def warm_jms(self, home: Path, load: Load) -> Contender:
        """On brokers of its own, since its consumers stay. Only the client needs warming."""
        ours = self.spanmq(JMS)
        self.java = self.java or jms.JavaClients.start(
            self.stack, ours.folder, home, ours.addresses
        )
        Contender(JMS, self.java.client(load), ours.pids).run(self.args.warm_up / 3)
        return Contender(JMS, self.java.client(load), ours.pids)

    def idle_starts(self) -> dict[str, idle.Start]:
        starts = {OURS: idle.start_spanmq(self.args.spanmq)}
        if self.nats:
            starts[nats.CORE] = idle.start_nats(self.nats[0])
        if self.activemq_home and not self.args.quick:
            starts[activemq.NAME] = idle.start_activemq(self.activemq_home)
        return starts


def best(contenders: list[Contender], name: str, figure: str) -> Contender | None:
    sign = 1 if figure == "rate" else -1
    named = (contender for contender in contenders if contender.name == name)
    return max(named, key=lambda contender: sign * contender.median(figure), default=None)


def judge(case: Case, contenders: list[Contender]) -> Iterator[dict[str, object]]:
    """The ratio is of the medians, and its spread is over the rounds."""
    print()
    for goal in case.goals:
        ours, theirs = (best(contenders, name, goal.figure) for name in (goal.of, goal.to))
        if not ours or not theirs:
            continue
        ratio = ours.median(goal.figure) / theirs.median(goal.figure)
        rounds = zip(ours.rounds, theirs.rounds, strict=True)
        low, *_, high = sorted(a[goal.figure] / b[goal.figure] for a, b in rounds)
        met = ratio >= goal.ratio if goal.figure == "rate" else ratio <= goal.ratio
        print(
            f"{goal.figure}, {goal.of} / {goal.to}: {ratio:.2f} ({low:.2f} to {high:.2f});"
            f" the goal of {goal.ratio:g} is {'met' if met else 'MISSED'}",
            flush=True,
        )
        spread = [round(low, 2), round(high, 2)]
        names = {"of": goal.of, "to": goal.to, "figure": goal.figure}
        yield names | {"ratio": round(ratio, 2), "spread": spread, "goal": goal.ratio, "met": met}


def parse() -> argparse.Namespace:
    parser = arguments(__doc__)
    parser.add_argument("--case", choices=[*CASES, "idle"], action="append", help="only this")
    parser.add_argument("--rounds", type=int, choices=range(3, 100), metavar="N")
    parser.add_argument("--seconds", type=float, help="of each round")
    parser.add_argument(
        "--warm-up", type=float, metavar="SECONDS", help="of ActiveMQ, for each load"
    )
    parser.add_argument(
        "--quick", action="store_true", help="short rounds, and ActiveMQ nearly cold"
    )
    parser.add_argument("--no-activemq", action="store_true")
    parser.add_argument("--jms", action="store_true", help="only the JMS cases, and shorter")
    given = parser.parse_args()
    if given.quick:
        parser.set_defaults(rounds=3, seconds=0.3, warm_up=2)
    elif given.jms:
        parser.set_defaults(rounds=5, seconds=2, warm_up=20)
    else:
        parser.set_defaults(rounds=5, seconds=3, warm_up=60)
    return parser.parse_args()


def main() -> None:
    args = parse()
    wanted = args.case or ([*JMS_CASES] if args.jms else [*CASES, "idle"])
    results: dict[str, object] = {"cpus": os.cpu_count(), "seconds": args.seconds}
    bars = {}
    with workspace(args.data) as (stack, folder):
        field = Field(stack, folder, args)
        if not field.activemq_home:
            wanted = [key for key in wanted if key not in JMS_CASES]
        if not wanted:
            sys.exit("bench: the JMS cases need ActiveMQ")
        if "idle" in wanted:
            results["idle"] = idle.measure(folder, field.idle_starts(), 2 if args.quick else 30)
        for key, case in CASES.items():
            if key not in wanted:
                continue
            names = dict.fromkeys(name for goal in case.goals for name in (goal.of, goal.to))
            with ExitStack() as peers:
                contenders = [
                    it for name in names for it in field.contenders(name, case.load, peers)
                ]
                take_turns(case.title, contenders, args.rounds, args.seconds)
            rounds = {contender.label(): contender.rounds for contender in contenders}
            results[key] = {"rounds": rounds, "goals": list(judge(case, contenders))}
            if key in JMS_CASES:
                print(*map(jms.describe_client, contenders), sep="\n", flush=True)
            if key in ("transient", "persistent", "services"):
                shown = (
                    best(contenders, name, "rate")
                    for name in names
                    if name not in (TLS, SIDECARS) and (name != STUB or case.load.services)
                )
                bars[case.title] = {it.name: it.median("rate") for it in shown if it}
        results["versions"] = field.versions

    figures, picture = Path(args.data) / "bench.json", Path(args.data) / "bench.svg"
    figures.write_text(json.dumps(results, indent=1))
    print(f"\nevery message came once; wrote {figures}")
    if bars:
        title = f"Messages a second among four brokers, on {os.cpu_count()} CPUs"
        picture.write_text(chart.draw(bars, title))
        print(f"wrote {picture}")


if __name__ == "__main__":
    main()
