"""A hub under `spanmq dev --tls` and a site under `spanmq join`, with a long path between them.

rate: one bridge beside one plain TCP stream, at 100 ms.
outbox: a site is cut off, takes a million messages, is killed and restarted, and delivers them.
flaps: how often a loaded bridge goes down, at 300 ms with 1% loss.

It runs in namespaces of its own, so it needs no root and leaves the host's network alone.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from servers import Dev, Server, arguments, workspace, write_manifest

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]
WAN = Path(__file__).resolve().parent.parent / "tests" / "chaos" / "wan.py"
AT_SITE = ["nsenter", "--net=/run/netns/site"]
HUB, SITE = "10.79.1.1", "127.0.0.1:7400"
EXPOSED_PORT, TCP_PORT = 30400, 30401
BODY_BYTES = 16 << 10
WARM_ROUND_TRIPS = 40
LARGE_BUFFER_BYTES = 64 << 20

# One plain stream. The receiver reports as `load stream take` does, in bytes.
TCP_SEND = f"""
import socket
out, chunk = socket.create_connection(("{HUB}", {TCP_PORT})), bytes(1 << 20)
while True: out.sendall(chunk)
"""
TCP_TAKE = f"""
import socket, time
listener, room, taken, due = socket.create_server(("", {TCP_PORT})), bytearray(1 << 20), 0, 0
print(0, 0, 0, flush=True)
stream, began = listener.accept()[0], time.monotonic()
while count := stream.recv_into(room):
    taken, now = taken + count, time.monotonic() - began
    if now >= due: due = now + 0.1; print(now, taken, 0, flush=True)
