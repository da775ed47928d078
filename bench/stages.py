"""Shares out each broker's CPU among its stages, from perf's stacks, under a flat-out load.

Only the engine is one task for the whole broker, so its share gives a ceiling for many cores.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contender import Contender, Load
from ours import TLS, Spanmq
from servers import arguments, workspace

SECONDS = 4
LOADS = {
    "transient": Load(),
    "persistent": Load(inflight=256),
    "latency": Load(rate=1000),
    "services": Load(inflight=1, services=64),
}
# A sample belongs to the first stage that any of its frames matches.
STAGES = {
    "engine": r"spanmq_broker::driver|spanmq_engine::supervisor",
    "disk": r"store::job|ext4_|xfs_|btrfs_|fdatasync",
    "sockets": r"\btcp_\w+|\bsock_\w+",
    "TLS": r"rustls|ring_core",
    "framing": r"\b(h2|hyper|tonic|prost|spanmq_front|spanmq_protocols|spanmq_broker)::",
    "scheduling": r"",
}


def sample(folder: Path, contender: Contender) -> list[Counter[str]]:
    """For each broker, how many samples each stage has."""
    data, pids = str(folder / "perf.data"), ",".join(map(str, contender.server_pids))
    with ThreadPoolExecutor() as pool:
        load = pool.submit(contender.run, SECONDS + 1)
        time.sleep(0.5)
        record = ["perf", "record", "-q", "-F", "499", "--call-graph", "dwarf,32768", "-m", "16M"]
        subprocess.run([*record, "-p", pids, "-o", data, "sleep", str(SECONDS)], check=True)
        load.result()
    script = ["perf", "script", "-i", data, "--no-inline", "-F", "pid,ip,sym"]
    stacks = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    counts: dict[int, Counter[str]] = {pid: Counter() for pid in contender.server_pids}
    for stack in filter(str.strip, stacks.split("\n\n")):
        stage = next(name for name, pattern in STAGES.items() if re.search(pattern, stack))
        counts[int(stack.split()[0])][stage] += 1
    return list(counts.values())


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--case", choices=LOADS, action="append", help="only this")
    args = parser.parse_args()
    if not shutil.which("perf"):
        sys.exit("bench: install perf first")
    with workspace(args.data) as (stack, folder):
        network = Spanmq.start(stack, folder, args, TLS)
        for case in args.case or LOADS:
            load = LOADS[case]
            if load.services:
                own = Spanmq.for_services(stack, folder, args, load)
                contender = own.stub(args.load_client, load)
            else:
                contender = network.contender(load)
            # Sampling has a cost, so the CPU for a message is from a round without it.
            cpu_us = contender.run(SECONDS)["brokerCpuUs"]
            brokers = sample(folder, contender)
            total = sum(counts.total() for counts in brokers)
            print(f"\n{case}, {contender.name}: shares of {cpu_us:.2f} µs a message\n")
            print("broker" + "".join(f"{stage:>12}" for stage in STAGES))
            for name, counts in [
                *zip("abcd", brokers, strict=True),
                ("all", sum(brokers, Counter[str]())),
            ]:
                print(f"{name:6}" + "".join(f"{counts[stage] / total:12.1%}" for stage in STAGES))
            engine_us = cpu_us * max(counts["engine"] for counts in brokers) / total
            print(f"\nestimated: the busiest engine is full at {1e6 / engine_us:,.0f} messages/s")


if __name__ == "__main__":
    main()
