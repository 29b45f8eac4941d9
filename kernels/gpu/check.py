"""Compare each Triton kernel with the reference, on the device that will run it and at the model's own sizes."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.gpu.attention_plan import fused_lengths
from slackwater.kernels.gpu.backend import WIDE_FROM_TOKENS, TritonKernels
from slackwater.kernels.gpu.hardware import FastPath
from slackwater.kernels.interface import Heads, LatentHeads, Layout
from slackwater.kernels.reference import ReferenceKernels, from_cache

Span = tuple[int, int]
"""How many of a sequence's tokens are cached, and how many are in the step."""

SPANS = ((0, 1), (31, 1), (600, 1), (254, 5), (70, 130), (1100, 33))
"""A first token, the end of a block, a context in several splits, tokens across a split, tall tiles, and split ones."""
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_FP8_STEP = 0.13  # The least difference before rounding can move a value to its neighbour in FP8, an eighth away.
_PADDING = 3  # tokens that a graph's bucket has beyond the step's


def error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's distance from where it should be, over its length. NaN is infinitely far."""
    actual, expected = actual.float(), expected.float()
    relative = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-3)
    return float(relative.nan_to_num(torch.inf, torch.inf).max())


def disagreements(
    kernels: TritonKernels,
    heads: Heads,
    widths: tuple[int, int],
    windows: Sequence[int | None],
    spans: Sequence[Span] = SPANS,
) -> list[str]:
    """The kernels that are wrong. `widths` are the model's hidden and intermediate sizes."""
    wrong = []
    for name, ours, theirs in _results(kernels, heads, widths, windows, spans):
        tolerance = _FP8_STEP if ours.dtype == torch.int8 else TOLERANCE[kernels.dtype]
        if name not in wrong and error(*(from_cache(each, torch.float32) for each in (ours, theirs))) > tolerance:
            wrong.append(name)
    return wrong


def steps_that_take(path: FastPath, max_step_tokens: int) -> list[Sequence[Span]]:
    """Steps for `disagreements`, with every shape that a fast path of attention can meet, so all get compiled."""
    if path is FastPath.FUSED_PREFILL:
        return [((31, 1), (0, tokens + 5)) for tokens in fused_lengths(max_step_tokens)]
    if path is FastPath.WIDE_TILES and max_step_tokens >= WIDE_FROM_TOKENS:
        return [((600, 1), (70, WIDE_FROM_TOKENS), (4000, 40))]
    return []


def shuffled_layout(spans: Sequence[Span]) -> Layout:
    width = -(-max(map(sum, spans)) // BLOCK_TOKENS)
    positions = np.concatenate([np.arange(cached, cached + count) for cached, count in spans])
    tables = np.random.default_rng(0).permutation(len(spans) * width).reshape(-1, width)
    return Layout(positions, np.cumsum([0, *(count for _, count in spans)]), tables)


def _results(
    kernels: TritonKernels, heads: Heads, widths: tuple[int, int], windows: Sequence[int | None], spans: Sequence[Span]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each kernel gets the same input as the reference, so one that is wrong is not blamed on the next."""
    reference = ReferenceKernels(kernels.device, kernels.dtype, kernels.kv_dtype)
    generator = torch.Generator(kernels.device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=kernels.device).to(kernels.dtype)

    x, weight = random(3, widths[0]), random(widths[0])
    for added in (None, x):
        theirs = random(*x.shape)
        ours = theirs.clone()
        normalized = (
            kernels.add_rms_norm(added, ours, weight, 1e-5),
            reference.add_rms_norm(added, theirs, weight, 1e-5),
        )
        yield "add_rms_norm", torch.cat([normalized[0], ours]), torch.cat([normalized[1], theirs])
    x, matrix = random(3, 16), reference.gated_matrix(random(widths[1], 16), random(widths[1], 16))
    yield "swiglu", kernels.swiglu(x, matrix), reference.swiglu(x, matrix)

    layout = shuffled_layout(spans)
    angles = np.random.default_rng(0).uniform(0, 7, (len(layout.positions), heads.rotary_size // 2)).astype(np.float32)
    turns = np.cos(angles), np.sin(angles)
    our_metadata = kernels.attention_metadata(layout, *turns)
    their_metadata = reference.attention_metadata(layout, *turns)
    in_bucket = kernels.upload(kernels.stage(layout, *turns, np.zeros(0, np.int64), len(angles) + _PADDING))
    if isinstance(heads, LatentHeads):
        kv, norm = random(len(angles), heads.size), random(heads.rank)
        cache = reference.to_cache(random(layout.block_tables.size, BLOCK_TOKENS, heads.size))
        kernels.latent_store(kv, heads, norm, 1e-6, our_cache := cache.clone(), our_metadata)
        reference.latent_store(kv, heads, norm, 1e-6, cache, their_metadata)
        yield "latent_store", our_cache, cache
        weight = random(heads.query * (heads.nope + heads.value), heads.rank) * heads.rank**-0.5
        q = random(len(kv), heads.query * (heads.nope + heads.rotary_size))
        matrices = kernels.latent_matrices(weight, heads)
        expected = reference.latent_attention(q, heads, matrices, cache, their_metadata)
        yield "latent_attention", kernels.latent_attention(q, heads, matrices, cache, our_metadata), expected
        ours = kernels.latent_attention(_padded(q), heads, matrices, cache, in_bucket)
        yield "latent_attention", ours[:-_PADDING], expected
        return

    width = (heads.query + 2 * heads.kv) * heads.size
    theirs, head_weights = random(3, width), (random(heads.size), random(heads.size))
    kernels.head_norm(ours := theirs.clone(), heads, *head_weights, 1e-6)
    reference.head_norm(theirs, heads, *head_weights, 1e-6)
    yield "head_norm", ours, theirs
    qkv = random(len(angles), width)
    cache = reference.to_cache(random(2, layout.block_tables.size, BLOCK_TOKENS, heads.kv, heads.size))
    kernels.rope_store(ours := qkv.clone(), heads, our_cache := cache.clone(), our_metadata)
    reference.rope_store(qkv, heads, cache, their_metadata)
    yield "rope_store", ours, qkv
    yield "rope_store's write", our_cache, cache
    for window in windows:
        expected = reference.attention(qkv, heads, cache, their_metadata, window)
        yield "attention", kernels.attention(qkv, heads, cache, our_metadata, window), expected
    yield "attention", kernels.attention(_padded(qkv), heads, cache, in_bucket, window)[:-_PADDING], expected


def _padded(x: Tensor) -> Tensor:
    """With a graph's padding rows, which may hold anything."""
    return torch.cat([x, x.new_full((_PADDING, x.shape[1]), torch.nan)])
