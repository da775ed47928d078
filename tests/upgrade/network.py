"""A network under `spanmq dev` whose processes can be replaced by another build's."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

PATIENCE = 120


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"it never happened that {what}")
        time.sleep(0.05)


class Network:
    def __init__(self, stack: ExitStack, folder: Path, build: str, spec: dict[str, Any]) -> None:
        self.stack, self.folder = stack, folder
        # `dev` starts each broker from the path that it was itself started from.
        self.program = folder / "spanmq"
        self.install(build)
        self.edit(spec)
        flags = [f"-f{folder}/network.yaml", "--port=0", f"--data={folder}/data"]
        self.start(str(self.program), "dev", *flags, output="dev")
        wait_until("the network was ready", lambda: self.times_ready() > 0)

    def install(self, build: str) -> None:
        """Brokers that start after this are of this build."""
        shutil.copy(build, self.folder / "next")
        (self.folder / "next").replace(self.program)

    def edit(self, spec: dict[str, Any]) -> None:
        head = {"apiVersion": "spanmq.io/v1alpha1", "kind": "BrokerNetwork"}
        manifest = {**head, "metadata": {"name": "upgrade"}, "spec": spec}
        (self.folder / "edited").write_text(json.dumps(manifest))
        (self.folder / "edited").replace(self.folder / "network.yaml")

    def start(self, *command: str, output: str) -> subprocess.Popen[bytes]:
        with (self.folder / output).open("wb") as out, (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(command, stdout=out, stderr=log)
        self.stack.callback(process.wait)
        self.stack.callback(process.terminate)
        return process

    def lines(self, output: str) -> list[str]:
        """The whole lines that a process has written so far."""
        return (self.folder / output).read_text().split("\n")[:-1]

    def times_ready(self) -> int:
        return self.lines("dev").count("ready")

    def broker(self, name: str) -> dict[str, Any]:
        return dict(json.loads((self.folder / "data/network.json").read_text())["brokers"][name])

    def servers(self, *names: str) -> str:
        return ",".join(it for name in names for it in self.broker(name)["addresses"])

    def runs_installed(self, name: str, replica: int) -> bool:
        return self.program.samefile(f"/proc/{self.broker(name)['pids'][replica]}/exe")

    def after_ready(self, change: Callable[[], None]) -> None:
        before = self.times_ready()
        change()
        wait_until("the network was ready again", lambda: self.times_ready() > before)

    def restart(self, name: str, replica: int) -> None:
        self.after_ready(lambda: os.kill(self.broker(name)["pids"][replica], signal.SIGTERM))

    def run(self, build: str, *arguments: str, given: str = "") -> subprocess.CompletedProcess[str]:
        command = [build, *arguments, "-s", self.servers("a")]
        done = subprocess.run(
            command, input=given, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, f"{arguments}: {done.stdout}{done.stderr}"
        return done
