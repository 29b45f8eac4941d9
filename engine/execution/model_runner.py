"""The model on its device: turns a plan's chunks into sampled tokens."""

import time
from collections import deque
from collections.abc import Generator
from typing import TYPE_CHECKING

import numpy as np
import torch

from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.engine.execution.devices import open_device
from slackwater.engine.execution.memory import blocks_in, cpu_kv_bytes, free_host_bytes
from slackwater.engine.execution.sampler import sample
from slackwater.engine.loop import Progress
from slackwater.engine.messages import Load
from slackwater.engine.models.checkpoint import Checkpoint, require_memory
from slackwater.engine.models.llama import Llama
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.scheduling.scheduler import Chunk
from slackwater.kernels.interface import Floats, Ints, Layout

if TYPE_CHECKING:
    from slackwater.engine.execution.vision_encoder import Patches, VisionEncoder

LARGEST_STEP = {"cpu": 192, "cuda": 2048}


class ModelRunner:
    """Computes as it goes, and samples on the host."""

    long_context = 1024
    """Enough tokens for the cost of attention to stand out from the noise."""

    def __init__(self, model: Llama, blocks: int, device: Device) -> None:
        self.model = model
        self.blocks = blocks
        self.device = device
        self.largest_step = LARGEST_STEP[device.kind]
        self.caches = model.kv_caches(blocks)
        self.eyes: VisionEncoder | None = None

    def clock(self) -> float:
        """Seconds. Across a step, it advances by the time that the device worked."""
        return time.monotonic()

    def edges(self) -> list[int]:
        """Counts of rows on both sides of each jump in a step's cost."""
        return []

    def logits(self, chunks: list[Chunk]) -> Generator[None, None, Floats | None]:
        patches = yield from self.patches(chunks)
        return (yield from self.model.forward(token_ids_of(chunks), *layout_of(chunks), self.caches, patches))

    def patches(self, chunks: list[Chunk]) -> "Generator[None, None, Patches]":
        return (yield from self.eyes.patches(chunks)) if self.eyes else []

    def step(self, chunks: list[Chunk]) -> Progress:
        """One sample for each sampled chunk. At every yield the step may be left, and resumed or dropped.

        Raises `MemoryError` when the device has no room for it, which leaves every sequence as it was.
        """
        samples = []
        try:
            if (logits := (yield from self.logits(chunks))) is not None:
                for row, sequence in zip(logits, (chunk.sequence for chunk in chunks if chunk.sampled), strict=True):
                    yield None
                    samples.append(sample(row, sequence))
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        return samples

    def time_s(self, chunks: list[Chunk]) -> tuple[float, float]:
        """Seconds in the layers, and in the output layer and sampling, for a step whose every chunk is sampled."""
        started = time.perf_counter()
        # A step yields after its last layer and then before each sample.
        last_yields = deque((time.perf_counter() for _ in self.step(chunks)), maxlen=len(chunks) + 1)
        return last_yields[0] - started, time.perf_counter() - last_yields[0]


def token_ids_of(chunks: list[Chunk]) -> Ints:
    return np.array([token for one, rows in chunks for token in one.tokens[one.computed : one.computed + rows]])


def layout_of(chunks: list[Chunk]) -> tuple[Layout, Ints]:
    """With the rows that are sampled."""
    tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int64)
    for table, (sequence, _) in zip(tables, chunks, strict=True):
        table[: len(sequence.blocks)] = sequence.blocks
    starts = np.cumsum([0, *(chunk.rows for chunk in chunks)])
    offsets = np.array([chunk.sequence.computed for chunk in chunks]) - starts[:-1]
    positions = np.arange(starts[-1]) + np.repeat(offsets, np.diff(starts))
    return Layout(positions, starts, tables), (starts[1:] - 1)[[chunk.sampled for chunk in chunks]]


def load_runner(load: Load) -> ModelRunner:
    """Each device's kernels are imported only for it: a GPU host need not have Numba, nor a laptop Triton."""
    if (device := open_device(load.device)).kind == "cuda":
        from slackwater.engine.execution.gpu.loading import load_gpu_runner

        return load_gpu_runner(load, device)
    from slackwater.kernels.cpu.backend import CpuKernels

    checkpoint, config = load.checkpoint, load.checkpoint.config
    require_memory(checkpoint.name, config, free_host_bytes())
    kernels = CpuKernels(load.threads or torch.get_num_threads())
    model = Llama(config, WeightLoader(checkpoint.folder, "cpu", checkpoint.decoder_prefix), kernels)
    eyes = open_eyes(checkpoint, "cpu", torch.float32)
    block_bytes = BLOCK_TOKENS * config.kv_values_per_token * kernels.kv_itemsize
    context_bytes = -(-(load.context_length or config.context_length) // BLOCK_TOKENS) * block_bytes
    kv_bytes = (load.kv_cache_mb or 0) << 20 or cpu_kv_bytes(free_host_bytes(), context_bytes, load.memory_share)
    runner = ModelRunner(model, blocks_in(checkpoint.name, kv_bytes, block_bytes, free_host_bytes()), Device("cpu"))
    runner.eyes = eyes
    return runner


def open_eyes(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> "VisionEncoder | None":
    if checkpoint.family is None:
        return None
    from slackwater.engine.execution.vision_encoder import VisionEncoder

    return VisionEncoder(checkpoint, device, dtype)
