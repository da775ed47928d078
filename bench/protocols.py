"""AMQP, STOMP and MQTT on a lone broker, each beside a peer that has the same client."""

from __future__ import annotations

import argparse
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import activemq
import rabbitmq
from contender import PATIENCE_SECONDS
from servers import Dev, Server, arguments, lone_broker, with_memory, workspace
from usage import cpu_seconds, memory_mib

CLIENTS = Path(__file__).resolve().parent / "protocol_clients.py"
SUBSCRIBERS = 10
IDLE_CLIENTS = 15_000
MEMORY = with_memory("256Mi")


@dataclass
class System:
    name: str
    address: str
    pid: int
    destination: str
    # Of each round: messages a second, and the broker's microseconds of CPU for each.
    rounds: list[tuple[float, float]] = field(default_factory=list)


# Starts a round's clients for so many messages. Gives them, and what sets them going.
Round = Callable[[ExitStack, System, int], tuple[list[subprocess.Popen[str]], Callable[[], None]]]


def spawn(stack: ExitStack, command: list[str], stdout: int) -> subprocess.Popen[str]:
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def through_a_queue(protocol: str) -> Round:
    def start(
        stack: ExitStack, system: System, count: int
    ) -> tuple[list[subprocess.Popen[str]], Callable[[], None]]:
        where = [system.address, system.destination, str(count)]
        sides = [
            spawn(stack, [sys.executable, str(CLIENTS), protocol, side, *where], subprocess.PIPE)
            for side in ("receive", "send")
        ]
        if not all(side.stdout and side.stdout.readline() for side in sides):
            sys.exit(f"bench: a client of {system.name} did not start")

        def go() -> None:
            for side in sides:
                print(file=side.stdin, flush=True)

        return sides, go

    return start


def fan_out(
    stack: ExitStack, system: System, count: int
) -> tuple[list[subprocess.Popen[str]], Callable[[], None]]:
    host, port = system.address.split(":")
    where = ["-h", host, "-p", port, "-t", system.destination]
    # The retained message tells that a subscriber is there. Only it is printed.
    subprocess.run(["mosquitto_pub", *where, "-q", "1", "-r", "-m", "\n"], check=True)
    command = ["mosquitto_sub", *where, "-C", str(count + 1), "-N"]
    subscribers = []
    for _ in range(SUBSCRIBERS):
        output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        subscribers.append(spawn(stack, command, output.fileno()))
        while output.seek(0, 2) == 0 and subscribers[-1].poll() is None:
            time.sleep(0.01)
    publisher = spawn(stack, ["mosquitto_pub", *where, "-l"], subprocess.DEVNULL)

    def go() -> None:
        publisher.communicate(f"{'x' * 128}\n" * count, PATIENCE_SECONDS)

    return subscribers, go


def compare(title: str, systems: list[System], start: Round, count: int, rounds: int) -> None:
    # The first round only warms a peer's compiler up.
    for system in systems * (rounds + 1):
        with ExitStack() as stack:
            clients, go = start(stack, system, count)
            began, before = time.monotonic(), cpu_seconds([system.pid])
            go()
            if any(client.wait(PATIENCE_SECONDS) for client in clients):
                sys.exit(f"bench: a client of {system.name} has failed")
            used = cpu_seconds([system.pid]) - before
            system.rounds.append((count / (time.monotonic() - began), used * 1e6 / count))
    print(f"\n{title}; medians of {rounds} rounds of {count:,}\n")
    print(f"{'':20}  messages/s  broker CPU µs")
    ours, theirs = ([*map(median, zip(*it.rounds[1:], strict=True))] for it in systems)
    for system, (rate, cpu) in zip(systems, (ours, theirs), strict=True):
        print(f"{system.name:20}  {rate:10,.0f}  {cpu:13.1f}")
    print(f"{'ratio':20}  {ours[0] / theirs[0]:10.2f}  {ours[1] / theirs[1]:13.2f}", flush=True)


