"""Starts a model on a GPU with the fastest code that passes its check there, and gives the spare memory to KV."""

import copy
import logging
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.core.requests import Sampling
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.calibration import dummy_batch
from slackwater.engine.execution.executor import run_to_end
from slackwater.engine.execution.forward_pass import ForwardPass, fuse
from slackwater.engine.execution.gpu import sampler_check
from slackwater.engine.execution.gpu.graphs import Graphs, buckets_up_to
from slackwater.engine.execution.gpu.model_runner import GpuModelRunner
from slackwater.engine.execution.limits import Limits, gpu_limits
from slackwater.engine.execution.memory import blocks_in, gpu_kv_bytes
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.execution.step_input import BlockTables, StepInput
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.interface import ForwardBatch, Tensors
from slackwater.engine.models.kv_cache_spec import AttentionSpec
from slackwater.engine.models.weights import load_model
from slackwater.kernels.gpu import check
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.hardware import FastPath
from slackwater.kernels.gpu.product_check import ProductCheck
from slackwater.kernels.gpu.sampling_launch import TorchSampling
from slackwater.kernels.reference import FP8, ReferenceKernels

if TYPE_CHECKING:  # A host that only runs the GPU report need not have Pillow.
    from slackwater.engine.execution.vision_encoder import VisionEncoder

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROFILE_BLOCKS = 8
_GRAPH_TOLERANCE = 0.2  # 16-bit rounding through every layer gives a few hundredths; a stale input gives about 1.
_EXPERT_GRAPH_TOLERANCE = 0.5  # Rounding also changes which of two nearly tied experts a token gets.


