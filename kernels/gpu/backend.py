"""The Triton kernels behind the common interface. Weights and caches are laid out as the reference has them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from slackwater.kernels.gpu import attention_launch, attention_tiling, pointwise, product_launch, routing
from slackwater.kernels.gpu.attention_plan import plan_attention
from slackwater.kernels.gpu.hardware import FastPath, Hardware
from slackwater.kernels.gpu.staging import DeviceInputs, StagedInputs, stage
from slackwater.kernels.gpu.tiling import TiledAssignment, most_tiles, tile_height
from slackwater.kernels.interface import Floats, Heads, Ints, LatentHeads, Layout
from slackwater.kernels.matrix import Matrix
from slackwater.kernels.reference import FP8, Assignment, Router, TorchKernels

WIDE_FROM_TOKENS = 1024  # in a step. A smaller one has too few wide tiles to fill the device.
_HEADS, _COLUMNS = 16, 1024  # that one pointwise program takes
_ROUTED_TOKENS = 4  # in one program: one for each warp


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)


class TritonKernels(TorchKernels):
    def __init__(
        self,
        device: str,
        dtype: torch.dtype,
        heads: Heads,
        kv_dtype: torch.dtype | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        super().__init__(device, dtype, kv_dtype)
        self.pinned = torch.device(device).type == "cuda"
        self.hardware = hardware or Hardware.of(device)
        self._short, self._tall = attention_tiling.short_and_tall(heads, self.hardware, fp8_cache=kv_dtype == FP8)
        self._wide = attention_tiling.wide(heads, self.hardware)
        possible = {
            FastPath.WIDE_TILES: self._wide is not None,
            FastPath.FUSED_PREFILL: not isinstance(heads, LatentHeads),
            FastPath.FP8_PRODUCTS: self.hardware.has_fp8,
        }
        self.fast_paths = {path for path in FastPath if possible[path]}
        """Those in use. A model with sliding windows must take out `FUSED_PREFILL`."""
        padded = attention_tiling.padded_size(heads.size)
        self._heads = {"QUERY": heads.query, "KV": heads.kv, "SIZE": heads.size, "PADDED": padded}

    def stage(self, layout: Layout, cos: Floats, sin: Floats, sampled: Ints, bucket: int | None = None) -> StagedInputs:
        tall, fuse = self._tall, FastPath.FUSED_PREFILL in self.fast_paths
        if self._wide and FastPath.WIDE_TILES in self.fast_paths:
            tall = self._wide if (bucket or len(layout.positions)) >= WIDE_FROM_TOKENS else tall
        attention = plan_attention(layout, self._short, tall, bucket, fuse=fuse)
        return stage(layout, (cos, sin), sampled, attention, bucket, self.pinned)

    def quantizes_activations(self, matrix: Matrix) -> bool:
        return FastPath.FP8_PRODUCTS in self.fast_paths and product_launch.fits_fp8_cores(matrix)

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

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix) if matrix.format else super().linear(x, matrix)

    def swiglu(self, x: Tensor, gated_matrix: Matrix) -> Tensor:
        if gated_matrix.format:
            return self._multiply(x, gated_matrix, gated=True)
        rows, width = len(x), gated_matrix.outputs // 2
        out, grid = x.new_empty(rows, width), (rows, cdiv(width, _COLUMNS))
        launch(pointwise.swiglu, grid, self.linear(x, gated_matrix), out, WIDTH=width, COLUMNS=_COLUMNS)
        return out

    def route(self, x: Tensor, router: Router) -> TiledAssignment:
        how, count, logits = router.routing, len(router.weight), F.linear(x.float(), router.weight)
        chosen = Assignment(x.new_empty(len(x), how.top_k, dtype=torch.int32), logits.new_empty(len(x), how.top_k))
        arguments = logits, router.bias, chosen.experts, chosen.weights, len(x), float(how.scale)
        constants = {
            "EXPERTS": count,
            "PADDED": next_power_of_2(count),
            "TOP_K": how.top_k,
            "SIGMOID": how.scoring == "sigmoid",
            "RENORMALIZE": how.renormalize,
            "GROUPS": how.groups,
            "TOP_GROUPS": how.top_groups,
        }
        launch(routing.choose_experts, (cdiv(len(x), _ROUTED_TOKENS),), *arguments, TOKENS=_ROUTED_TOKENS, **constants)
        local = Assignment(router.to_local(chosen.experts), chosen.weights)
        return self.sort_pairs(local, len(router.local or router.weight), count)

    def sort_pairs(self, chosen: Assignment, experts: int, on_all_ranks: int | None = None) -> TiledAssignment:
        ids, pairs = chosen.experts.int(), chosen.experts.numel()
        height, partial = tile_height(pairs / (on_all_ranks or experts)), on_all_ranks not in (None, experts)
        tiles = most_tiles(pairs, experts, height)
        tiled = TiledAssignment(ids, chosen.weights, ids.new_empty(tiles), ids.new_empty(tiles, height), partial)
        arguments = ids, tiled.tile_experts, tiled.tile_pairs, pairs, tiles
        launch(routing.sort_pairs, (experts,), *arguments, PADDED=max(32, next_power_of_2(experts)), HEIGHT=height)
        return tiled

    def expert_swiglu(self, x: Tensor, gated_matrices: Matrix, assignment: TiledAssignment) -> Tensor:
        """[tokens * top k, intermediate]"""
        return self._multiply(x, gated_matrices, assignment, gated=True)

    def expert_linear(self, x: Tensor, matrices: Matrix, assignment: TiledAssignment) -> Tensor:
        return self._multiply(x, matrices, assignment).view(*assignment.experts.shape, matrices.outputs).sum(1)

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
        attention_launch.store_latent(launch, kv, heads, weight, eps, cache, inputs)

    def latent_attention(
        self, q: Tensor, heads: LatentHeads, matrices: tuple[Tensor, ...], cache: Tensor, inputs: DeviceInputs
    ) -> Tensor:
        return attention_launch.attend_latent(launch, q, heads, matrices, cache, inputs).flatten(1)

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor, inputs: DeviceInputs, window: int | None) -> Tensor:
        return attention_launch.attend(launch, qkv, heads, cache, inputs, window, self.hardware).flatten(1)

    def _multiply(
        self, x: Tensor, matrix: Matrix, assignment: TiledAssignment | None = None, *, gated: bool = False
    ) -> Tensor:
        fp8_cores = self.quantizes_activations(matrix)
        return product_launch.multiply(launch, x, matrix, assignment, gated=gated, fp8_cores=fp8_cores)
