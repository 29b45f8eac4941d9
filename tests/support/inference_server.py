"""What the real vLLM, llama.cpp and Ollama have in common: an OpenAI API on loopback, and no way out of the machine."""

import os
from contextlib import suppress

import httpx
import psutil

from tests.support.services import PLAIN_HTTP, Server, free_port, wait_for
from tests.support.serving import gone


class InferenceServer(Server):
    """`stop` is a SIGKILL of all its processes, and `start` brings it back on the same port."""

    start_s = 280.0
    health_path = "/health"
    key: str | None = None
    """The bearer key that it asks for."""

    @property
    def root(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.root}/v1"

    @property
    def output(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def environment(self) -> dict[str, str]:
        """A request for any other host goes to a proxy on loopback, where nothing listens."""
        nowhere = f"http://127.0.0.1:{free_port()}"
        proxies = {"http_proxy": nowhere, "https_proxy": nowhere, "all_proxy": nowhere, "no_proxy": "127.0.0.1"}
        return os.environ | proxies | {name.upper(): value for name, value in proxies.items()}

    def answers(self) -> bool:
        try:
            return httpx.get(self.root + self.health_path, trust_env=False, verify=PLAIN_HTTP).is_success
        except httpx.TransportError:
            return False

    def stop(self) -> None:
        children = self._children()
        super().stop()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                # Python's tracker frees the shared memory of the other processes once they are dead, and then exits.
                if "resource_tracker" not in " ".join(child.cmdline()):
                    child.kill()
        wait_for(lambda: all(map(gone, children)))

    def _children(self) -> list[psutil.Process]:
        if self.process is None or self.process.poll() is not None:
            return []
        return psutil.Process(self.process.pid).children(recursive=True)