def start_runner(
    config: EngineConfig,
    weights: Tensors,
    reference: ReferenceKernels,
    device: Device,
    cuda: Any,
    buckets: Sequence[int] | None = None,
    vision_encoder: "VisionEncoder | None" = None,
    ranks: Ranks | None = None,
) -> ModelRunner:
    """With several ranks, each calls this. They get the same kernels, the same graphs and as many blocks."""
    ranks = ranks or Ranks()
    name, model_config = config.checkpoint.name, ranks.own_part(config.checkpoint.config)
    if config.kv_cache_dtype == "fp8":
        reference = ReferenceKernels(reference.device, reference.dtype, FP8)
    triton = TritonKernels(reference.device, reference.dtype, model_config.heads, reference.kv_dtype)
    # The Triton kernels read weights in the reference's layout, so one model serves both.
    model = load_model(model_config, weights, products := ProductCheck(reference))
    block_bytes = model_config.block_bytes(reference.kv_dtype.itemsize)
    free_bytes, total_bytes = cuda.mem_get_info()
    spare_bytes = gpu_kv_bytes(free_bytes, total_bytes, model_config.weight_bytes, config.memory_share)
    limits = Limits(
        *map(ranks.smallest, gpu_limits(config, spare_bytes, block_bytes // BLOCK_TOKENS, model_config.vocab_size))
    )
    fast = config.gpu_kernels != "reference" and _kernels_pass(ranks, name, model_config, triton, products, limits)
    if not fast:  # Plain torch loops over the sequences, so large steps would gain nothing and be slow to profile.
        limits = Limits(*map(ranks.smallest, gpu_limits(config, 0, block_bytes, model_config.vocab_size)))
    fast_sampling = fast and _passes_check(
        ranks,
        f"The Triton kernels that sample for {name}",
        "sampling in plain torch, slower with top_p, top_k or a penalty",
        lambda: sampler_check.disagreements(model_config.vocab_size, triton.device, triton.dtype),
    )

    def runner_with(blocks: int) -> ModelRunner:
        runner = (
            GpuModelRunner(model, triton, blocks, device, cuda, ranks)
            if fast
            else ModelRunner(model, reference, blocks, device, ranks)
        )
        runner.limits, runner.vision_encoder = limits, vision_encoder
        if isinstance(runner, GpuModelRunner) and not fast_sampling:
            runner.sampler.kernels = TorchSampling()
        return runner

    # Twice the peak, because the graphs keep their activations apart from those of other steps.
    working_bytes = 2 * _peak_bytes(runner_with(_PROFILE_BLOCKS), cuda)
    cuda.empty_cache()
    free_bytes, total_bytes = cuda.mem_get_info()
    kv_bytes = gpu_kv_bytes(free_bytes, total_bytes, model_config.weight_bytes, config.memory_share, working_bytes)
    blocks = blocks_in(name, (config.kv_cache_mb or 0) << 20 or kv_bytes, block_bytes, free_bytes)
    runner = runner_with(ranks.smallest(blocks))
    runner.working_bytes = working_bytes // 2
    if isinstance(runner, GpuModelRunner) and config.gpu_kernels == "graphs":

        def capture() -> list[str]:
            sizes = buckets or buckets_up_to(limits.graph_tokens)
            runner.graphs = Graphs(model, triton, runner.kv_caches, sizes, cuda, ranks)
            in_fp8 = triton.kv_dtype == FP8 or products.quantizes_activations(triton)
            return _graph_faults(runner, triton if in_fp8 or model_config.experts else reference, sizes)

        if not _passes_check(ranks, f"The CUDA graphs for {name}", "no graphs, slower for small steps", capture):
            runner.graphs = None
    return runner


def _passes_check(ranks: Ranks, subject: str, instead: str, faults: Callable[[], list[str]]) -> bool:
    """Whether it passes on every rank."""
    try:
        found = faults()
        problem = f"DISAGREE with the reference on this GPU ({', '.join(found)})" if found else None
    except Exception as error:  # The compiler, the assembler and the driver each have errors of their own.
        problem = f"CANNOT RUN on this GPU ({type(error).__name__}: {str(error)[-300:]})"
    if problem:
        log.error("%s %s. It runs with %s. Please report this, with your GPU and driver.", subject, problem, instead)
    return bool(ranks.smallest(problem is None))


def _kernels_pass(
    ranks: Ranks, name: str, config: ModelConfig, kernels: TritonKernels, products: ProductCheck, limits: Limits
) -> bool:
    """Whether the Triton kernels can be used. A fast path that fails on any rank is taken out of them on all."""
    has_window = any(isinstance(spec, AttentionSpec) and spec.sliding_window for spec in config.kv_cache)
    widths, windows = (config.hidden_size, config.intermediate_size), [None, 100] if has_window else [None]
    kernel_faults = partial(check.disagreements, kernels, config.heads, widths, windows)
    product_faults = partial(products.disagreements, kernels, limits.step_tokens)
    passes = partial(_passes_check, ranks, f"The Triton kernels for {name}", "plain torch, many times slower")

    def faults_of(path: FastPath) -> list[str]:
        if path is FastPath.FP8_PRODUCTS:
            return product_faults() if products.quantizes_activations(kernels) else []
        steps = check.steps_that_take(path, max(limits.step_tokens, limits.graph_tokens))
        return sorted({fault for spans in steps for fault in kernel_faults(spans)})

    if has_window:
        kernels.fast_paths.discard(FastPath.FUSED_PREFILL)
    if not passes(kernel_faults):
        return False
    for path in FastPath:
        subject, on_all_ranks = f"{path.value} for {name}", ranks.smallest(path in kernels.fast_paths)
        if not (on_all_ranks and _passes_check(ranks, subject, "slower Triton kernels", partial(faults_of, path))):
            kernels.fast_paths.discard(path)
    return passes(product_faults)


def _graph_faults(runner: GpuModelRunner, other: ReferenceKernels | TritonKernels, buckets: Sequence[int]) -> list[str]:
    """Compare each bucket with `other` kernels, with as much padding as it can have, on inputs that are new to it.

    Those are the graphs' own kernels where the reference cannot serve. It runs experts one by one, which would take
    minutes. And FP8 turns the least difference into a whole step of rounding, which grows from layer to layer.
    """
    plain, faults, same_on_all_ranks = copy.copy(runner), [], random.Random(0)
    plain.graphs, plain.kernels, has_experts = None, other, runner.model.config.experts is not None
    for below, bucket in zip((0, *buckets), buckets, strict=False):
        if below >= (runner.blocks - 2) * BLOCK_TOKENS:
            break
        chunks = dummy_batch(runner.blocks, 0, below + 1, min(below + 1, 2)).chunks
        for chunk in chunks:
            chunk.token_ids[:] = same_on_all_ranks.choices(
                range(runner.model.config.vocab_size), k=len(chunk.token_ids)
            )
        step = StepInput(chunks, {})
        with runner.ranks.all_or_none():  # A rank that failed alone would leave the others waiting inside a graph.
            in_graphs = runner.forward_on_device(step)
            outside = _padded_forward(runner, other, step, bucket) if isinstance(other, TritonKernels) else None
        with runner.ranks.all_or_none():
            ours = _run(in_graphs).cpu()
        with runner.ranks.all_or_none():
            expected = _run(outside).cpu() if outside else torch.tensor(_run(plain.forward(step)))
            if check.error(ours, expected) > (_EXPERT_GRAPH_TOLERANCE if has_experts else _GRAPH_TOLERANCE):
                faults.append(f"{bucket} tokens")
    return faults


def _padded_forward(runner: ModelRunner, kernels: TritonKernels, step: StepInput, bucket: int) -> ForwardPass[Tensor]:
    """The step outside a graph but padded to its bucket, so that each kernel rounds exactly as it does inside one."""
    inputs = step.model_input(BlockTables(), has_images=False)
    staged = kernels.stage(inputs.layout, *runner.model.rope.at(inputs.layout.positions), inputs.sampled, bucket)
    staged.set_token_ids(inputs.token_ids())
    on_device, sampled = kernels.upload(staged), len(inputs.sampled)
    batch = ForwardBatch(kernels, runner.kv_caches, on_device.token_ids, on_device, on_device.sampled[:sampled])
    segments = runner.ranks.bind(runner.model.segments(needs_logits=True), batch, bucket, sampled)
    return ForwardPass(segments, lambda: batch.logits)


def _run(forward: ForwardPass[T]) -> T:
    fuse(*forward.segments)()
    return forward.result()


def _peak_bytes(runner: ModelRunner, cuda: Any) -> int:
    """The memory that the largest step takes, with every slot of every tier sampled in the costliest way,
    and as many prompt tokens scored as a step may have.

    A vision encoder runs a tile at a time, before a step's layers, so the larger of the two peaks counts.
    """
    costliest, tokens = Sampling(top_p=0.5, repetition_penalty=1.1, logprobs=1), runner.limits.step_tokens
    output = dummy_batch(runner.blocks, 0, tokens, min(tokens, 3 * runner.limits.slots), costliest, runner.max_scored)
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    run_to_end(runner.local_executor().submit(output))
    if runner.vision_encoder:
        fuse(*runner.vision_encoder.segments(runner.vision_encoder.dummy_tile()))()
    return int(cuda.max_memory_allocated() - before)
