"""The Triton kernels behind the common interface. Weights and caches are laid out as the reference has them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.gpu import attention, latent_launch, pointwise
from slackwater.kernels.gpu.staging import DeviceInputs, StagedInputs, stage
from slackwater.kernels.interface import Floats, Heads, Ints, LatentHeads, Layout
from slackwater.kernels.matrix import Matrix
from slackwater.kernels.reference import TorchKernels

_NO_WINDOW = 1 << 30
_HEADS, _COLUMNS = 16, 1024  # that one pointwise program takes
_TALL_LANES, _KEYS = 128, 64
_PROGRAMS = 16384  # Far more than a GPU runs at once, so that one long context among short ones is still split well.
_MOST_SPLITS = 64


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)


class TritonKernels(TorchKernels):
    def __init__(self, device: str, dtype: torch.dtype, heads: Heads) -> None:
        super().__init__(device, dtype)
        self.pinned = torch.device(device).type == "cuda"
        # The block table's load takes half of the stages, so it takes five to load keys during a product. A tall tile
        # then needs 132 KB of shared memory, which consumer cards lack.
        roomy = self.pinned and torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0))
        self.tall_stages = 5 if roomy else 3
        self.hopper = roomy and torch.cuda.get_device_capability(device) >= (9, 0)  # or later, with its shared memory
        self._group = heads.query // heads.kv
        self._short_lanes = max(16, next_power_of_2(self._group))  # `tl.dot` takes no fewer
        self._head = {"SIZE": heads.size, "PADDED": max(16, next_power_of_2(heads.size))}
        self._heads = {"QUERY": heads.query, "KV": heads.kv, **self._head}

    def stage(self, layout: Layout, cos: Floats, sin: Floats, sampled: Ints, bucket: int | None = None) -> StagedInputs:
        heights = self._short_lanes // self._group, _TALL_LANES // self._group
        return stage(layout, cos, sin, sampled, heights, bucket, self.pinned)

    def upload(self, staged: StagedInputs) -> DeviceInputs:
        return staged.views(staged.buffer.to(self.device, non_blocking=True))

    def attention_metadata(self, layout: Layout, cos: Floats, sin: Floats) -> DeviceInputs:
        return self.upload(self.stage(layout, cos, sin, np.zeros(0, np.int64)))

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, (rows, width) = torch.empty_like(residual), residual.shape
        padded = next_power_of_2(width)
        arguments = residual if x is None else x, residual, weight, out, eps
        constants = {"WIDTH": width, "PADDED": padded, "ADD": x is not None, "num_warps": 8 if padded > 2048 else 4}
        launch(pointwise.add_rms_norm, (rows,), *arguments, **constants)
        return out

    def swiglu(self, x: Tensor, gated_matrix: Matrix) -> Tensor:
        rows, width = len(x), gated_matrix.outputs // 2
        out, grid = x.new_empty(rows, width), (rows, cdiv(width, _COLUMNS))
        launch(pointwise.swiglu, grid, self.linear(x, gated_matrix), out, WIDTH=width, COLUMNS=_COLUMNS)
        return out

    def head_norm(self, qkv: Tensor, heads: Heads, q_weight: Tensor, k_weight: Tensor, eps: float) -> None:
        grid = len(qkv), cdiv(heads.query + heads.kv, _HEADS)
        launch(pointwise.head_norm, grid, qkv, q_weight, k_weight, eps, HEADS=_HEADS, **self._heads)

    def rope_store(self, qkv: Tensor, heads: Heads, cache: Tensor, inputs: DeviceInputs) -> None:
        grid = len(qkv), cdiv(heads.query + 2 * heads.kv, _HEADS)
        arguments = qkv, cache[0], cache[1], inputs.cache_slots, inputs.cos, inputs.sin
        launch(pointwise.rope_store, grid, *arguments, HEADS=_HEADS, ROTARY=heads.rotary_size, **self._heads)

    def latent_store(
        self, kv: Tensor, heads: LatentHeads, weight: Tensor, eps: float, cache: Tensor, inputs: DeviceInputs
    ) -> None:
        latent_launch.store(launch, kv, heads, weight, eps, cache, inputs)

    def latent_attention(
        self, q: Tensor, heads: LatentHeads, matrices: tuple[Tensor, ...], cache: Tensor, inputs: DeviceInputs
    ) -> Tensor:
        pairs = self._short_lanes, _TALL_LANES
        return latent_launch.attend(launch, q, heads, matrices, cache, inputs, pairs, self.hopper)

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor, inputs: DeviceInputs, window: int | None) -> Tensor:
        out = qkv.new_empty(len(qkv), heads.query * heads.size)

        def attend(tiles: Tensor, splits: int, into: Tensor, log_weights: Tensor, **constants: int) -> None:
            where = (
                tiles,
                inputs.positions,
                inputs.tables,
                window or _NO_WINDOW,
                math.log2(math.e) * heads.softmax_scale,
            )
            constants |= {"BLOCK": BLOCK_TOKENS, "KEYS": _KEYS, **self._heads}
            grid = heads.kv, len(tiles) // 4, splits
            launch(attention.attend, grid, qkv, cache[0], cache[1], into, log_weights, *where, **constants)

        if len(inputs.tall_tiles):
            attend(
                inputs.tall_tiles, 1, out, out, LANES=_TALL_LANES, SPLIT=False, num_warps=8, num_stages=self.tall_stages
            )
        if count := len(inputs.part_rows):
            splits = min(_MOST_SPLITS, cdiv(_PROGRAMS, heads.kv * len(inputs.short_tiles) // 4))
            parts = qkv.new_empty(count, heads.query, splits, heads.size, dtype=torch.float32)
            log_weights = parts.new_empty(count, heads.query, splits)
            attend(
                inputs.short_tiles,
                splits,
                parts,
                log_weights,
                LANES=self._short_lanes,
                SPLIT=True,
                num_warps=4,
                num_stages=5,
            )
            constants = {"QUERY": heads.query, "MOST_SPLITS": _MOST_SPLITS, **self._head}
            launch(
                attention.merge, (count, heads.query), parts, log_weights, out, inputs.part_rows, splits, **constants
            )
        return out
