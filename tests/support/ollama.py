"""A real Ollama on loopback, with one model made from a local GGUF file.

`python -m tests.support.services ollama` installs it.
"""

import subprocess
from pathlib import Path

from tests.support.inference_server import InferenceServer
from tests.support.services import program


class OllamaServer(InferenceServer):
    """`instructions` are further lines of the model's Modelfile."""

    health_path = "/api/version"
    model = "local"

    def __init__(self, weights: Path, instructions: str = "") -> None:
        super().__init__()
        self._modelfile = self.folder / "Modelfile"
        self._modelfile.write_text(f'FROM "{weights}"\nPARAMETER num_thread 1\n{instructions}\n')
        self._created = False

    def command(self) -> list:
        return [program("ollama"), "serve"]

    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in super().environment().items() if not name.startswith("OLLAMA_")}
        return inherited | {
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(self.folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": "4",
            "OLLAMA_CONTEXT_LENGTH": "1024",
        }

    def start(self) -> None:
        super().start()
        if not self._created:
            create = [program("ollama"), "create", self.model, "--file", self._modelfile]
            done = subprocess.run(create, env=self.environment(), capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"Ollama did not create its model:\n{done.stderr}")
            self._created = True
