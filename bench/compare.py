"""Runs one load through spanmq and through nats-server, in turns, and prints the ratio.

Both have hub b with spokes a, c and d. Transient messages go from a to both c and d.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

MANIFEST = Path(__file__).resolve().parent.parent / "examples" / "hub-and-spoke.yaml"
START_SECONDS = 60


@dataclass
class Server:
    """A process with its output in a file."""

    process: subprocess.Popen[bytes]
    log: Path

    @classmethod
    def start(cls, stack: ExitStack, log: Path, command: list[str]) -> Server:
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        return cls(process, log)

    def wait_for(self, pattern: str) -> str:
        """The first group of the pattern, once the log has it."""
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(pattern, self.log.read_text(), re.MULTILINE)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"bench: a server did not start:\n{self.log.read_text()}")
            time.sleep(0.05)
        return found[1]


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


def endpoints(addresses: dict[str, str]) -> list[str]:
    return ["--pub", addresses["a"], "--sub", addresses["c"], "--sub", addresses["d"]]


def start_spanmq(stack: ExitStack, folder: Path, spanmq: str) -> Contender:
    data = folder / "spanmq"
    command = [spanmq, "dev", "-f", str(MANIFEST), "--data", str(data), "--port", "0"]
    Server.start(stack, folder / "spanmq.log", command).wait_for(r"^(ready)$")
    brokers = json.loads((data / "network.json").read_text())["brokers"]
    addresses = {name: broker["addresses"][0] for name, broker in brokers.items()}
    load = [spanmq, "bench", "topic:bench", "--transient", "-o", "json", *endpoints(addresses)]
    return Contender("spanmq", load, [broker["pids"][0] for broker in brokers.values()])


def start_nats(stack: ExitStack, folder: Path, nats_server: str, load: str) -> list[Contender]:
    def start(name: str, leafnodes: str) -> Server:
        config = folder / f"{name}.conf"
        config.write_text(f'server_name: {name}\nlisten: "127.0.0.1:-1"\nleafnodes {leafnodes}\n')
        return Server.start(stack, folder / f"{name}.log", [nats_server, "-c", str(config)])

    # Leaf nodes may otherwise compress, which spanmq does not and loopback does not reward.
    servers = {"b": start("b", '{listen: "127.0.0.1:-1", compression: off}')}
    version = servers["b"].wait_for(r"Version:\s+(\d+\.\d+\.\d+)")
    if [int(part) for part in version.split(".")] < [2, 10]:
        sys.exit(f"bench: nats-server is {version}, and 2.10 or later is needed")
    hub = servers["b"].wait_for(r"Listening for leafnode connections on (\S+)\n")
    for name in "acd":
        servers[name] = start(name, f'{{remotes: [{{url: "nats://{hub}", compression: off}}]}}')
    listening = r"Listening for client connections on (\S+)\n"
    command = [load, *endpoints({name: s.wait_for(listening) for name, s in servers.items()})]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for program in ("--spanmq", "--nats-server", "--nats-load"):
        parser.add_argument(program, required=True, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--size", default="128", metavar="BYTES")
    parser.add_argument("--duration", default="5s", help="of each round")
    parser.add_argument("--rate", metavar="N", help="messages a second, to compare latency")
    args = parser.parse_args()
    flags = ["--size", args.size, "--duration", args.duration]
    flags += ["--rate", args.rate] if args.rate else []
    # So that the servers are stopped on this signal too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spanmq = start_spanmq(stack, folder, args.spanmq)
        peers = start_nats(stack, folder, args.nats_server, args.nats_load)
        for _ in range(args.rounds):
            for contender in (spanmq, *peers):
                contender.run(flags)

    print(f"\n{args.size}-byte messages from a to both c and d, by way of b; {os.cpu_count()} CPUs")
    print(f"medians of {args.rounds} rounds of {args.duration}\n")
    print_table([spanmq, *peers])
    if any(c.total("lost") or c.total("duplicates") for c in (spanmq, *peers)):
        sys.exit("bench: messages were lost or doubled, so the rates do not compare")
    if not args.rate:
        ratio = spanmq.median("rate") / max(peer.median("rate") for peer in peers)
        print(f"\nspanmq / the faster nats-server: {ratio:.2f}")


if __name__ == "__main__":
    main()
