"""A checkpoint's tensors by name, read one at a time so that loading never holds the model twice."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from slackwater.core.errors import StartupError
from slackwater.engine.models.checkpoint import WEIGHT_FILES


class WeightLoader:
    def __init__(self, folder: Path, device: str = "cpu", prefix: str = "model.") -> None:
        """The names that start with `prefix` in the files start with `model.` here."""
        self._folder = folder
        self._device = device
        self._files: dict[str, tuple[Path, str]] = {}
        for path in sorted(folder.glob(WEIGHT_FILES)):
            try:
                with safe_open(path, "pt") as file:
                    self._files |= {name.replace(prefix, "model.", 1): (path, name) for name in file.keys()}  # noqa: SIM118
            except SafetensorError:
                raise StartupError(f"{path} is not a whole safetensors file: download the model again.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(f"The weights in {self._folder} lack {name}: download the model again.")
        path, stored_as = self._files[name]
        with safe_open(path, "pt", self._device) as file:
            tensor: torch.Tensor = file.get_tensor(stored_as)
            return tensor
