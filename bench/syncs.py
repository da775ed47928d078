"""Counts with strace the syncs that each system makes for its persistent messages."""

from __future__ import annotations

import re
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import activemq
import nats
from contender import Contender, Load
from ours import Spanmq
from servers import Server, arguments, workspace

SECONDS = 2


def count(folder: Path, contender: Contender) -> str:
    pids = [f"--attach={pid}" for pid in contender.server_pids]
    with ExitStack() as stack:
        command = ["strace", "-f", "-c", "-e", "trace=fsync,fdatasync", *pids]
        strace = Server.start(stack, folder / "strace.log", command)
        strace.wait_for(r"Process (\d+) attached", len(pids))
        published = contender.run(SECONDS)["published"]
        strace.process.send_signal(signal.SIGINT)
        strace.process.wait()
    calls = re.findall(r"^\s*\S+\s+\S+\s+\d+\s+(\d+).* f\w*sync$", strace.log.read_text(), re.M)
    syncs = sum(map(int, calls))
    return f"{syncs:7,} syncs for {published:9,.0f} messages, {syncs / published:.3f} each"


def main() -> None:
    args = arguments(__doc__).parse_args()
    if not shutil.which("strace"):
        sys.exit("bench: install strace first")
    with workspace(args.data) as (stack, folder):
        loads = [Load(inflight=1), Load(inflight=256)]
        ours = Spanmq.start(stack, folder, args)
        systems = [[ours.contender(load) for load in loads]]
        if found := nats.find():
            for name in (nats.SYNCED, nats.UNSYNCED):
                peer = nats.Nats.start(stack, folder, found[0], args.peer_load, name, loads[0])
                systems.append([peer.contenders(load)[0] for load in loads])
        if home := activemq.find():
            network = activemq.ActiveMq.start(stack, folder, home)
            systems.append([network.contender(load) for load in loads])
        for contenders in systems:
            for load, it in zip(loads, contenders, strict=True):
                print(f"{it.name:22}  {load.inflight:3} in flight  {count(folder, it)}", flush=True)


if __name__ == "__main__":
    main()
