"""Runs one load through spanmq and through nats-server, in turns, and prints the ratio.

Both have hub b with spokes a, c and d. Transient messages go from a to both c and d. Persistent
ones go from a to a queue on b, which syncs each before it confirms, and on to a consumer on c.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from servers import Dev, Server, workspace

MANIFEST = Path(__file__).resolve().parent.parent / "examples" / "hub-and-spoke.yaml"
LOADS = {
    "transient": "transient messages from a to both c and d, by way of b",
    "persistent": "persistent messages from a to a queue on b and its consumer on c, 256 in flight",
}
WINDOWS = ["--inflight", "256", "--prefetch", "1024"]


@dataclass
class Contender:
    """A running network, the command that loads it, and its results so far."""

    name: str
    load: list[str]
    server_pids: list[int]
    rounds: list[dict[str, float]] = field(default_factory=list)

    def run(self, flags: list[str]) -> None:
        before = cpu_seconds(self.server_pids)
        done = subprocess.run([*self.load, *flags], stdout=subprocess.PIPE, check=False)
        if done.returncode != 0:
            sys.exit(f"bench: the load on {self.name} failed")
        report: dict[str, float] = json.loads(done.stdout)
        used = cpu_seconds(self.server_pids) - before
        report["serverCpuUs"] = round(used * 1e6 / max(report["published"], 1), 3)
        self.rounds.append(report)
        print(f"{self.name}: {json.dumps(report)}", file=sys.stderr)

    def median(self, key: str) -> float:
        return median(report[key] for report in self.rounds)

    def total(self, key: str) -> float:
        return sum(report[key] for report in self.rounds)


def cpu_seconds(pids: list[int]) -> float:
    """User and system time of these processes; not a number where there is no /proc."""
    try:
        stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    except OSError:
        return float("nan")
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def endpoints(addresses: dict[str, str], load: str) -> list[str]:
    rest = WINDOWS if load == "persistent" else ["--sub", addresses["d"]]
    return ["--pub", addresses["a"], "--sub", addresses["c"], *rest]


def start_spanmq(stack: ExitStack, folder: Path, spanmq: str, load: str) -> Contender:
    dev = Dev.start(stack, folder, spanmq, MANIFEST)
    target = ["queue:bench"] if load == "persistent" else ["topic:bench", "--transient"]
    addresses = {name: dev.address(name) for name in "abcd"}
    command = [spanmq, "bench", *target, "-o", "json", *endpoints(addresses, load)]
    return Contender("spanmq", command, [dev.pid(name) for name in "abcd"])


def start_nats(
    stack: ExitStack, folder: Path, nats_server: str, client: str, load: str
) -> list[Contender]:
    def start(name: str, leafnodes: str, more: str = "") -> Server:
        config = folder / f"{name}.conf"
        config.write_text(
            f'server_name: {name}\nlisten: "127.0.0.1:-1"\nleafnodes {leafnodes}\n{more}\n'
        )
        return Server.start(stack, folder / f"{name}.log", [nats_server, "-c", str(config)])

    is_stored = load == "persistent"
    store = f'jetstream {{domain: hub, store_dir: "{folder}", sync_interval: always}}'
    # Leaf nodes may otherwise compress, which spanmq does not and loopback does not reward.
    servers = {
        "b": start("b", '{listen: "127.0.0.1:-1", compression: off}', store if is_stored else "")
    }
    version = servers["b"].wait_for(r"Version:\s+(\d+\.\d+\.\d+)")
    if [int(part) for part in version.split(".")] < [2, 10]:
        sys.exit(f"bench: nats-server is {version}, and 2.10 or later is needed")
    hub = servers["b"].wait_for(r"Listening for leafnode connections on (\S+)\n")
    for name in "acd":
        servers[name] = start(name, f'{{remotes: [{{url: "nats://{hub}", compression: off}}]}}')
    listening = r"Listening for client connections on (\S+)\n"
    addresses = {name: server.wait_for(listening) for name, server in servers.items()}
    command = [client, *endpoints(addresses, load), *(["--jetstream"] if is_stored else [])]
    pids = [server.process.pid for server in servers.values()]
    return [
        Contender(f"nats-server {version}, client on one thread", command, pids),
        Contender(f"nats-server {version}, client on all cores", [*command, "--threads"], pids),
    ]


def print_table(contenders: list[Contender]) -> None:
    width = max(len(contender.name) for contender in contenders)
    print(f"{'':{width}}  messages/s    p50 µs    p99 µs  server CPU µs/message  lost  duplicates")
    for c in contenders:
        print(
            f"{c.name:{width}}  {c.median('rate'):10,.0f}  {c.median('p50Us'):8,.0f}"
            f"  {c.median('p99Us'):8,.0f}  {c.median('serverCpuUs'):21.2f}"
            f"  {c.total('lost'):4.0f}  {c.total('duplicates'):10.0f}"
        )


def compare(args: argparse.Namespace, load: str) -> None:
    flags = ["--size", args.size, "--duration", args.duration]
    flags += ["--rate", args.rate] if args.rate else []
    with workspace(args.data) as (stack, folder):
        spanmq = start_spanmq(stack, folder, args.spanmq, load)
        peers = start_nats(stack, folder, args.nats_server, args.nats_load, load)
        for _ in range(args.rounds):
            for contender in (spanmq, *peers):
                contender.run(flags)

    print(f"\n{args.size}-byte {LOADS[load]}; {os.cpu_count()} CPUs")
    print(f"medians of {args.rounds} rounds of {args.duration}\n")
    print_table([spanmq, *peers])
    if any(c.total("lost") or c.total("duplicates") for c in (spanmq, *peers)):
        sys.exit("bench: messages were lost or doubled, so the rates do not compare")
    if not args.rate:
        ratio = spanmq.median("rate") / max(peer.median("rate") for peer in peers)
        print(f"\nspanmq / the faster nats-server: {ratio:.2f}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for program in ("--spanmq", "--nats-server", "--nats-load"):
        parser.add_argument(program, required=True, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--size", default="128", metavar="BYTES")
    parser.add_argument("--duration", default="5s", help="of each round")
    parser.add_argument("--rate", metavar="N", help="messages a second, to compare latency")
    parser.add_argument("--load", choices=LOADS, help="run only this one")
    parser.add_argument("--data", required=True, metavar="DIR", help="a folder on a real disk")
    args = parser.parse_args()
    for load in [args.load] if args.load else LOADS:
        compare(args, load)


if __name__ == "__main__":
    main()
