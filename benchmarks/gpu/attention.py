"""Attention against the memory's bandwidth, and against torch's fused kernel."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.gpu.bench import Bench, Figure
from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.check import Span, shuffled_layout
from slackwater.kernels.interface import Heads, LatentHeads


def bandwidth(bench: Bench) -> float:
    """Bytes per second: the better of reading a large tensor and of copying it."""
    source = torch.ones(bench.size.bandwidth_bytes // 4, device=bench.where)
    target = torch.empty_like(source)
    return source.nbytes / min(bench.seconds(source.sum), bench.seconds(lambda: target.copy_(source)) / 2)


def figures(bench: Bench, heads: Heads, bytes_per_s: float) -> Iterator[Figure]:
    for sequences, context in bench.size.decodes:
        seconds = _paged_s(bench, heads, [(context - 1, 1)] * sequences)
        read = sequences * context * 2 * heads.kv * heads.size * bench.dtype.itemsize / seconds
        detail = f"{read / 1e9:,.0f} of {bytes_per_s / 1e9:,.0f} GB/s"
        yield Figure(f"Decode attention, {sequences} x {context:,} tokens", read / bytes_per_s, detail, least=0.75)
    for tokens in bench.size.prefills:
        ours_s, fused_s = _paged_s(bench, heads, [(0, tokens)]), _fused_s(bench, heads, tokens)
        detail = f"{1000 * ours_s:.3f} ms, and torch's {1000 * fused_s:.3f}"
        least = 0.95 if tokens >= 8192 else 0.7
        yield Figure(f"Prefill attention, {tokens:,} tokens", fused_s / ours_s, detail, least=least)


def latent_decode(bench: Bench, bytes_per_s: float) -> Figure:
    """Kimi K2's attention as one of four ranks would see it. The absorption and the merge of splits are timed too."""
    heads = LatentHeads(query=16, kv=1, size=576, rotary=64, nope=128, value=128)
    (sequences, context), like = bench.size.latent_decode, {"device": bench.where, "dtype": bench.dtype}
    kernels, layout = TritonKernels(bench.where, bench.dtype, heads), shuffled_layout([(context - 1, 1)] * sequences)
    cache = torch.randn(layout.block_tables.size, BLOCK_TOKENS, heads.size, **like)
    q = torch.randn(sequences, heads.query * (heads.nope + heads.rotary_size), **like)
    weight = torch.randn(heads.query * (heads.nope + heads.value), heads.rank) * heads.rank**-0.5
    matrices = kernels.latent_matrices(weight, heads)
    metadata = kernels.attention_metadata(layout, *np.ones((2, sequences, heads.rotary_size // 2), np.float32))
    read = cache.nbytes / bench.seconds(lambda: kernels.latent_attention(q, heads, matrices, cache, metadata))
    name = f"Latent decode attention, {heads.query} heads, {sequences} x {context:,} tokens"
    return Figure(name, read / bytes_per_s, f"{read / 1e9:,.0f} of {bytes_per_s / 1e9:,.0f} GB/s", least=0.85)


def _paged_s(bench: Bench, heads: Heads, spans: list[Span]) -> float:
    kernels, layout = TritonKernels(bench.where, bench.dtype, heads), shuffled_layout(spans)
    tokens, like = len(layout.positions), {"device": bench.where, "dtype": bench.dtype}
    cache = torch.randn(2, layout.block_tables.size, BLOCK_TOKENS, heads.kv, heads.size, **like)
    qkv = torch.randn(tokens, (heads.query + 2 * heads.kv) * heads.size, **like)
    metadata = kernels.attention_metadata(layout, *np.ones((2, tokens, heads.size // 2), np.float32))
    return bench.seconds(lambda: kernels.attention(qkv, heads, cache, metadata, None))


def _fused_s(bench: Bench, heads: Heads, tokens: int) -> float:
    q, k, v = (
        torch.randn(1, count, tokens, heads.size, device=bench.where, dtype=bench.dtype)
        for count in (heads.query, heads.kv, heads.kv)
    )
    return bench.seconds(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
