"""Counts what one persistent message costs: packets, log records, syncs, wake-ups and system calls.

Only system calls are counted with strace. It slows a system, whose batches then grow.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import activemq
import nats
from contender import Contender, Load
from ours import Spanmq
from servers import Server, arguments, workspace
from usage import wakeups

SECONDS = 2
LOADS = {
    "one in flight": Load(inflight=1),
    "256 in flight": Load(inflight=256),
    "64 services": Load(inflight=1, services=64),
}
METRICS = {"packets": "bridge_packets", "records": "log_records", "syncs": "log_commits"}


def trace_calls(folder: Path, contender: Contender) -> dict[str, float]:
    pids = [f"--attach={pid}" for pid in contender.server_pids]
    with ExitStack() as stack:
        strace = Server.start(stack, folder / "strace.log", ["strace", "-f", "-c", *pids])
        strace.wait_for(r"Process (\d+) attached", len(pids))
        published = contender.run(SECONDS)["published"]
        strace.process.send_signal(signal.SIGINT)
        strace.process.wait()
    rows = re.findall(r"^\s*\S+\s+\S+\s+\d+\s+(\d+).* (\w+)$", strace.log.read_text(), re.M)
    calls = {name: int(count) / published for count, name in rows}
    return {"syncs": calls.get("fsync", 0) + calls.get("fdatasync", 0), "calls": calls["total"]}


def read_counters(brokers: Spanmq) -> Counter[str]:
    sums = Counter({"wake-ups": sum(map(wakeups, brokers.pids))})
    log = (brokers.folder / "spanmq.log").read_text()
    for address in re.findall(r"serving metrics listen=(\S+)", log):
        with build_opener(ProxyHandler({})).open(f"http://{address}/metrics") as response:
            text = response.read().decode()
        for column, name in METRICS.items():
            sums[column] += sum(map(int, re.findall(rf"^spanmq_{name}_total\S* (\d+)", text, re.M)))
    return sums


def count_ours(brokers: Spanmq, contender: Contender) -> dict[str, float]:
    before = read_counters(brokers)
    published = contender.run(SECONDS)["published"]
    counts = {name: sum_ / published for name, sum_ in (read_counters(brokers) - before).items()}
    return trace_calls(brokers.folder, contender) | counts


def count_peer(folder: Path, contender: Contender) -> dict[str, float]:
    before = sum(map(wakeups, contender.server_pids))
    published = contender.run(SECONDS)["published"]
    woken = sum(map(wakeups, contender.server_pids)) - before
    return trace_calls(folder, contender) | {"wake-ups": woken / published}


def show(name: str, load: str, counts: dict[str, float]) -> None:
    columns = (*METRICS, "wake-ups", "calls")
    cells = (f"{counts[it]:8.3f} {it}" if it in counts else " " * (9 + len(it)) for it in columns)
    print(f"{name:24}  {load:13}", *cells, flush=True)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only-ours", action="store_true")
    args = parser.parse_args()
    if not shutil.which("strace"):
        sys.exit("bench: install strace first")
    os.environ["SPANMQ_METRICS_LISTEN"] = "127.0.0.1:0"
    found, home = (None, None) if args.only_ours else (nats.find(), activemq.find())
    for title, load in LOADS.items():
        with workspace(args.data) as (stack, folder):
            if load.services:
                brokers = Spanmq.for_services(stack, folder, args, load)
                ours = brokers.stub(args.load_client, load)
            else:
                ours = (brokers := Spanmq.start(stack, folder, args)).contender(load)
            show(ours.name, title, count_ours(brokers, ours))
            for name in (nats.SYNCED, nats.UNSYNCED):
                if found:
                    peer = nats.Nats.start(stack, folder, found[0], args.peer_load, name, load)
                    show(name, title, count_peer(folder, peer.contenders(load)[0]))
            if home and not load.services:
                network = activemq.ActiveMq.start(stack, folder, home)
                show(activemq.NAME, title, count_peer(folder, network.contender(load)))


if __name__ == "__main__":
    main()
