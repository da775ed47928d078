"""Holds the crates to the arrows in docs/architecture.md, and their modules to having no circle.

With folders as arguments, it only looks for circles in those crates.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

from modules import Name, read, uses

PROTOCOLS = ("amqp", "mqtt", "openwire", "stomp")
ARROWS = {
    "cli": {"operator", "broker", "sidecar", "client", "control", "load"},
    "operator": {"control"},
    "broker": {"engine", "protocols"},
    "engine": {"home"},
    "home": {"state"},
    "state": {"store"},
    "sidecar": {"protocols", "client"},
    "protocols": {*PROTOCOLS, "websocket"},
    **{name: {"front"} for name in PROTOCOLS},
}
# A crate may name these too, since the types that they define cross the arrows.
THROUGH = {
    "cli": {"front", "openwire"},
    "broker": {"home", "store", "front"},
    "engine": {"store"},
    "home": {"store"},
    "sidecar": {"front"},
    "protocols": {"front"},
}
FOR_ALL = {"api", "tls"}
NO_IO = {"tokio", "tonic"}
NEVER = {
    **dict.fromkeys(("store", "state", "home", "engine"), NO_IO),
    "control": {"kube", "kube-client"},
}
MOST_LINES = 15_000


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def circles(root: Path) -> Iterator[str]:
    """Siblings count as one node each, with all that is below them, and their parent as another."""
    levels: dict[Name, dict[Name, dict[Name, str]]] = {}
    for (user, used), example in uses(read(root)).items():
        depth = 0
        while user[depth : depth + 1] == used[depth : depth + 1]:
            depth += 1
        edges = levels.setdefault(user[:depth], {}).setdefault(user[: depth + 1], {})
        edges.setdefault(used[: depth + 1], f"{'::'.join(user) or 'crate'} uses {example}")
    for graph in levels.values():
        while True:
            try:
                TopologicalSorter(graph).prepare()
                break
            except CycleError as error:
                steps = list(pairwise(reversed(error.args[1])))
                told = (f"{graph[a].pop(b)} of {'::'.join(b) or 'crate'}" for a, b in steps)
                yield f"{root.parent} has a circle: {'; '.join(told)}"


def roots(folder: Path) -> list[Path]:
    return [it for it in (folder / "src/lib.rs", folder / "src/main.rs") if it.exists()]


def problems() -> Iterator[str]:
    for package in json.loads(cargo("metadata", "--no-deps", "--format-version=1"))["packages"]:
        folder = Path(package["manifest_path"]).parent.relative_to(Path.cwd())
        name = folder.name
        allowed = ARROWS.get(name, set()) | THROUGH.get(name, set()) | FOR_ALL
        for needed in package["dependencies"]:
            is_ours = "path" in needed and needed["kind"] != "dev"
            if is_ours and Path(needed["path"]).name not in allowed:
                yield f"{name} may not depend on {needed['name']}"
        if name in NEVER:
            tree = cargo("tree", "-p", package["name"], "--edges=normal", "--prefix=none")
            for banned in NEVER[name] & {line.split()[0] for line in tree.splitlines()}:
                yield f"{name} may not depend on {banned}, even through another crate"
        lines = sum(it.read_text().count("\n") for it in (folder / "src").rglob("*.rs"))
        if lines > MOST_LINES:
            yield f"{folder}/src has {lines} lines, and a crate may have {MOST_LINES}"
        for root in roots(folder):
            yield from circles(root)


def main() -> None:
    asked = [root for folder in sys.argv[1:] for root in roots(Path(folder))]
    found = [it for root in asked for it in circles(root)] if asked else list(problems())
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
