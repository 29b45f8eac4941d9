"""How a matrix product is cut into tiles. Every choice depends only on shapes, so a CUDA graph can keep it."""

import math
from dataclasses import dataclass

from torch import Tensor

from slackwater.kernels.matrix import INT4_SPAN, Matrix
from slackwater.kernels.reference import Assignment

_TILES = {16: (64, 128, 4), 64: (128, 64, 8), 128: (128, 64, 8)}
"""By a tile's height in tokens: its width in outputs, its depth in inputs, and its warps.

Hopper keeps a widened weight in registers only if each four warps have 64 of its rows.
"""
_FP8_TILES = {16: (64, 128, 4), 64: (128, 128, 4), 128: (128, 128, 8)}
"""The same, for FP8 activations."""
HEIGHTS = tuple(_TILES)


@dataclass(frozen=True, slots=True)
class TiledAssignment(Assignment):
    """Pair `token * top_k + k` is a token with its k-th expert. There are as many tiles as the worst case needs."""

    tile_experts: Tensor  # [tiles]: -1 for a tile that is not used
    tile_pairs: Tensor  # [tiles, height]: -1 for padding
    partial: bool = False
    """Some pairs may belong to other ranks' experts, and so lie in no tile."""


def tile_height(rows: float) -> int:
    """For a weight that multiplies this many rows: for an expert, on average."""
    return next((height for height in HEIGHTS if rows <= height), HEIGHTS[-1])


def most_tiles(pairs: int, experts: int, height: int) -> int:
    """Each expert that has any pairs may leave all but one row of its last tile empty."""
    return (pairs + min(experts, pairs) * (height - 1)) // height


def tile_constants(matrix: Matrix, height: int, *, fp8_cores: bool) -> dict[str, int]:
    """Each choice fits in the 99 KB of shared memory that consumer cards have."""
    (width, depth, warps), stages = _TILES[height], 4
    if fp8_cores:
        (width, depth, warps), stages = _FP8_TILES[height], 4 if height == HEIGHTS[0] else 3
    if matrix.format and matrix.format.dtype == "int4":
        depth, stages = INT4_SPAN, 3 if height == HEIGHTS[-1] else stages
    elif matrix.format and matrix.format.group:
        depth = math.gcd(depth, matrix.format.group)
    return {"HEIGHT": height, "WIDTH": width, "DEPTH": depth, "num_warps": warps, "num_stages": stages}
