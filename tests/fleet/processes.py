"""Gateways, tasks and workers as real processes, on loopback. The workers' backend is scripted."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.services import PLAIN_HTTP, free_port, wait_for
from tests.support.serving import SLACKWATER, environment

ADMIN_KEY = "admin-key-of-the-fleet"
AI = "/client/v4/accounts/any/ai"
_ROOT = Path(__file__).parents[2]


def _execute(member: "Member") -> subprocess.Popen:
    with member.log.open("a") as output:
        return subprocess.Popen(member.command, cwd=member.cwd, env=member.variables, stdout=output, stderr=output)


@dataclass
class Member:
    """One job. It keeps its name, its port and its log across restarts."""

    command: list
    variables: dict[str, str]
    log: Path
    ready_text: str
    url: str = ""
    process: subprocess.Popen | None = None
    cwd: Path = _ROOT
    spawn: Callable[["Member"], subprocess.Popen] = _execute

    def launch(self) -> None:
        with self.log.open("a") as output:
            self._heard = output.tell()
        self.process = self.spawn(self)

    def wait(self, timeout_s: float = 120) -> "Member":
        wait_for(lambda: not self.running or self.ready, timeout_s)
        assert self.running, self.log.read_text()
        return self

    @property
    def ready(self) -> bool:
        with self.log.open("rb") as output:
            output.seek(self._heard)
            return self.ready_text.encode() in output.read()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Fleet:
    """Each method launches a member, whose `wait` returns once it is ready."""

    def __init__(self, folder: Path, **settings: object) -> None:
        self.folder = folder
        self.settings = {"model": "m", "admin_key": ADMIN_KEY, "log_format": "json"} | settings
        self.members: list[Member] = []
        headers = {"authorization": f"Bearer {ADMIN_KEY}"}
        self.http = httpx.Client(headers=headers, timeout=120, trust_env=False, verify=PLAIN_HTTP)

    def variables(self, **settings: object) -> dict[str, str]:
        return environment(
            **{f"SLACKWATER_{name.upper()}": value for name, value in (self.settings | settings).items()}
        )

    def launch(self, role: str, command: list, ready_text: str, variables: dict | None = None, **settings) -> Member:
        name = f"{role}-{len(self.members)}"
        given = self.variables(**{"data_dir": self.folder / name} | settings) | (variables or {})
        self.members.append(member := Member(command, given, self.folder / f"{name}.log", ready_text))
        self.start(member)
        return member

    def start(self, member: Member) -> None:
        member.launch()

    def gateway(self, **settings: object) -> Member:
        member = self.launch(
            "gateway", [SLACKWATER, "gateway"], "gateway is ready", port=(port := free_port()), **settings
        )
        member.url = f"http://127.0.0.1:{port}"
        return member

    def tasks(self, **settings: object) -> Member:
        return self.launch("tasks", [SLACKWATER, "tasks"], "tasks are running", **settings)

    def worker(self, module: str = "tests.support.scripted", token_s: float = 0.0, **settings: object) -> Member:
        return self.launch(
            "worker", [sys.executable, "-m", module], "ready\n", {"SCRIPTED_TOKEN_S": str(token_s)}, **settings
        )

    def real_worker(self, **settings: object) -> Member:
        return self.launch("worker", [SLACKWATER, "worker"], "is ready", **settings)

    def command(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [SLACKWATER, *arguments], env=self.variables(), capture_output=True, text=True, timeout=120
        )

    def wait(self) -> None:
        for member in self.members:
            member.wait()

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        for member in self.members:
            member.kill()
