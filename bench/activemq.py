"""ActiveMQ Classic as a contender: hub b, with a duplex connector from each of a, c and d."""

from __future__ import annotations

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from contender import PATIENCE_SECONDS, Contender, Load, Report
from servers import Server
from usage import cpu_seconds

NAME = "ActiveMQ"
SOURCE = Path(__file__).resolve().parent / "activemq-load" / "Load.java"
CONFIG = """<beans xmlns="http://www.springframework.org/schema/beans"
  xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
  xsi:schemaLocation="http://www.springframework.org/schema/beans
    http://www.springframework.org/schema/beans/spring-beans-2.0.xsd
    http://activemq.apache.org/schema/core
    http://activemq.apache.org/schema/core/activemq-core.xsd">
  <broker xmlns="http://activemq.apache.org/schema/core" useJmx="false" brokerName="{name}"
    dataDirectory="{data}">
    <networkConnectors>{bridge}</networkConnectors>
    <persistenceAdapter><kahaDB directory="{data}/kahadb"/></persistenceAdapter>
    <transportConnectors><transportConnector uri="tcp://{address}"/></transportConnectors>
  </broker>
</beans>
"""
BRIDGE = '<networkConnector uri="static:(tcp://{hub})" duplex="true" networkTTL="3"/>'


def find() -> Path | None:
    home = Path(os.environ.get("ACTIVEMQ_HOME", "/usr/share/activemq"))
    if (home / "bin" / "activemq.jar").exists() and shutil.which("javac"):
        return home
    print(
        "bench: ActiveMQ is left out. Install ActiveMQ 5 and a JDK (Debian's activemq and"
        " default-jdk-headless). If it is not in /usr/share/activemq, set ACTIVEMQ_HOME.",
        file=sys.stderr,
    )
    return None


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def start_server(
    stack: ExitStack, folder: Path, home: Path, name: str, address: str, hub: str = ""
) -> Server:
    data, bridge = folder / name, BRIDGE.format(hub=hub) if hub else ""
    data.mkdir()
    config = data / "activemq.xml"
    config.write_text(CONFIG.format(name=name, data=data, address=address, bridge=bridge))
    logging = "log4j.rootLogger=INFO,out\nlog4j.appender.out=org.apache.log4j.ConsoleAppender\n"
    logging += "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
    (data / "log4j.properties").write_text(logging)
    places = {"home": home, "base": data, "conf": data, "data": data, "classpath": data}
    command = ["java", "-Xmx1g", *(f"-Dactivemq.{key}={path}" for key, path in places.items())]
    command += ["-jar", str(home / "bin" / "activemq.jar"), "start", f"xbean:file:{config}"]
    return Server.start(stack, folder / f"{name}.log", command)


def wait_until_started(server: Server) -> str:
    """Gives its version."""
    return server.wait_for(r"Apache ActiveMQ (\S+) \(.*\) started")


@dataclass(frozen=True)
class ActiveMq:
    version: str
    pids: list[int]
    # For a topic and for a queue.
    clients: dict[bool, subprocess.Popen[str]]
    log: Path

    @classmethod
    def start(cls, stack: ExitStack, parent: Path, home: Path) -> ActiveMq:
        folder = Path(tempfile.mkdtemp(dir=parent))
        addresses = {name: free_address() for name in "abcd"}
        hub = start_server(stack, folder, home, "b", addresses["b"])
        classes = f"{home}/lib/*:{folder}"
        subprocess.run(["javac", "-cp", classes, "-d", folder, SOURCE], check=True)
        version = wait_until_started(hub)
        spokes = [
            start_server(stack, folder, home, at, addresses[at], addresses["b"]) for at in "acd"
        ]
        for spoke in spokes:
            spoke.wait_for("(has been established)")

        clients_log = folder / "clients.log"

        def start_client(kind: str, brokers: str) -> subprocess.Popen[str]:
            command = ["java", "-cp", classes, "Load", kind, *(addresses[at] for at in brokers)]
            with clients_log.open("a") as log:
                pipe = subprocess.PIPE
                client = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
            stack.enter_context(client)
            stack.callback(client.kill)
            return client

        clients = {False: start_client("topic", "acd"), True: start_client("queue", "ac")}
        return cls(version, [server.process.pid for server in (hub, *spokes)], clients, clients_log)

    def contender(self, load: Load) -> Contender:
        client = self.clients[load.inflight > 0]

        def run(seconds: float) -> tuple[Report, float]:
            before = cpu_seconds([client.pid])
            words = (load.size, round(seconds * 1000), load.inflight)
            print(*words, file=client.stdin, flush=True)
            assert client.stdout is not None
            answered, _, _ = select.select([client.stdout], [], [], seconds + PATIENCE_SECONDS)
            if not answered or not (line := client.stdout.readline()):
                sys.exit(f"bench: ActiveMQ's client has failed:\n{self.log.read_text()[-4000:]}")
            return json.loads(line), cpu_seconds([client.pid]) - before

        return Contender(NAME, run, self.pids)
