"""RabbitMQ as a peer: one node on loopback, with one quorum queue."""

from __future__ import annotations

import json
from contextlib import ExitStack
from pathlib import Path

from activemq import free_address
from servers import Server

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


def start(stack: ExitStack, folder: Path, address: str) -> tuple[str, int]:
    """Gives its version and its process."""
    (folder / "definitions.json").write_text(json.dumps(DEFINITIONS))
    settings = {
        "listeners.tcp.1": address,
        "definitions.import_backend": "local_filesystem",
        "definitions.local.path": folder / "definitions.json",
        "log.console": "true",
    }
    (folder / "rabbitmq.conf").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
    (folder / "plugins").write_text("[].")
    # Otherwise it would leave a port mapper behind.
    mapper = free_address().split(":")[1]
    Server.start(stack, folder / "epmd.log", ["epmd", "-address", "127.0.0.1", "-port", mapper])
    variables = {
        "HOME": folder,
        "ERL_EPMD_PORT": mapper,
        "RABBITMQ_NODENAME": "bench@localhost",
        "RABBITMQ_DIST_PORT": free_address().split(":")[1],
        "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
        "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
        "RABBITMQ_MNESIA_BASE": folder / "rabbitmq",
        "RABBITMQ_LOG_BASE": folder,
        "RABBITMQ_PID_FILE": folder / "rabbitmq.pid",
        # Schedulers that spin while they wait would count as its work.
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none"
        " -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
    }
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), "rabbitmq-server"]
    server = Server.start(stack, folder / "rabbitmq.log", command)
    server.wait_for("(Server startup complete)")
    return server.wait_for(r"Starting RabbitMQ (\S+)"), int((folder / "rabbitmq.pid").read_text())
