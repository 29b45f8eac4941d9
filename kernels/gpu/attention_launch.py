"""Launches ordinary and latent attention. Every grid follows from a step's plan alone, as CUDA graphs need."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.gpu import attention, latent
from slackwater.kernels.gpu.attention_plan import MERGE_FIELDS, MOST_SPLITS, TILE_FIELDS, FusedChunk
from slackwater.kernels.gpu.attention_tiling import padded_size
from slackwater.kernels.gpu.hardware import Hardware
from slackwater.kernels.gpu.staging import DeviceInputs
from slackwater.kernels.interface import Heads, LatentHeads
from slackwater.kernels.reference import from_cache

Launch = Callable[..., None]

_NO_WINDOW = 1 << 30
_MERGE_PROGRAMS = 64  # for each head. A graph launches them even for a step that has nothing to merge.


def attend(
    launch: Launch,
    qkv: Tensor,
    heads: Heads,
    cache: Tensor,
    inputs: DeviceInputs,
    window: int | None,
    hardware: Hardware,
) -> Tensor:
    """[tokens, heads, size]"""
    assert window is None or not inputs.plan.fused, "torch's fused attention has no sliding window"
    fused = {chunk: _attend_fused(qkv, heads, cache, inputs.tables, chunk, hardware) for chunk in inputs.plan.fused}
    if fused and (chunk := inputs.plan.fused[0]).tokens == len(qkv):
        return fused[chunk]
    out = qkv.new_empty(len(qkv), heads.query, heads.size)
    for chunk, attended in fused.items():
        out[chunk.first_token : chunk.first_token + chunk.tokens] = attended
    arguments = qkv, cache[0], cache[1], window or _NO_WINDOW, math.log2(math.e) * heads.softmax_scale
    sizes = {"KV": heads.kv, "SIZE": heads.size, "PADDED": padded_size(heads.size)}
    _run_tiles(launch, attention.attend, inputs, out, *arguments, **sizes)
    return out


def store_latent(
    launch: Launch, kv: Tensor, heads: LatentHeads, weight: Tensor, eps: float, cache: Tensor, inputs: DeviceInputs
) -> None:
    where = inputs.cache_slots, inputs.cos, inputs.sin
    launch(latent.store_latent, (len(kv),), kv, weight, cache, *where, eps, **_latent_sizes(heads))


def attend_latent(
    launch: Launch, q: Tensor, heads: LatentHeads, matrices: tuple[Tensor, ...], cache: Tensor, inputs: DeviceInputs
) -> Tensor:
    """[tokens, heads, value]"""
    tokens = len(q)
    absorbed = torch.bmm(q.view(tokens, heads.query, -1)[..., : heads.nope].transpose(0, 1), matrices[0])
    latents, out = q.new_empty(tokens, heads.query, heads.rank), q.new_empty(tokens, heads.query, heads.value)
    arguments = absorbed, q, cache, inputs.cos, inputs.sin, tokens, math.log2(math.e) * heads.softmax_scale
    _run_tiles(launch, latent.attend_latent, inputs, latents, *arguments, NOPE=heads.nope, **_latent_sizes(heads))
    torch.bmm(latents.transpose(0, 1), matrices[1].mT, out=out.transpose(0, 1))
    return out


def _run_tiles(launch: Launch, kernel: Any, inputs: DeviceInputs, out: Tensor, *arguments: Any, **sizes: int) -> None:
    """Run `kernel` on the tall and the short tiles, and merge their splits. `out` is [tokens, heads, size]."""
    plan, (_, heads, size) = inputs.plan, out.shape
    parts = out.new_empty(max(plan.parts, 1), heads, size, dtype=torch.float32)
    results = out, parts, parts.new_empty(len(parts), heads)
    for tiles, tiling in ((inputs.tall_tiles, plan.tall), (inputs.short_tiles, plan.short)):
        if len(tiles):
            shape = {"LANES": tiling.lanes, "KEYS": tiling.keys, "num_warps": tiling.warps, "num_stages": tiling.stages}
            grid, constants = (tiling.programs, len(tiles) // TILE_FIELDS), {"QUERY": heads, "BLOCK": BLOCK_TOKENS}
            launch(kernel, grid, tiles, *results, inputs.tables, *arguments, **constants, **sizes, **shape)
    if plan.parts:
        grid = min(len(inputs.merges) // MERGE_FIELDS - 1, _MERGE_PROGRAMS), heads
        constants = {"QUERY": heads, "SIZE": size, "PADDED": padded_size(size)}
        launch(attention.merge, grid, inputs.merges, *results, MOST_SPLITS=MOST_SPLITS, **constants)


def _attend_fused(
    qkv: Tensor, heads: Heads, cache: Tensor, tables: Tensor, chunk: FusedChunk, hardware: Hardware
) -> Tensor:
    """[tokens, heads, size]. The keys are gathered from the cache, which alone has them rotated."""
    blocks = tables[chunk.table_start : chunk.table_start + chunk.tokens // BLOCK_TOKENS]
    k, v = (from_cache(each.index_select(0, blocks), qkv.dtype).flatten(0, 1) for each in cache)
    q = qkv[chunk.first_token : chunk.first_token + chunk.tokens].unflatten(1, (-1, heads.size))[:, : heads.query]
    # Naming the backends makes a shape that neither takes an error. torch's last resort would hold every score at once.
    backends = [SDPBackend.CUDNN_ATTENTION] * (hardware.capability == (9, 0)) + [SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(backends, set_priority=True):
        q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=heads.softmax_scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _latent_sizes(heads: LatentHeads) -> dict[str, int]:
    return {
        "RANK": heads.rank,
        "PADDED_RANK": padded_size(heads.rank),
        "ROTARY": heads.rotary_size,
        "PADDED_ROTARY": padded_size(heads.rotary_size),
        "INTERLEAVED": heads.interleaved,
    }
