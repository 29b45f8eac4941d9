"""Reads slices of a checkpoint's tensors, so that loading never holds more of the files than the slice in hand."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from slackwater.core.errors import StartupError
from slackwater.engine.models.checkpoint import WEIGHT_FILES


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor that is still in its file. Indexing it with slices reads that part alone."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, index: slice | tuple[slice, ...]) -> torch.Tensor:
        # The file is mapped anew for each slice: the pages of a map that stayed open would stay in our memory.
        with safe_open(self.path, "pt") as file:
            part: torch.Tensor = file.get_slice(self.name)[index]
            return part


class WeightLoader:
    def __init__(self, folder: Path, prefix: str = "model.") -> None:
        """The names that start with `prefix` in the files start with `model.` here."""
        self._folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        for path in sorted(folder.glob(WEIGHT_FILES)):
            try:
                with safe_open(path, "pt") as file:
                    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            except SafetensorError:
                raise StartupError(f"{path} is not a whole safetensors file: download the model again.") from None
            for name, shape in shapes.items():
                self._tensors[name.replace(prefix, "model.", 1)] = StoredTensor(path, name, shape)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise StartupError(f"The weights in {self._folder} lack {name}: download the model again.")
        return self._tensors[name]
