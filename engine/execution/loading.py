"""Loads a decoder, or one rank's part of it, onto its device, with a KV cache in the memory that is left."""

import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.devices import open_device
from slackwater.engine.execution.distributed.heartbeat import RankMonitor
from slackwater.engine.execution.distributed.joining import join
from slackwater.engine.execution.distributed.ranks import ParallelRanks
from slackwater.engine.execution.limits import cpu_limits
from slackwater.engine.execution.memory import blocks_in, cpu_kv_bytes
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.execution.vision_encoder import VisionEncoder
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.fit import free_host_bytes, require_memory
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.weights import load_model
from slackwater.kernels.reference import ReferenceKernels


def load_runner(config: EngineConfig, monitor: RankMonitor | None = None) -> ModelRunner:
    """Each device's kernels are imported only for it: a GPU host need not have Numba, nor a laptop Triton."""
    device = open_device(config.device)
    if device.kind == "cpu" and config.kv_cache_dtype != "auto":
        raise StartupError(f"--kv-cache-dtype {config.kv_cache_dtype} needs a GPU, and torch finds none: leave it out.")
    dtype = _gpu_dtype(config.checkpoint) if device.kind == "cuda" else torch.float32
    ranks = join(config, config.parallel, device, dtype, monitor) if config.parallel else Ranks()
    runner = _load_on_cpu(config, device, ranks) if device.kind == "cpu" else _load_on_gpu(config, device, dtype, ranks)
    if isinstance(ranks, ParallelRanks):
        ranks.leading = ranks.rank == 0
    return runner


def _load_on_cpu(config: EngineConfig, device: Device, ranks: Ranks) -> ModelRunner:
    from slackwater.kernels.cpu.backend import CpuKernels
    from slackwater.kernels.cpu.selection import fastest

    checkpoint, model_config = config.checkpoint, ranks.own_part(config.checkpoint.config)
    on_host = config.parallel.ranks_on_host if config.parallel else 1
    require_memory(checkpoint.name, model_config, free_host_bytes())
    threads = config.threads or max(torch.get_num_threads() // on_host, 1)
    kernels = CpuKernels(threads, fastest if config.cpu_dtype == "auto" else None)
    torch.set_num_threads(threads)  # Numba shares torch's OpenMP, and resets its thread count as it starts.
    weights = WeightLoader(checkpoint.folder, checkpoint.decoder_prefix)
    model = load_model(model_config, weights, kernels)
    vision_encoder = _vision_encoder(checkpoint, "cpu", torch.float32, ranks)
    block_bytes, free_bytes = model_config.block_bytes(kernels.kv_dtype.itemsize), free_host_bytes() // on_host
    context_bytes = -(-(config.context_length or model_config.context_length) // BLOCK_TOKENS) * block_bytes
    kv_bytes = (config.kv_cache_mb or 0) << 20 or cpu_kv_bytes(free_bytes, context_bytes, config.memory_share)
    blocks = ranks.smallest(blocks_in(checkpoint.name, kv_bytes, block_bytes, free_bytes))
    runner = ModelRunner(model, kernels, blocks, device, ranks)
    runner.limits, runner.vision_encoder = cpu_limits(config), vision_encoder
    return runner


def _gpu_dtype(checkpoint: Checkpoint) -> torch.dtype:
    half = checkpoint.config.dtype == "float16" or not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if half else torch.bfloat16


def _load_on_gpu(config: EngineConfig, device: Device, dtype: torch.dtype, ranks: Ranks) -> ModelRunner:
    from slackwater.engine.execution.gpu.loading import start_runner

    checkpoint, where = config.checkpoint, f"cuda:{torch.cuda.current_device()}"
    require_memory(checkpoint.name, ranks.own_part(checkpoint.config), torch.cuda.mem_get_info()[0])
    vision_encoder = _vision_encoder(checkpoint, where, dtype, ranks)
    weights, reference = WeightLoader(checkpoint.folder, checkpoint.decoder_prefix), ReferenceKernels(where, dtype)
    return start_runner(config, weights, reference, device, torch.cuda, vision_encoder=vision_encoder, ranks=ranks)


def _vision_encoder(checkpoint: Checkpoint, device: str, dtype: torch.dtype, ranks: Ranks) -> VisionEncoder | None:
    """Call this before sizing the KV cache, so that the cache gets only the memory that the encoder leaves."""
    return VisionEncoder(checkpoint, device, dtype) if checkpoint.vision and ranks.rank == 0 else None
