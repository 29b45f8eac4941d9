"""Says from a model's config whether its weights fit in memory, and what would help if they do not."""

import shutil
import subprocess
from dataclasses import replace

from slackwater.core.errors import StartupError
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.quantization.config import ON_LOAD, Quantization

GPU_SHARE = 0.9
"""Of a whole device, for all its models. The rest is for CUDA itself and for fragmentation."""


def free_host_bytes() -> int:
    import psutil  # A host that only runs the GPU report need not have it.

    return int(psutil.virtual_memory().available)


def available_bytes(device: str) -> int | None:
    """The host's free memory, or what models may use of the largest GPU's. None if the GPU's cannot be read."""
    if device == "cpu" or not shutil.which("nvidia-smi"):
        return None if device.startswith("cuda") else free_host_bytes()
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    sizes = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return max((int(GPU_SHARE * (int(size) << 20)) for size in sizes if size.isdigit()), default=None)


def require_memory(name: str, config: ModelConfig, available: int | None) -> None:
    if available is None or config.weight_bytes <= available:
        return
    remedies = []
    for how, quantization in (
        ("add --quantize int8", Quantization(ON_LOAD, "int8")),
        ("choose a 4-bit checkpoint of it", Quantization("gptq", "int4", group=128)),
    ):
        size = replace(config, quantization=quantization).weight_bytes
        if size <= available and not (quantization.on_load and config.quantization):
            remedies.append(f"{how} ({size / 1e9:,.1f} GB), ")
    raise StartupError(
        f"The model {name} needs {config.weight_bytes / 1e9:,.1f} GB for its weights, but only "
        f"{available / 1e9:,.1f} GB of memory is available: {''.join(remedies)}choose a smaller model, "
        "or serve it on several devices with another engine and --attach that."
    )
