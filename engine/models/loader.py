"""Reads slices of a checkpoint's tensors, so that loading never holds more of the files than the slice in hand."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from slackwater.core.errors import StartupError
from slackwater.engine.models.weight_files import WEIGHT_FILES

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor that is still in its file. Indexing it with slices reads that part alone."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def __getitem__(self, index: slice | tuple[slice, ...]) -> torch.Tensor:
        """The file is mapped anew for each slice: the pages of a map that stayed open would stay in our memory.

        `safe_open` would parse the file's header each time, and a shard of experts lists thousands of tensors.
        """
        if (dtype := _DTYPES.get(self.dtype)) is None:
            raise StartupError(f"{self.path} has weights of the type {self.dtype}, which Slackwater cannot read.")
        mapped = np.memmap(self.path, np.uint8, "c", self.offset, math.prod(self.shape) * dtype.itemsize)
        return torch.frombuffer(mapped, dtype=dtype).view(self.shape or (1,))[index]


class WeightLoader:
    def __init__(self, folder: Path, prefix: str = "") -> None:
        """`prefix` is left out of the names that have it in the files."""
        self._folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        for path in sorted(folder.glob(WEIGHT_FILES)):
            try:
                with safe_open(path, "pt"), path.open("rb") as file:  # The first checks the header against the file.
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    data_offset = file.tell()
            except SafetensorError:
                raise StartupError(f"{path} is not a whole safetensors file: download the model again.") from None
            header.pop("__metadata__", None)
            for name, entry in header.items():
                stored = StoredTensor(path, data_offset + entry["data_offsets"][0], entry["dtype"], (*entry["shape"],))
                self._tensors[name.replace(prefix, "", 1)] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise StartupError(f"The weights in {self._folder} lack {name}: download the model again.")
        return self._tensors[name]
