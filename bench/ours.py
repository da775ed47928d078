"""spanmq as a contender: hub b, with spokes a, c and d."""

from __future__ import annotations

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from contender import Contender, Load, client_process
from servers import HUB_AND_SPOKE, Dev, start_sidecar, write_manifest

OURS, TLS = "spanmq", "spanmq with TLS"
SIDECARS, STUB = "spanmq through sidecars", "spanmq with a plain stub"
JMS = "spanmq over JMS"


@dataclass(frozen=True)
class Spanmq:
    name: str
    program: str
    folder: Path
    addresses: dict[str, str]
    pids: list[int]
    flags: list[str] = field(default_factory=list)

    @classmethod
    def start(
        cls,
        stack: ExitStack,
        parent: Path,
        args: argparse.Namespace,
        name: str = OURS,
        launcher: list[str] | None = None,
        manifest: Path = HUB_AND_SPOKE,
    ) -> Spanmq:
        folder = Path(tempfile.mkdtemp(dir=parent))
        program = launcher or [args.spanmq]
        dev = Dev.start(stack, folder, program, manifest, *(["--tls"] if name == TLS else []))
        addresses, pids = {it: dev.address(it) for it in "abcd"}, [dev.pid(it) for it in "abcd"]
        trust = ["--ca", str(dev.data / "tls" / "ca.crt")] if name == TLS else []
        return cls(name, args.spanmq, folder, addresses, pids, trust)

    @classmethod
    def for_services(
        cls, stack: ExitStack, parent: Path, args: argparse.Namespace, load: Load
    ) -> Spanmq:
        """The same tree, with the home on a."""
        folder = Path(tempfile.mkdtemp(dir=parent))
        spec: dict[str, object] = {
            "brokers": [{"name": "a", "replicas": load.replicas}, *({"name": it} for it in "bcd")],
            "links": [{"from": spoke, "to": "b"} for spoke in "acd"],
            "defaultHome": "a",
        }
        dev = Dev.start(stack, folder, [args.spanmq], write_manifest(folder, spec))
        addresses = {"a": dev.leader_address(args.spanmq, "a"), "c": dev.address("c")}
        return cls(OURS, args.spanmq, folder, addresses, dev.pids())

    def behind_sidecars(self, stack: ExitStack) -> Spanmq:
        """The same brokers. The sidecars' CPU counts as theirs."""
        addresses, pids = {}, list(self.pids)
        for name in "acd":
            log = self.folder / f"sidecar-{name}.log"
            sidecar, addresses[name] = start_sidecar(stack, log, self.program, self.addresses[name])
            pids.append(sidecar.process.pid)
        return replace(self, name=SIDECARS, addresses=addresses, pids=pids)

    def contender(self, load: Load, name: str = "bench") -> Contender:
        target = [f"queue:{name}"] if load.inflight else [f"topic:{name}", "--transient"]
        command = [self.program, "bench", *target, "-o", "json", *self.flags]
        client = client_process([*command, *load.endpoints(self.addresses)], load)
        return Contender(self.name, client, self.pids)

    def stub(self, load_client: str, load: Load) -> Contender:
        command = [load_client, "services" if load.services else "stub"]
        client = client_process([*command, *load.endpoints(self.addresses)], load)
        return Contender(STUB, client, self.pids)
