"""Rewrites cli/layout.ld from the functions that a sidecar and a broker run under callgrind.

A stale list costs only memory. Names are written without their hashes, which change with each
version of a dependency.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from contender import Load
from ours import OURS, TLS, Spanmq
from servers import Dev, Server, arguments, lone_broker, workspace

SCRIPT = Path(__file__).resolve().parent.parent / "cli" / "layout.ld"
REST_SECONDS = 8
# The objects of the program's own crate.
OWN = "spanmq"


def output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def traced(folder: Path, program: str) -> list[str]:
    flags = ["--trace-children=yes", "--demangle=no", "--compress-strings=no", "--quiet"]
    return [
        "valgrind",
        "--tool=callgrind",
        f"--callgrind-out-file={folder}/ran.%p",
        *flags,
        program,
    ]


def functions(folder: Path, command: str) -> set[str]:
    """Those that the processes of one subcommand have run."""
    found = set()
    for text in (path.read_text() for path in folder.glob("ran.*")):
        if re.search(rf"^cmd: +\S+ {command} ", text, re.M):
            found |= set(re.findall(r"^fn=([^'\n]+)", text, re.M))
    return found


def start_sidecar(stack: ExitStack, folder: Path, launcher: list[str], *flags: str) -> str:
    command = [*launcher, "sidecar", "--listen", "127.0.0.1:0", *flags]
    return Server.start(stack, folder / "sidecar.log", command).wait_for(r"^listening on (\S+)\n")


def at_rest(folder: Path, args: Namespace) -> None:
    with ExitStack() as stack:
        dev = Dev.start(stack, folder, traced(folder, args.spanmq), lone_broker(folder))
        address = start_sidecar(stack, folder, traced(folder, args.spanmq), "-s", dev.address("a"))
        live = [args.spanmq, "sub", "topic:t", "-s", address]
        Server.start(stack, folder / "sub.log", live).wait_for(r"^(ready)$")
        for command in (["pub", "queue:q", "x"], ["sub", "queue:q", "--count", "1"]):
            output(args.spanmq, *command, "-s", address)
        time.sleep(REST_SECONDS)


def at_work(folder: Path, args: Namespace, name: str) -> None:
    with ExitStack() as stack:
        launcher = traced(folder, args.spanmq)
        brokers = Spanmq.start(stack, folder, args, name, launcher)
        for load in (Load(rate=200), Load(inflight=1), Load(inflight=1, services=4)):
            brokers.contender(load).run(1)
        if name == OURS:
            brokers.stub(args.load_client, Load(inflight=1, services=4)).run(1)
        address = start_sidecar(
            stack, folder, launcher, "-s", brokers.addresses["a"], *brokers.flags
        )
        output(
            args.spanmq, "bench", "queue:q", "--duration", "1s", "--inflight", "4", "-s", address
        )


def sections(program: Path) -> dict[str, set[tuple[str, str]]]:
    """For each function, the crates and the sections that it may have come from."""
    sysroot = Path(output("rustc", "--print", "target-libdir").strip())
    by_address = defaultdict(list)
    for address, name in re.findall(r"^(\w+) [tTW] (\S+)$", output("nm", program), re.M):
        by_address[address].append(name)
    found = defaultdict(set)
    for library in [*(program.parent / "deps").glob("*.rlib"), *sysroot.glob("*.rlib")]:
        symbols = re.findall(r" F (\.text\S*)\s.* (\S+)$", output("objdump", "-t", library), re.M)
        for section, name in symbols:
            found[name].add((library.name.split("-")[0], section))
    for names in by_address.values():
        if not any(name in found for name in names):
            own = {(OWN, f".text.{name}") for name in names}
            found.update(dict.fromkeys(names, own))
    # A crate has private copies of small functions. Its symbols follow the name of its file.
    for table in output("readelf", "-sW", program).split(" FILE "):
        if re.match(rf".* {OWN}\.", table):
            for name in re.findall(r" FUNC +LOCAL +DEFAULT +\d+ (\S+)", table):
                found[name] = found[name] | {(OWN, f".text.{name}")}
    return found


def describe(places: Iterable[tuple[str, str]]) -> list[str]:
    lines = []
    by_crate = defaultdict(list)
    for crate, section in sorted(places):
        by_crate[crate].append(section)
    for crate, patterns in by_crate.items():
        lines += [f"*/{crate}-*(", *patterns, ")"]
    return lines


def without_hash(section: str) -> str:
    return re.sub(
        r"(?<=Cs)[0-9A-Za-z]{10,11}_", "*_", re.sub(r"17h[0-9a-f]{16}E.*", "17h*", section)
    )


def main() -> None:
    args = arguments(__doc__).parse_args()
    if not (shutil.which("valgrind") and shutil.which("objdump")):
        sys.exit("bench: install valgrind and binutils first")
    with workspace(args.data) as (_, parent):
        rest, work = parent / "rest", parent / "work"
        rest.mkdir()
        work.mkdir()
        at_rest(rest, args)
        os.environ["SPANMQ_METRICS_LISTEN"] = "127.0.0.1:0"
        for name in (OURS, TLS):
            at_work(work, args, name)
        groups = {
            "A sidecar at rest": functions(rest, "sidecar"),
            "A sidecar at work, with TLS and metrics": functions(work, "sidecar"),
            "A broker at rest": functions(rest, "broker"),
            "A broker at work, with TLS and metrics": functions(work, "broker"),
        }
    known, placed = sections(Path(args.spanmq)), set[tuple[str, str]]()
    lines = ["/* Written by `bench/run layout`. */", "SECTIONS {", ".text.used : {"]
    for title, names in groups.items():
        places = {(crate, without_hash(it)) for name in names for crate, it in known.get(name, ())}
        lines += [f"/* {title} */", *describe(places - placed)]
        placed |= places
    SCRIPT.write_text("\n".join([*lines, "}", "} INSERT BEFORE .text;", ""]))
    print(f"wrote {len(placed):,} patterns to {SCRIPT}")


if __name__ == "__main__":
    main()
