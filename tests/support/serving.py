"""The real `slackwater serve`, run as a user runs it.

`python -m tests.support.serving` starts and stops it once, which downloads the model and compiles the CPU kernels.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.services import free_port, wait_for

SLACKWATER = Path(sys.executable).parent / "slackwater"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_S = 280
"""A first start downloads the model and compiles kernels."""


def environment(**variables: object) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLACKWATER_")}
    return inherited | {"NO_PROXY": "127.0.0.1"} | {name: str(value) for name, value in variables.items()}


def slackwater(*arguments: object, **variables: object) -> subprocess.CompletedProcess[str]:
    command = [SLACKWATER, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=120)


def gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Serve:
    """Keeps its port and its data across restarts."""

    def __init__(
        self, folder: Path, *flags: str, program: Path = SLACKWATER, under: Sequence[str] = (), **variables: object
    ) -> None:
        """`under` is a command that runs the program."""
        self.data_dir, self.port = folder / "data", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder, self._environment = folder, environment(**variables)
        self._command = [*under, program, "serve", "--port", str(self.port), "--data-dir", self.data_dir, *flags]
        # One thread leaves a core to the test itself; threads that wait for each other crawl on a busy machine.
        self._command += ["--kv-cache-mb", "256", "--threads", "1", "--hang-s", "10"]
        self._client = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def output(self) -> str:
        return (self._folder / "output").read_text()

    @property
    def key(self) -> str:
        return re.search(r"Admin key +(\S+)", self.output)[1]

    def launch(self) -> None:
        with (self._folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                self._command, cwd=self._folder, env=self._environment, stdout=output, stderr=output, process_group=0
            )

    def start(self) -> None:
        self.launch()
        wait_for(lambda: self.process.poll() is not None or "Ctrl-C stops" in self.output, START_S)
        assert self.process.poll() is None, self.output
        # The test runner is itself a busy neighbour.
        self.steer(gate_close=1)

    def request(self, method: str, path: str, **options) -> httpx.Response:
        headers = {"authorization": f"Bearer {self.key}", "connection": "close"}
        return self._client.request(method, path, headers=headers, **options)

    def stream(self, path: str, body: dict) -> AbstractContextManager[httpx.Response]:
        return self._client.stream("POST", path, headers={"authorization": f"Bearer {self.key}"}, json=body)

    def steer(self, **controls: object) -> None:
        for model in self.request("GET", "/admin/models").json():
            self.request("PATCH", f"/admin/models/{model['name']}/controls", json=controls).raise_for_status()

    def run(self, body: dict, model: str = MODEL, **query: object) -> httpx.Response:
        return self.request("POST", f"/client/v4/accounts/test/ai/run/{model}", json=body, params=query)

    def submit(self, requests: list[dict], model: str = MODEL, **extras: object) -> str:
        response = self.run({"requests": requests, **extras}, model, queueRequest=True)
        return response.raise_for_status().json()["result"]["request_id"]

    def responses(self, request_id: str) -> list[dict]:
        def poll() -> list[dict] | None:
            return self.run({"request_id": request_id}).raise_for_status().json()["result"].get("responses")

        return wait_for(poll, 200)

    def children(self) -> dict[str, psutil.Process]:
        """By role."""
        found = {}
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "slackwater.cli.child" in (command := child.cmdline()):
                    found[command[-1]] = child
        return found

    def ranks(self) -> list[psutil.Process]:
        """The engine, if it runs here, and then the other ranks."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if child.cmdline()[-2:] in (["slackwater.cli.child", "engine"], ["slackwater.cli.child", "rank"]):
                    found.append(child)
        return sorted(found, key=lambda child: child.pid)

    def kill_everything(self) -> None:
        children = self.children().values()
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        wait_for(lambda: all(map(gone, children)))

    def __enter__(self) -> "Serve":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()
        if self.process and self.process.poll() is None:
            self.kill_everything()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Serve(Path(folder)) as server:
        server.start()
