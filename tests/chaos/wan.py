"""Long links between this network namespace and others, for chaos and for bench/sites.py.

    wan.py MTU NAMESPACE…

Link N, counted from 1, has the address 10.79.N.1 here. In its namespace it is the device `wan`,
with 10.79.N.2 and the default route. The first line of output is `netem` if the kernel has that,
and otherwise `relay`: this process then carries each IP packet between two TUN devices, until stdin
ends. Either way it is real TCP that meets the delay and the loss.

Each line of input is `NAMESPACE ROUND_TRIP_MS LOSS_FROM_IT LOSS_TO_IT`, with losses from 0 to 1,
and is answered with `ok`.
"""

from __future__ import annotations

import fcntl
import os
import random
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
QUEUE_PACKETS = 50_000
# So that reading a burst does not keep packets that are due waiting.
READ_AT_ONCE = 32


def ip(script: str, *flags: str) -> None:
    subprocess.run(["ip", *flags, "-batch", "-"], input=script, text=True, check=True)


def has_netem() -> bool:
    command = "tc qdisc add dev lo root netem && tc qdisc del dev lo root"
    return bool(shutil.which("tc")) and not subprocess.call(
        command, shell=True, stderr=subprocess.DEVNULL
    )


def open_tun(name: str) -> int:
    try:
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        sys.exit(f"wan: this kernel has no netem, and /dev/net/tun cannot be used: {error}")
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


@dataclass
class Way:
    """One direction of a relayed link."""

    source: int
    sink: int
    delay: float = 0
    loss: float = 0
    packets: deque[tuple[float, bytes]] = field(default_factory=deque)

    def read(self, mtu: int) -> None:
        with suppress(BlockingIOError):
            for _ in range(READ_AT_ONCE):
                packet = os.read(self.source, mtu)
                if random.random() >= self.loss and len(self.packets) < QUEUE_PACKETS:
                    self.packets.append((time.monotonic() + self.delay, packet))

    def write(self, now: float) -> None:
        while self.packets and self.packets[0][0] <= now:
            # A device that is down takes nothing.
            with suppress(OSError):
                os.write(self.sink, self.packets.popleft()[1])


class Link:
    def __init__(self, number: int, namespace: str, mtu: int, is_relayed: bool) -> None:
        self.device, self.namespace, self.ways = f"wan{number}", namespace, []
        if is_relayed:
            near, far = open_tun(self.device), open_tun("wan")
            self.ways = [Way(far, near), Way(near, far)]
        else:
            ip(f"link add {self.device} type veth peer name wan")
        up, net = f"up mtu {mtu} txqueuelen 10000", f"10.79.{number}"
        ip(f"link set wan netns {namespace}\nlink set {self.device} {up}")
        ip(f"address add {net}.1/24 dev {self.device}")
        there = f"link set wan {up}\naddress add {net}.2/24 dev wan\nroute add default via {net}.1"
        ip(there, "-n", namespace)

    def shape(self, round_trip_ms: float, losses: list[float]) -> None:
        if self.ways:
            for way, loss in zip(self.ways, losses, strict=True):
                way.delay, way.loss = round_trip_ms / 2000, loss
            return
        ends = [f"-n {self.namespace} qdisc replace dev wan", f"qdisc replace dev {self.device}"]
        for end, loss in zip(ends, losses, strict=True):
            netem = f"limit {QUEUE_PACKETS} delay {round_trip_ms / 2}ms loss {loss * 100}%"
            subprocess.run(f"tc {end} root netem {netem}".split(), check=True)


def main() -> None:
    mtu, is_relayed = int(sys.argv[1]), not has_netem()
    links = {it: Link(n, it, mtu, is_relayed) for n, it in enumerate(sys.argv[2:], 1)}
    ways = {way.source: way for link in links.values() for way in link.ways}
    print("relay" if is_relayed else "netem", flush=True)
    while True:
        due = min((way.packets[0][0] for way in ways.values() if way.packets), default=None)
        wait = None if due is None else max(due - time.monotonic(), 0)
        for source in select.select([0, *ways], [], [], wait)[0]:
            if source in ways:
                ways[source].read(mtu)
            elif words := sys.stdin.readline().split():
                links[words[0]].shape(float(words[1]), [float(it) for it in words[2:]])
                print("ok", flush=True)
            else:
                return
        for way in ways.values():
            way.write(time.monotonic())


if __name__ == "__main__":
    main()
