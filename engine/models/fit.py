"""Says from a model's config whether its weights fit in memory, and what would help if they do not."""

import shutil
import subprocess
from dataclasses import replace

from slackwater.core.errors import StartupError
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.parallel import Parallelism, for_rank, possible_ranks, require_divisible
from slackwater.engine.models.quantization.config import ON_LOAD, Quantization

GPU_SHARE = 0.9
"""Of a whole device, for all its models. The rest is for CUDA itself and for fragmentation."""


def free_host_bytes() -> int:
    import psutil  # A host that only runs the GPU report need not have it.

    return int(psutil.virtual_memory().available)


def _is_cpu(device: str) -> bool:
    return device == "cpu" or not (device.startswith("cuda") or shutil.which("nvidia-smi"))


def available_bytes(device: str) -> int | None:
    """The host's free memory, or what models may use of the largest GPU's. None if the GPU's cannot be read."""
    if _is_cpu(device):
        return free_host_bytes()
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    sizes = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return max((int(GPU_SHARE * (int(size) << 20)) for size in sizes if size.isdigit()), default=None)


def require_fit(name: str, config: ModelConfig, device: str, parallelism: Parallelism) -> tuple[int, int | None]:
    """Refuse a model that these ranks cannot divide or hold. Returns a rank's bytes of weights, and of memory."""
    ranks, expert_parallel, hosts = parallelism
    require_divisible(name, config, ranks, expert_parallel)
    available, more_ranks = available_bytes(device), None
    if available is not None and _is_cpu(device):
        available //= ranks // hosts
    elif available is not None:
        shares = (
            (each, for_rank(config, 0, each, expert_parallel)) for each in possible_ranks(config, expert_parallel)
        )
        more_ranks = next((each for each, share in shares if share.weight_bytes < available), None)
    require_memory(name, own := for_rank(config, 0, ranks, expert_parallel), available, more_ranks)
    return own.weight_bytes, available


def require_float32_fit(name: str, parameters: int, device: str) -> None:
    """For a model that embeds, which is neither quantized nor divided among ranks."""
    if (available := available_bytes(device)) is not None and 4 * parameters > available:
        raise StartupError(
            f"The model {name} needs {4 * parameters / 1e9:,.1f} GB for its weights in float32, but only "
            f"{available / 1e9:,.1f} GB of memory is available: choose a smaller model."
        )


def require_memory(name: str, config: ModelConfig, available: int | None, more_ranks: int | None = None) -> None:
    """`config` is one rank's. `more_ranks` is a number of GPUs that would hold the model."""
    if available is None or config.weight_bytes <= available:
        return
    remedies = [f"give it {more_ranks} GPUs with --tensor-parallel {more_ranks}, "] if more_ranks else []
    for how, quantization in (
        ("add --quantize int8", Quantization(ON_LOAD, "int8")),
        ("choose a 4-bit checkpoint of it", Quantization("gptq", "int4", group=128)),
    ):
        size = replace(config, quantization=quantization).weight_bytes
        if size <= available and not (quantization.on_load and config.quantization):
            remedies.append(f"{how} ({size / 1e9:,.1f} GB), ")
    each = f" on each of {config.shard.ranks} ranks" * (config.shard.ranks > 1)
    raise StartupError(
        f"The model {name} needs {config.weight_bytes / 1e9:,.1f} GB for its weights{each}, but only "
        f"{available / 1e9:,.1f} GB of memory is available: {''.join(remedies)}choose a smaller model, "
        "or spread it over more hosts with --nnodes."
    )
