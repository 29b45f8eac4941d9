"""The model on its device: turns a plan's chunks into sampled tokens."""

from collections.abc import Generator

import numpy as np
import psutil
import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.engine.checkpoint import require_memory
from slackwater.engine.memory import cpu_kv_bytes, gpu_kv_bytes
from slackwater.engine.messages import Load
from slackwater.engine.models.llama import Llama
from slackwater.engine.sampling import Sample, sample
from slackwater.engine.scheduler import Chunk
from slackwater.engine.weights import Weights
from slackwater.kernels.interface import Floats, Kernels, Layout
from slackwater.kernels.reference import ReferenceKernels


class Runner:
    def __init__(self, model: Llama, blocks: int, device: Device) -> None:
        self.model = model
        self.blocks = blocks
        self.device = device
        self._caches = model.kv_caches(blocks)

    def logits(self, chunks: list[Chunk]) -> Generator[None, None, Floats | None]:
        spans = [(sequence.computed, sequence.computed + count) for sequence, count in chunks]
        tokens = [chunk.sequence.tokens[start:stop] for chunk, (start, stop) in zip(chunks, spans, strict=True)]
        tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int64)
        for table, (sequence, _) in zip(tables, chunks, strict=True):
            table[: len(sequence.blocks)] = sequence.blocks
        starts = np.cumsum([0, *(chunk.rows for chunk in chunks)])
        layout = Layout(np.concatenate([np.arange(*span) for span in spans]), starts, tables)
        sampled = (starts[1:] - 1)[[chunk.sampled for chunk in chunks]]
        return self.model.forward(np.concatenate(tokens), layout, sampled, self._caches)

    def step(self, chunks: list[Chunk]) -> Generator[None, None, list[Sample]]:
        """One sample for each sampled chunk. At every yield the step may be left, and resumed or dropped.

        Raises `MemoryError` when the device has no room for it, which leaves every sequence as it was.
        """
        samples = []
        try:
            if (logits := (yield from self.logits(chunks))) is not None:
                for row, sequence in zip(logits, (chunk.sequence for chunk in chunks if chunk.sampled), strict=True):
                    yield
                    samples.append(sample(row, sequence))
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        return samples


def load_runner(load: Load) -> Runner:
    checkpoint, config = load.checkpoint, load.checkpoint.config
    device, kernels = _open_device(load)

    def free_bytes() -> int:
        return int(torch.cuda.mem_get_info()[0] if device.kind == "cuda" else psutil.virtual_memory().available)

    require_memory(checkpoint.name, config, free_bytes())
    model = Llama(config, Weights(checkpoint.folder), kernels)

    block_bytes = BLOCK_TOKENS * config.kv_values_per_token * kernels.kv_itemsize
    context_bytes = -(-(load.context_length or config.context_length) // BLOCK_TOKENS) * block_bytes
    if load.kv_cache_mb:
        kv_bytes: float = load.kv_cache_mb << 20
    elif device.kind == "cuda":
        kv_bytes = gpu_kv_bytes(*torch.cuda.mem_get_info(), config.weight_bytes, load.memory_share)
    else:
        kv_bytes = cpu_kv_bytes(free_bytes(), context_bytes, load.memory_share)
    if not block_bytes <= kv_bytes <= free_bytes():
        raise StartupError(
            f"A KV cache of {max(kv_bytes, 0) / 2**20:.0f} MB cannot serve {checkpoint.name}: "
            f"raise its --memory-share, or set --kv-cache-mb between {-(-block_bytes >> 20)} and {free_bytes() >> 20}."
        )
    return Runner(model, int(kv_bytes // block_bytes), device)


def _open_device(load: Load) -> tuple[Device, Kernels]:
    if load.device == "cpu" or (load.device == "auto" and not torch.cuda.is_available()):
        from slackwater.kernels.cpu.backend import CpuKernels  # a GPU host need not have Numba

        return Device("cpu"), CpuKernels(load.threads or torch.get_num_threads())
    index = int(load.device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartupError(f"torch finds no device {load.device}: check the driver, or start with --device cpu.")
    torch.cuda.set_device(index)
    half = load.checkpoint.config.dtype == "float16" or not torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.float32 if load.checkpoint.config.dtype == "float32" else torch.float16 if half else torch.bfloat16
    gpu = torch.cuda.get_device_properties(index)
    return Device("cuda", f"GPU-{gpu.uuid}", f"GPU {index}", gpu.name), ReferenceKernels(f"cuda:{index}", dtype)
