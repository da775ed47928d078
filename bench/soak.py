"""Keeps a steady load on a topic and a queue, and shows whether memory and disk stay flat."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

from contender import Load
from ours import Spanmq
from servers import arguments, workspace
from usage import folder_mib, memory_mib

PARTS = 6
SAMPLE_SECONDS = 1
# Buffers and the log reach their size in the first parts, so the last third is held to the second.
MOST_GROWTH = 1.15


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=int, default=5000, help="a second, on each of the two")
    args = parser.parse_args()

    samples = []
    with ThreadPoolExecutor() as pool, workspace(args.data) as (stack, folder):
        network = Spanmq.start(stack, folder, args)
        loads = (Load(rate=args.rate), Load(rate=args.rate, inflight=4096))
        runs = [pool.submit(network.contender(load).run, args.minutes * 60) for load in loads]
        while len(wait(runs, SAMPLE_SECONDS).not_done) == len(runs):
            memory = sum(memory_mib(pid, "VmRSS") for pid in network.pids)
            samples.append((memory, folder_mib(network.folder)))
        published = sum(run.result()["published"] for run in as_completed(runs))

    print(f"\n{published:,.0f} messages, each once; the peaks of four brokers together\n")
    print("to minute  resident MiB  disk MiB")
    peaks = []
    for part in range(PARTS):
        within = samples[len(samples) * part // PARTS : len(samples) * (part + 1) // PARTS]
        peaks.append([max(figures) for figures in zip(*within, strict=True)])
        print(
            f"{args.minutes * (part + 1) / PARTS:9.1f}  {peaks[-1][0]:12.1f}  {peaks[-1][1]:8.1f}"
        )
    for name, figures in zip(("memory", "disk"), zip(*peaks, strict=True), strict=True):
        if max(figures[4:]) > MOST_GROWTH * max(figures[2:4]):
            sys.exit(f"bench: {name} is growing")


if __name__ == "__main__":
    main()
