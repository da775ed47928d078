"""nats-server as a contender: hub b, with leaf nodes a, c and d."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from activemq import free_address
from contender import Contender, Load, on_threads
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
        "bench: NATS is left out. Install nats-server 2.10 or later (Debian's from 13 on, or a"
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


def start_cluster(
    stack: ExitStack, folder: Path, program: str, count: int, settings: Callable[[str], str]
) -> dict[str, Server]:
    """The servers a, a1, a2 and so on."""
    routes = {f"a{at or ''}": free_address() for at in range(count)}
    urls = ", ".join(f'"nats://{it}"' for it in routes.values())
    servers = {}
    for name, own in routes.items():
        cluster = f'cluster {{name: a, listen: "{own}", routes: [{urls}]}}' if count > 1 else ""
        servers[name] = start_server(stack, folder, program, name, f"{settings(name)}\n{cluster}")
    return servers


@dataclass(frozen=True)
class Nats:
    name: str
    client: Path
    addresses: dict[str, str]
    pids: list[int]

    @classmethod
    def start(
        cls, stack: ExitStack, parent: Path, program: str, clients: Path, name: str, load: Load
    ) -> Nats:
        folder = Path(tempfile.mkdtemp(dir=parent))

        def store(at: str) -> str:
            if name == CORE or at[0] != ("a" if load.services else "b"):
                return ""
            sync = ", sync_interval: always" if name == SYNCED else ""
            return f'jetstream {{domain: hub, store_dir: "{folder / at}"{sync}}}'

        # Leaf nodes may otherwise compress, which spanmq does not and loopback does not reward.
        listen = f'leafnodes {{listen: "127.0.0.1:-1", compression: off}}\n{store("b")}'
        servers = {"b": start_server(stack, folder, program, "b", listen)}
        hub = servers["b"].wait_for(r"Listening for leafnode connections on (\S+)\n")
        dial = f'leafnodes {{remotes: [{{url: "nats://{hub}", compression: off}}]}}'
        servers |= start_cluster(
            stack, folder, program, load.replicas, lambda at: f"{dial}\n{store(at)}"
        )
        servers |= {spoke: start_server(stack, folder, program, spoke, dial) for spoke in "cd"}
        listening = r"Listening for client connections on (\S+)\n"
        addresses = {at: server.wait_for(listening) for at, server in servers.items()}
        pids = [server.process.pid for server in servers.values()]
        return cls(name, clients / "nats-load", addresses, pids)

    def contenders(self, load: Load) -> list[Contender]:
        command = [str(self.client), *load.endpoints(self.addresses)]
        command += ["--jetstream", "--replicas", str(load.replicas)] if load.inflight else []
        return on_threads(self.name, command, load, self.pids)
