"""Measures what a sidecar costs: its memory when idle, its latency, and its share of the rate.

The same load runs on one broker directly and through sidecars, in turns. It reads memory from
/proc, and so needs Linux.
"""

from __future__ import annotations

import os
import time

from contender import Contender, Load, client_process, take_turns
from servers import Dev, Server, arguments, lone_broker, start_sidecar, workspace
from usage import memory_mib

SETTLE_SECONDS = 3


def print_memory(when: str, sidecar: Server) -> None:
    time.sleep(SETTLE_SECONDS)
    fields = ("VmRSS", "RssAnon", "VmHWM")
    resident, own, peak = (memory_mib(sidecar.process.pid, field) for field in fields)
    print(f"{when}: {resident:.1f} MiB resident, {own:.1f} MiB of it its own; peak {peak:.1f} MiB")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--seconds", type=float, default=3, help="of each round")
    parser.add_argument("--rate", type=int, default=1000, help="a second, for the latency")
    args = parser.parse_args()

    with workspace(args.data) as (stack, folder):
        dev = Dev.start(stack, folder, [args.spanmq], lone_broker(folder))
        broker = dev.address("a")
        near, publishing = start_sidecar(stack, folder / "pub.log", args.spanmq, broker)
        far, consuming = start_sidecar(stack, folder / "sub.log", args.spanmq, broker)
        pids = [dev.pid("a"), near.process.pid, far.process.pid]
        paths = {
            "direct": (broker, broker),
            "a sidecar for the producer": (publishing, broker),
            "a sidecar for the consumer": (broker, consuming),
            "a sidecar for each": (publishing, consuming),
        }

        def measure(title: str, load: Load) -> list[Contender]:
            target = ["queue:bench"] if load.inflight else ["topic:bench", "--transient"]
            command = [args.spanmq, "bench", *target, "-o", "json"]
            contenders = [
                Contender(name, client_process([*command, "--pub", into, "--sub", out], load), pids)
                for name, (into, out) in paths.items()
            ]
            take_turns(title, contenders, args.rounds, args.seconds)
            return contenders

        print(f"\nsidecars on one broker; {os.cpu_count()} CPUs\n")
        print_memory("idle, with no client", near)
        idle = [args.spanmq, "sub", "topic:idle", "-s", consuming]
        Server.start(stack, folder / "idle.log", idle).wait_for(r"^(ready)$")
        print_memory("idle, connected, with one subscriber", far)

        direct, *others = measure(f"transient messages, {args.rate} a second", Load(rate=args.rate))
        print()
        for other in others:
            added = other.median("p50Us") - direct.median("p50Us")
            print(f"{other.name} adds {added:.0f} µs at the median")

        for title, load in (("transient", Load()), ("persistent", Load(inflight=256))):
            direct, *_, both = measure(f"{title} messages, flat out", load)
            print(f"\n{both.name} / direct: {both.median('rate') / direct.median('rate'):.2f}")

        print()
        print_memory("the producer's sidecar, idle again", near)
        print_memory("the consumer's sidecar, idle again", far)


if __name__ == "__main__":
    main()
