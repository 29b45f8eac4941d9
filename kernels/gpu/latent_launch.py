"""Launches the latent attention kernels. Every shape follows from the step's sizes alone, as CUDA graphs need."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.gpu import latent
from slackwater.kernels.gpu.staging import DeviceInputs
from slackwater.kernels.interface import LatentHeads

Launch = Callable[..., None]

_PROGRAMS = 1024  # A split's partial result is 2 KB a head, so there are far fewer than in ordinary attention.
_MOST_SPLITS = 64
_SPANS = 256, 2048  # the least keys in a split: when one sequence must fill the device, and when many already do


def store(
    launch: Launch, kv: Tensor, heads: LatentHeads, weight: Tensor, eps: float, cache: Tensor, inputs: DeviceInputs
) -> None:
    where = inputs.cache_slots, inputs.cos, inputs.sin
    launch(latent.store_latent, (len(kv),), kv, weight, cache, *where, eps, **_sizes(heads))


def attend(
    launch: Launch,
    q: Tensor,
    heads: LatentHeads,
    matrices: tuple[Tensor, ...],
    cache: Tensor,
    inputs: DeviceInputs,
    pairs: tuple[int, int],
    hopper: bool,
) -> Tensor:
    """`pairs` are the most pairs of token and head in a short and in a tall tile."""
    tokens, sizes = len(q), _sizes(heads)
    absorbed = torch.bmm(q.view(tokens, heads.query, -1)[..., : heads.nope].transpose(0, 1), matrices[0])
    latents = q.new_empty(tokens, heads.query, heads.rank)

    def run(tiles: Tensor, grid: tuple[int, ...], into: Tensor, log_weights: Tensor, **constants: int) -> None:
        least_span = min(max(32 * grid[0] * grid[1], _SPANS[0]), _SPANS[1])
        where = tiles, inputs.positions, inputs.tables, inputs.cos, inputs.sin
        scalars = tokens, least_span, math.log2(math.e) * heads.softmax_scale
        constants |= {"QUERY": heads.query, "NOPE": heads.nope, "BLOCK": BLOCK_TOKENS, **sizes}
        launch(latent.attend_latent, grid, absorbed, q, cache, into, log_weights, *where, *scalars, **constants)

    short, tall = (_tile(each, hopper) for each in pairs)
    if len(inputs.tall_tiles):
        grid = cdiv(pairs[1], tall["LANES"]), len(inputs.tall_tiles) // 4
        run(inputs.tall_tiles, grid, latents, latents, SPLIT=False, **tall)
    if count := len(inputs.part_rows):
        grid = cdiv(pairs[0], short["LANES"]), len(inputs.short_tiles) // 4
        splits = min(_MOST_SPLITS, cdiv(_PROGRAMS, math.prod(grid)))
        parts = q.new_empty(count, heads.query, splits, heads.rank, dtype=torch.float32)
        log_weights = parts.new_empty(count, heads.query, splits)
        run(inputs.short_tiles, (*grid, splits), parts, log_weights, SPLIT=True, **short)
        launch(
            latent.merge_latent,
            (count, heads.query),
            *(parts, log_weights, latents, inputs.part_rows, splits),
            QUERY=heads.query,
            RANK=heads.rank,
            PADDED_RANK=sizes["PADDED_RANK"],
            MOST_SPLITS=_MOST_SPLITS,
        )
    out = q.new_empty(tokens, heads.query, heads.value)
    torch.bmm(latents.transpose(0, 1), matrices[1].mT, out=out.transpose(0, 1))
    return out.flatten(1)


def _tile(pairs: int, hopper: bool) -> dict[str, int]:
    """At a rank of 512, 64 keys or queries are 72 KB of shared memory. Hopper has 227 KB, and consumer cards 99.

    The stages are enough to load one tile of keys while another is multiplied, wherever two tiles fit.
    """
    lanes = min(pairs, 64 if hopper else 32)
    warps, stages = 4 if lanes == 16 else 8, 3 if lanes == (64 if hopper else 32) else 5
    return {"LANES": lanes, "KEYS": 64 if hopper else 32, "num_warps": warps, "num_stages": stages}


def _sizes(heads: LatentHeads) -> dict[str, int]:
    return {
        "RANK": heads.rank,
        "PADDED_RANK": max(16, next_power_of_2(heads.rank)),  # `tl.dot` takes no fewer
        "ROTARY": heads.rotary_size,
        "PADDED_ROTARY": max(16, next_power_of_2(heads.rotary_size)),
        "INTERLEAVED": heads.interleaved,
    }
