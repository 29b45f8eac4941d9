"""A real `llama-server` on loopback."""

from pathlib import Path

from slackwater.core.settings import FIRST_RUN_MODEL
from tests.support.gguf_files import llama_file
from tests.support.inference_server import InferenceServer
from tests.support.models import folder_of
from tests.support.services import program


def converted() -> Path:
    """The first-run model as a GGUF file."""
    return llama_file(folder_of(FIRST_RUN_MODEL), "first-run")


class LlamaServer(InferenceServer):
    """It serves the first-run model, unless `weights` is another GGUF file. A flag overrides one that is set here."""

    key = "upstream-key"
    model = "local"

    def __init__(self, *flags: object, weights: Path | None = None) -> None:
        self._flags, self._weights = flags, weights or converted()
        super().__init__()

    def command(self) -> list:
        flags = f"--host 127.0.0.1 --port {self.port} --api-key {self.key} --metrics -t 1 -np 4 -c 2048 --offline"
        return [program("llama-server"), "-m", self._weights, *flags.split(), *map(str, self._flags)]
