"""ActiveMQ Classic as a contender: hub b, with a duplex connector from each of a, c and d."""

from __future__ import annotations

import os
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from contender import Contender, Load
from jms import JavaClients
from servers import Server

NAME = "ActiveMQ"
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
    <transportConnectors><transportConnector uri="{scheme}://{address}"/></transportConnectors>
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
    stack: ExitStack,
    folder: Path,
    home: Path,
    name: str,
    address: str,
    hub: str = "",
    scheme: str = "tcp",
) -> Server:
    data, bridge = folder / name, BRIDGE.format(hub=hub) if hub else ""
    data.mkdir()
    config = data / "activemq.xml"
    config.write_text(
        CONFIG.format(name=name, data=data, address=address, bridge=bridge, scheme=scheme)
    )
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
    clients: JavaClients

    @classmethod
    def start(cls, stack: ExitStack, parent: Path, home: Path) -> ActiveMq:
        folder = Path(tempfile.mkdtemp(dir=parent))
        addresses = {name: free_address() for name in "abcd"}
        hub = start_server(stack, folder, home, "b", addresses["b"])
        version = wait_until_started(hub)
        spokes = [
            start_server(stack, folder, home, at, addresses[at], addresses["b"]) for at in "acd"
        ]
        for spoke in spokes:
            spoke.wait_for("(has been established)")
        pids = [server.process.pid for server in (hub, *spokes)]
        return cls(version, pids, JavaClients.start(stack, folder, home, addresses))

    def contender(self, load: Load) -> Contender:
        return Contender(NAME, self.clients.client(load), self.pids)