"""


def shell(script: str, *prefix: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


@dataclass
class Network:
    args: argparse.Namespace
    stack: ExitStack
    folder: Path
    wan: subprocess.Popen[str]
    hub: Dev
    site: Server | None = None

    def shape(self, round_trip_ms: int, loss: float = 0) -> None:
        assert self.wan.stdin and self.wan.stdout
        print("site", round_trip_ms, loss, loss, file=self.wan.stdin, flush=True)
        self.wan.stdout.readline()

    def start_site(self, log: str, *flags: str) -> Server:
        join = [*AT_SITE, self.args.spanmq, "join", "--data", str(self.folder / "site"), *flags]
        self.site = Server.start(self.stack, self.folder / log, join)
        return self.site

    def trust(self) -> list[str]:
        return ["--ca", str(self.hub.data / "tls" / "ca.crt")]

    def stream(self, end: str, is_at_site: bool, destination: str, *flags: str) -> list[str]:
        command = [self.args.load_client, "stream", end]
        if is_at_site:
            return [*AT_SITE, *command, SITE, destination, *flags]
        return [*command, self.hub.address("hub"), destination, *self.trust(), *flags]

    def depth(self) -> int:
        """Of all queues and outboxes."""
        command = [self.args.spanmq, "queue", "ls", "-s", self.hub.address("hub"), *self.trust()]
        output = subprocess.check_output([*command, "-o", "json"], stderr=subprocess.DEVNULL)
        queues = json.loads(output)["queues"] + json.loads(output)["outboxes"]
        return sum(it["depth"] + it.get("inflight", 0) for it in queues)

    @contextmanager
    def flow(self, name: str, take: list[str], send: list[str]) -> Iterator[Server]:
        with ExitStack() as stack:
            taker = Server.start(stack, self.folder / f"{name}-take.log", take)
            taker.wait_for(r"^(\S+ 0 0)$")
            sender = Server.start(stack, self.folder / f"{name}-send.log", send)
            yield taker
            for end in (taker, sender):
                if end.process.poll() is not None:
                    sys.exit(f"bench: a client failed:\n{end.log.read_text()[-2000:]}")

    def messages(
        self, name: str, destination: str, is_upward: bool = True
    ) -> AbstractContextManager[Server]:
        take = self.stream("take", not is_upward, destination)
        return self.flow(name, take, self.stream("send", is_upward, destination))


def progress(taker: Server) -> list[float]:
    """The seconds, the count and the gaps that it has last reported."""
    return [float(it) for it in taker.log.read_text().split("\n")[-2].split()]


@contextmanager
def network(
    args: argparse.Namespace, mtu: int, round_trip_ms: int, stores: bool = False, route: str = ""
) -> Iterator[Network]:
    """`route` has more settings for the route of each end."""
    with workspace(args.data) as (stack, folder):
        shell("ip netns add site; ip -n site link set lo up")
        stack.callback(shell, "ip netns del site; nft flush ruleset")
        command = [sys.executable, str(WAN), str(mtu), "site"]
        wan = subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(wan)
        assert wan.stdout
        args.path = wan.stdout.readline().strip() or sys.exit(1)
        brokers = [
            {"name": "hub", "expose": {"host": HUB, "port": EXPOSED_PORT}},
            {"name": "till", "site": "shop", "storeAndForward": {"enabled": stores}},
        ]
        manifest = write_manifest(folder, {"brokers": brokers, "defaultHome": "hub"})
        hub = Dev.start(stack, folder, [args.spanmq], manifest, "--tls")
        # The hub listens on loopback, so this stands for its Service.
        shell(f"""
            echo 1 > /proc/sys/net/ipv4/conf/wan1/route_localnet
            nft 'add table ip hub
                add chain ip hub service {{ type nat hook prerouting priority -100; }}
                add rule ip hub service tcp dport {EXPOSED_PORT} dnat to {hub.address("hub")}'
            ip route add 10.79.1.2 dev wan1 {route}
            ip -n site route add {HUB} dev wan {route}
        """)
        net = Network(args, stack, folder, wan, hub)
        net.shape(round_trip_ms)
        invite = [args.spanmq, "invite", "shop", "-s", hub.address("hub"), *net.trust()]
        invitation = folder / "invitation"
        invitation.write_bytes(subprocess.check_output(invite, stderr=subprocess.DEVNULL))
        net.start_site("site.log", "--invitation", str(invitation)).wait_for(r"^(ready)$")
        yield net


def speed(taker: Server, unit_bytes: int, args: argparse.Namespace) -> float:
    """In MB/s, once the windows have opened."""
    time.sleep(WARM_ROUND_TRIPS * args.round_trip / 1000)
    began, before, _ = progress(taker)
    time.sleep(args.seconds)
    ended, after, gaps = progress(taker)
    if gaps or ended == began:
        sys.exit(f"bench: the flow stalled, or had a gap:\n{taker.log.read_text()[-2000:]}")
    return (after - before) * unit_bytes / (ended - began) / 1e6


def rate(args: argparse.Namespace) -> None:
    print(f"\n| TCP buffers, at {args.round_trip} ms | plain TCP | transient | persistent |")
    print("|---|---|---|---|")
    for is_large in (False, True):
        with network(args, 65_000, args.round_trip) as net:
            settings = "/proc/sys/net/ipv4/tcp_rmem /proc/sys/net/ipv4/tcp_wmem"
            enlarge = f"for it in {settings}; do echo 4096 131072 {LARGE_BUFFER_BYTES} > $it; done"
            for prefix in [[], AT_SITE] if is_large else []:
                shell(enlarge, *prefix)
            python = [sys.executable, "-c"]
            with net.flow("tcp", [*python, TCP_TAKE], [*AT_SITE, *python, TCP_SEND]) as taker:
                plain = speed(taker, 1, args)
            cells = [f"up to {LARGE_BUFFER_BYTES >> 20} MiB" if is_large else "as they are"]
            cells.append(f"{plain:.0f} MB/s")
            for destination in ("topic:rate", "queue:rate"):
                with net.messages(destination[:5], destination) as taker:
                    ours = speed(taker, BODY_BYTES, args)
                cells.append(f"{ours:.0f} MB/s, {ours / plain:.0%}")
            print(f"| {' | '.join(cells)} |", flush=True)


def outbox(args: argparse.Namespace) -> None:
    flags = ["queue:sales", "--size", "128", "--count", str(args.messages)]
    with network(args, 1_500, 100, stores=True) as net:
        net.shape(100, loss=1)
        subprocess.run(net.stream("send", True, *flags), check=True)
        if net.depth() != 0:
            sys.exit("bench: the site was not cut off")
        listing = json.loads((net.folder / "site" / "network.json").read_text())
        assert net.site
        for pid in [net.site.process.pid, *listing["brokers"]["till"]["pids"]]:
            os.kill(pid, signal.SIGKILL)
        net.site.process.wait()
        net.start_site("site-again.log").wait_for("(a plan is in force)")
        net.shape(100)
        began = time.monotonic()
        lines = subprocess.check_output(net.stream("take", False, *flags), text=True).splitlines()
        took, first = time.monotonic() - began, float(lines[1].split()[0])
        while left := net.depth():
            if time.monotonic() > began + took + 10:
                sys.exit(f"bench: {left} messages are left over, so some came twice")
    print(
        f"\nAn outbox of {args.messages:,} messages came once and in order, over 100 ms: the first "
        f"{first:.1f} s after the path was back, and the last after {took:.1f} s."
    )


def flaps(args: argparse.Namespace) -> None:
    # CUBIC, which most machines have, takes loss much harder than BBR.
    with network(args, 1_500, 300, route=f"congctl {args.congestion}") as net:
        net.shape(300, loss=0.01)
        with (
            net.messages("up", "queue:orders") as up,
            net.messages("down", "topic:prices", is_upward=False) as down,
        ):
            time.sleep(args.minutes * 60)
            (seconds, orders, _), (_, prices, gaps) = progress(up), progress(down)
        assert net.site
        downs = max(it.log.read_text().count("bridge down") for it in (net.hub.server, net.site))
    up_rate, down_rate = (it * BODY_BYTES / seconds / 1e3 for it in (orders, prices))
    print(
        f"\nIn {args.minutes:g} minutes at 300 ms with 1% loss, under {args.congestion}: {downs} "
        f"flaps and {gaps:.0f} gaps, with {up_rate:.0f} kB/s up and {down_rate:.0f} kB/s down."
    )
    if downs:
        sys.exit(1)


def main() -> None:
    parts = {"rate": rate, "outbox": outbox, "flaps": flaps}
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="of those three (default: all)")
    parser.add_argument("--seconds", type=int, default=8, metavar="N", help="for each rate")
    parser.add_argument("--round-trip", type=int, default=100, metavar="MS", help="for rate")
    parser.add_argument("--messages", type=int, default=1_000_000, metavar="N", help="for outbox")
    parser.add_argument("--minutes", type=float, default=10, metavar="N", help="for flaps")
    parser.add_argument("--congestion", default="cubic", metavar="NAME", help="TCP's, for flaps")
    args = parser.parse_args()
    for unknown in set(args.parts) - set(parts):
        parser.error(f"there is no part called {unknown}; there are {', '.join(parts)}")
    if os.getpid() != 1:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, *sys.argv])
    shell("mount -n -t tmpfs tmpfs /run; ip link set lo up")
    for part in args.parts or parts:
        parts[part](args)
    print(f"\nThe path was made by {args.path}; {os.cpu_count()} CPUs.")


if __name__ == "__main__":
    main()
