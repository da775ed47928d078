"""spanmq as a contender: hub b, with spokes a, c and d."""

from __future__ import annotations

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from contender import Contender, Load, client_process
from servers import HUB_AND_SPOKE, Dev, start_sidecar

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
    ) -> Spanmq:
        folder = Path(tempfile.mkdtemp(dir=parent))
        program = launcher or [args.spanmq]
        dev = Dev.start(stack, folder, program, HUB_AND_SPOKE, *(["--tls"] if name == TLS else []))
        addresses, pids = {it: dev.address(it) for it in "abcd"}, [dev.pid(it) for it in "abcd"]
        trust = ["--ca", str(dev.data / "tls" / "ca.crt")] if name == TLS else []
        return cls(name, args.spanmq, folder, addresses, pids, trust)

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
        client = client_process([load_client, "stub", *load.endpoints(self.addresses)], load)
        return Contender(STUB, client, self.pids)
