"""nats-server as a contender: hub b, with leaf nodes a, c and d."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from contender import Contender, Load, client_process
from servers import Server

CORE, UNSYNCED, SYNCED = "NATS core", "JetStream without sync", "JetStream with sync"


def find() -> tuple[str, str] | None:
    """The program and its version."""
    if program := shutil.which(os.environ.get("NATS_SERVER", "nats-server")):
        said = subprocess.run([program, "-v"], capture_output=True, text=True, check=False).stdout
        version = re.findall(r"\d+", said)[:3]
        if [int(part) for part in version] >= [2, 10]:
            return program, ".".join(version)
    print(
        "bench: NATS is left out. Install nats-server 2.10 or later (the package of Debian 13, or a"
        " release of nats-io/nats-server), then put it on PATH or set NATS_SERVER to its path.",
        file=sys.stderr,
    )
    return None


def start_server(stack: ExitStack, folder: Path, program: str, name: str, more: str) -> Server:
    config = folder / f"{name}.conf"
    config.write_text(f'server_name: {name}\nlisten: "127.0.0.1:-1"\n{more}\n')
    server = Server.start(stack, folder / f"{name}.log", [program, "-c", str(config)])
    server.wait_for("(Server is ready)")
    return server


@dataclass(frozen=True)
class Nats:
    name: str
    client: str
    addresses: dict[str, str]
    pids: list[int]

    @classmethod
    def start(cls, stack: ExitStack, parent: Path, program: str, client: str, name: str) -> Nats:
        folder = Path(tempfile.mkdtemp(dir=parent))
        sync = ", sync_interval: always" if name == SYNCED else ""
        store = "" if name == CORE else f'jetstream {{domain: hub, store_dir: "{folder}"{sync}}}'
        # Leaf nodes may otherwise compress, which spanmq does not and loopback does not reward.
        listen = f'leafnodes {{listen: "127.0.0.1:-1", compression: off}}\n{store}'
        servers = {"b": start_server(stack, folder, program, "b", listen)}
        hub = servers["b"].wait_for(r"Listening for leafnode connections on (\S+)\n")
        dial = f'leafnodes {{remotes: [{{url: "nats://{hub}", compression: off}}]}}'
        servers |= {spoke: start_server(stack, folder, program, spoke, dial) for spoke in "acd"}
        listening = r"Listening for client connections on (\S+)\n"
        addresses = {at: server.wait_for(listening) for at, server in servers.items()}
        return cls(name, client, addresses, [server.process.pid for server in servers.values()])

    def contenders(self, load: Load) -> list[Contender]:
        command = [self.client, *load.endpoints(self.addresses)]
        command += ["--jetstream"] if load.inflight else []
        variants = {"client on one thread": command, "client on all cores": [*command, "--threads"]}
        return [
            Contender(self.name, client_process(client, load), self.pids, variant)
            for variant, client in variants.items()
        ]
