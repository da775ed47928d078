"""Runs `load rounds`, which waits while its brokers are measured."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable


def measure(command: list[str], meter: Callable[[], float]) -> tuple[float, int]:
    """How far the meter rises, and over how many deliveries."""
    readings, line = [], ""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as client:
        for _ in ("ready", "done"):
            if not (line := client.stdout.readline() if client.stdout else ""):
                sys.exit(f"bench: this failed: {' '.join(command)}")
            readings.append(meter())
            print(file=client.stdin, flush=True)
    return readings[1] - readings[0], int(line)
