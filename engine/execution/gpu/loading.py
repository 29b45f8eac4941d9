"""Start a model on a GPU with the fastest code that proves itself there, and give the rest of the memory to KV."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.core.requests import Sampling
from slackwater.engine.execution.calibration import dummy_batch
from slackwater.engine.execution.gpu.graphs import BUCKETS, Graphs
from slackwater.engine.execution.gpu.model_runner import GpuModelRunner
from slackwater.engine.execution.gpu.timeline import exhaust
from slackwater.engine.execution.memory import blocks_in, gpu_kv_bytes
from slackwater.engine.execution.model_runner import LARGEST_STEP, ModelRunner, open_eyes
from slackwater.engine.messages import Load
from slackwater.engine.models.checkpoint import require_memory
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.llama import Llama
from slackwater.engine.models.loader import WeightLoader
from slackwater.kernels.gpu import check
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.interface import Heads
from slackwater.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

_PROFILE_BLOCKS = 8
_GRAPH_TOLERANCE = 0.2  # 16-bit rounding through every layer gives a few hundredths; a stale input gives about 1


def load_gpu_runner(load: Load, device: Device) -> ModelRunner:
    checkpoint, where = load.checkpoint, f"cuda:{torch.cuda.current_device()}"
    require_memory(checkpoint.name, checkpoint.config, torch.cuda.mem_get_info()[0])
    half = checkpoint.config.dtype == "float16" or not torch.cuda.is_bf16_supported(including_emulation=False)
    reference = ReferenceKernels(where, torch.float16 if half else torch.bfloat16)
    eyes = open_eyes(checkpoint, where, reference.dtype)
    runner = start_runner(
        load, WeightLoader(checkpoint.folder, where, checkpoint.decoder_prefix), reference, device, torch.cuda
    )
    runner.eyes = eyes
    return runner


def start_runner(
    load: Load,
    weights: Any,
    reference: ReferenceKernels,
    device: Device,
    cuda: Any,
    buckets: Sequence[int] = BUCKETS,
    largest_step: int = LARGEST_STEP["cuda"],
) -> ModelRunner:
    name, config = load.checkpoint.name, load.checkpoint.config
    heads = Heads(config.query_heads, config.kv_heads, config.head_size)
    kernels = TritonKernels(reference.device, reference.dtype, heads)
    fast = load.gpu_kernels != "reference" and _proven(
        f"The Triton kernels for {name}",
        "plain torch, many times slower",
        lambda: _kernel_faults(kernels, heads, config),
    )
    model = Llama(config, weights, kernels if fast else reference)

    def runner_with(blocks: int) -> ModelRunner:
        runner = GpuModelRunner(model, kernels, blocks, device, cuda) if fast else ModelRunner(model, blocks, device)
        runner.largest_step = largest_step
        return runner

    # Twice, because the graphs keep their activations apart from those of other steps.
    working_bytes = 2 * _peak_bytes(runner_with(_PROFILE_BLOCKS), load.slots, cuda)
    cuda.empty_cache()
    free_bytes, total_bytes = cuda.mem_get_info()
    kv_bytes = gpu_kv_bytes(free_bytes, total_bytes, config.weight_bytes, load.memory_share, working_bytes)
    block_bytes = BLOCK_TOKENS * config.kv_values_per_token * reference.kv_itemsize
    runner = runner_with(blocks_in(name, (load.kv_cache_mb or 0) << 20 or kv_bytes, block_bytes, free_bytes))
    if isinstance(runner, GpuModelRunner) and load.gpu_kernels == "graphs":

        def capture() -> list[str]:
            runner.graphs = Graphs(model, kernels, runner.caches, buckets, cuda)
            return _graph_faults(runner, reference, buckets)

        if not _proven(f"The CUDA graphs for {name}", "no graphs, slower for small steps", capture):
            runner.graphs = None
    return runner


def _proven(subject: str, instead: str, faults: Callable[[], list[str]]) -> bool:
    try:
        if not (found := faults()):
            return True
        problem = f"DISAGREE with the reference on this GPU ({', '.join(found)})"
    except Exception as error:  # The compiler, the assembler and the driver each have errors of their own.
        problem = f"CANNOT RUN on this GPU ({type(error).__name__}: {str(error)[-300:]})"
    log.error("%s %s. It runs with %s. Please report this, with your GPU and driver.", subject, problem, instead)
    return False


def _kernel_faults(kernels: TritonKernels, heads: Heads, config: ModelConfig) -> list[str]:
    windows = [None, 100] if any(config.windows) else [None]
    return check.disagreements(kernels, heads, (config.hidden_size, config.intermediate_size), windows)


def _graph_faults(runner: GpuModelRunner, reference: ReferenceKernels, buckets: Sequence[int]) -> list[str]:
    """Each bucket, with as much padding as it can have, on inputs that its capture never saw."""
    plain = copy.copy(runner)
    plain.model = copy.copy(runner.model)
    plain.model.kernels = reference
    faults = []
    for below, bucket in zip((0, *buckets), buckets, strict=False):
        if below >= (runner.blocks - 2) * BLOCK_TOKENS:
            break
        chunks = dummy_batch(runner.blocks, 0, below + 1, min(below + 1, 2))
        for sequence, rows in chunks:
            sequence.tokens = torch.randint(runner.model.config.vocab_size, (rows,)).tolist()
        ours = exhaust(runner.pieces(chunks))
        assert ours is not None, "every chunk is sampled"
        if check.error(ours[: len(chunks)].cpu(), torch.tensor(exhaust(plain.logits(chunks)))) > _GRAPH_TOLERANCE:
            faults.append(f"{bucket} rows")
    return faults


def _peak_bytes(runner: ModelRunner, slots: int, cuda: Any) -> int:
    """Of the largest step, with a row for every slot of every tier, all sampled in the costliest way."""
    costliest = Sampling(top_p=0.5, repetition_penalty=1.1, logprobs=1)
    chunks = dummy_batch(runner.blocks, 0, runner.largest_step, min(runner.largest_step, 3 * slots), costliest)
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    exhaust(runner.step(chunks))
    return int(cuda.max_memory_allocated() - before)
