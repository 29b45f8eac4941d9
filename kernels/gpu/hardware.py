"""What the kernels need to know about a GPU, and the fast paths that only some GPUs or models can take."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class Hardware:
    capability: tuple[int, int]
    shared_kb: int
    """The most shared memory that one program can have."""
    multiprocessors: int

    @classmethod
    def of(cls, device: str) -> "Hardware":
        """On a CPU, Triton's interpreter runs what the smallest supported GPU would."""
        if torch.device(device).type != "cuda":
            return cls((8, 6), 99, 16)
        gpu: Any = torch.cuda.get_device_properties(device)  # torch's type stub lacks some of the properties.
        return cls((gpu.major, gpu.minor), gpu.shared_memory_per_block_optin >> 10, gpu.multi_processor_count)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


class FastPath(Enum):
    """The kernels are complete without any of these, so one that fails its check at start-up is only left out."""

    WIDE_TILES = "Attention tiles of 256 lanes"
    FUSED_PREFILL = "Prefills in torch's fused attention"
    FP8_PRODUCTS = "Products on the FP8 tensor cores"