def idle(dev: Dev, count: int) -> None:
    """Each has its own client ID and one subscription. These packets are MQTT 3.1.1."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    host, port = dev.address("a").split(":")
    with ExitStack() as stack:
        for number in range(count):
            name = b"\0\x0cdevice/%05d" % number
            client = stack.enter_context(socket.create_connection((host, int(port)), 30))
            client.sendall(b"\x10\x18\0\4MQTT\4\2\0\0" + name + b"\x82\x11\0\1" + name + b"\0")
            if client.makefile("rb").read(9) != b"\x20\2\0\0\x90\3\0\1\0":
                sys.exit(f"bench: idle client {number} was refused")
        resident = memory_mib(dev.pid("a"), "VmRSS")
    print(f"\n{count:,} idle MQTT clients, under a limit of 256 MiB: {resident:.0f} MiB resident")


def is_installed(program: str, package: str) -> bool:
    if not (found := shutil.which(program)):
        print(f"bench: a row is left out. Put {program} on PATH ({package}).", file=sys.stderr)
    return bool(found)


def rows(stack: ExitStack, folder: Path, args: argparse.Namespace) -> None:
    dev = Dev.start(stack, folder, [args.spanmq], lone_broker(folder, **MEMORY))
    rounds, scale = (1, 10) if args.quick else (3, 1)

    def beside(peer: System, destination: str) -> list[System]:
        return [System("spanmq", dev.address("a"), dev.pid("a"), destination), peer]

    if "amqp" in args.rows and rabbitmq.is_installed():
        with ExitStack() as peers:
            version, (pid,) = rabbitmq.start(peers, folder, [address := activemq.free_address()])
            systems = beside(System(f"RabbitMQ {version}", address, pid, rabbitmq.QUEUE), "amqp")
            title = "AMQP, durable, 1 KiB"
            compare(title, systems, through_a_queue("amqp"), 30_000 // scale, rounds)
    if "stomp" in args.rows and (home := activemq.find()):
        with ExitStack() as peers:
            address = activemq.free_address()
            server = activemq.start_server(peers, folder, home, "b", address, scheme="stomp")
            name = f"ActiveMQ {activemq.wait_until_started(server)}"
            systems = beside(System(name, address, server.process.pid, "/queue/s"), "/queue/s")
            title = "STOMP, persistent, 1 KiB"
            compare(title, systems, through_a_queue("stomp"), 20_000 // scale, rounds)
    if "mqtt" in args.rows and is_installed("mosquitto", "mosquitto, with its clients"):
        with ExitStack() as peers:
            host, port = (address := activemq.free_address()).split(":")
            # By default it drops what a subscriber is over 1,000 messages behind with.
            config = f"listener {port} {host}\nallow_anonymous true\nmax_queued_messages 0\n"
            (folder / "mosquitto.conf").write_text(config)
            command = ["mosquitto", "-c", str(folder / "mosquitto.conf")]
            server = Server.start(peers, folder / "mosquitto.log", command)
            name = f"mosquitto {server.wait_for('version (.+) running')}"
            systems = beside(System(name, address, server.process.pid, "fan"), "fan")
            title = f"MQTT, QoS 0, 128 bytes, to {SUBSCRIBERS} subscribers"
            compare(title, systems, fan_out, 100_000 // scale, rounds)


def main() -> None:
    parser, every = arguments(__doc__), ["amqp", "stomp", "mqtt", "idle"]
    parser.add_argument("--quick", action="store_true", help="rough, and in less time")
    parser.add_argument("--rows", nargs="+", choices=every, default=every)
    args = parser.parse_args()
    with workspace(args.data) as (stack, folder):
        rows(stack, folder, args)
    if "idle" in args.rows:
        with workspace(args.data) as (stack, folder):
            dev = Dev.start(stack, folder, [args.spanmq], lone_broker(folder, **MEMORY))
            idle(dev, IDLE_CLIENTS // (10 if args.quick else 1))


if __name__ == "__main__":
    main()
