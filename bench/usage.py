"""What processes use, as Linux tells it."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time, with that of threads that have ended."""
    # The clock that clock_getcpuclockid(3) names. /proc counts only in hundredths of a second.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def memory_mib(pid: int, field: str) -> float:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.M)
    return int(found[1]) / 1024 if found else float("nan")


def written_bytes(pid: int) -> tuple[int, int]:
    """What it has written to files and sockets, and the bytes of the file pages that it dirtied."""
    counts = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counts["wchar"]), int(counts["write_bytes"])


def wakeups(pid: int) -> int:
    """How often its present threads have gone to sleep."""
    total = 0
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with suppress(OSError):
            total += int(
                re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", status.read_text(), re.M)[0]
            )
    return total


def folder_mib(folder: Path) -> float:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / 2**20
