"""RabbitMQ as a peer: nodes on loopback, with quorum queues."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from activemq import free_address
from contender import Contender, Load, on_threads
from servers import Server

NAME = "RabbitMQ"
QUEUE = "/queues/bench"
DEFINITIONS = {
    "vhosts": [{"name": "/"}],
    "users": [{"name": "guest", "password": "guest", "tags": []}],
    "permissions": [
        {"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
    ],
    "queues": [
        {
            "name": "bench",
            "vhost": "/",
            "durable": True,
            "auto_delete": False,
            "arguments": {"x-queue-type": "quorum"},
        }
    ],
}


def is_installed() -> bool:
    if not (found := shutil.which("rabbitmq-server")):
        print(
            "bench: RabbitMQ is left out. Install conda-forge's rabbitmq-server.", file=sys.stderr
        )
    return bool(found)


def start(stack: ExitStack, parent: Path, addresses: list[str]) -> tuple[str, list[int]]:
    """A cluster with a node at each address. Gives its version and its processes."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "definitions.json").write_text(json.dumps(DEFINITIONS))
    (folder / "plugins").write_text("[].")
    # Otherwise it would leave a port mapper behind.
    mapper = free_address().split(":")[1]
    Server.start(stack, folder / "epmd.log", ["epmd", "-address", "127.0.0.1", "-port", mapper])
    nodes = {f"bench{at}@localhost": address for at, address in enumerate(addresses)}
    shared = {
        "definitions.import_backend": "local_filesystem",
        "definitions.local.path": folder / "definitions.json",
        "log.console": "true",
        "cluster_formation.peer_discovery_backend": "classic_config",
        **{f"cluster_formation.classic_config.nodes.{at}": it for at, it in enumerate(nodes, 1)},
    }
    for node, address in nodes.items():
        settings = shared | {"listeners.tcp.1": address}
        (folder / f"{node}.conf").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
        variables = {
            "HOME": folder,
            "ERL_EPMD_PORT": mapper,
            "RABBITMQ_NODENAME": node,
            "RABBITMQ_DIST_PORT": free_address().split(":")[1],
            "RABBITMQ_CONFIG_FILE": folder / f"{node}.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder / "logs",
            "RABBITMQ_PID_FILE": folder / f"{node}.pid",
            # Schedulers that spin while they wait would count as its work.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none"
            " -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        command = ["env", *(f"{k}={v}" for k, v in variables.items()), "rabbitmq-server"]
        server = Server.start(stack, folder / f"{node}.log", command)
        server.wait_for("(Server startup complete)")
    pids = [int((folder / f"{node}.pid").read_text()) for node in nodes]
    return server.wait_for(r"Starting RabbitMQ (\S+)"), pids


def contenders(
    stack: ExitStack, folder: Path, clients: Path, load: Load
) -> tuple[str, list[Contender]]:
    """The services publish on the node that leads their queues, and the workers are on another."""
    addresses = [free_address() for _ in range(load.replicas)]
    version, pids = start(stack, folder, addresses)
    endpoints = load.endpoints({"a": addresses[0], "c": addresses[-1]})
    return version, on_threads(NAME, [str(clients / "rabbitmq-load"), *endpoints], load, pids)
