"""The Triton kernels behind the common interface. Weights and caches are laid out as the reference has them."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.gpu import attention, latent_launch, pointwise, products, routing
from slackwater.kernels.gpu.staging import DeviceInputs, StagedInputs, stage
from slackwater.kernels.gpu.tiling import TiledAssignment, most_tiles, tile_constants, tile_height
from slackwater.kernels.interface import Floats, Heads, Ints, LatentHeads, Layout
from slackwater.kernels.matrix import Matrix
from slackwater.kernels.reference import Assignment, Router, TorchKernels

_NO_WINDOW = 1 << 30
_HEADS, _COLUMNS = 16, 1024  # that one pointwise program takes
_TALL_LANES, _KEYS = 128, 64
_PROGRAMS = 16384  # Far more than a GPU runs at once, so that one long context among short ones is still split well.
_MOST_SPLITS = 64
_ROUTED_TOKENS = 4  # in one program: one for each warp
_BAND_TILES = 8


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

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _multiply(x, matrix) if matrix.format else super().linear(x, matrix)

    def swiglu(self, x: Tensor, gated_matrix: Matrix) -> Tensor:
        if gated_matrix.format:
            return _multiply(x, gated_matrix, gated=True)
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
        return _multiply(x, gated_matrices, assignment, gated=True)

    def expert_linear(self, x: Tensor, matrices: Matrix, assignment: TiledAssignment) -> Tensor:
        return _multiply(x, matrices, assignment).view(*assignment.experts.shape, matrices.outputs).sum(1)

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


def _multiply(x: Tensor, matrix: Matrix, assignment: TiledAssignment | None = None, *, gated: bool = False) -> Tensor:
    """With an `assignment`, a gated product reads a row for each token. Any other reads each pair's, and weights it."""
    x = x.contiguous() if matrix.input_order is None else x.index_select(1, matrix.input_order)
    form, outputs = matrix.format, matrix.outputs // 2 if gated else matrix.outputs
    experts: tuple[Tensor | None, ...] = None, None, None
    rows, height, pairs_per_row = len(x), tile_height(len(x)), 1
    tiles = cdiv(rows, height)
    if assignment:
        experts = assignment.tile_experts, assignment.tile_pairs, None if gated else assignment.weights
        rows, (tiles, height) = assignment.experts.numel(), assignment.tile_pairs.shape
        pairs_per_row = assignment.experts.shape[1] if gated else 1
    # Before sm_89, Triton refuses even a pointer to FP8.
    values = matrix.values.view(torch.int8) if form and form.dtype == "fp8" else matrix.values
    summed_with_gaps = assignment and assignment.partial and not gated
    out, tile = (x.new_zeros if summed_with_gaps else x.new_empty)(rows, outputs), tile_constants(matrix, height)
    launch(
        products.multiply,
        (min(tiles, _BAND_TILES), cdiv(matrix.outputs, tile["WIDTH"]), cdiv(tiles, _BAND_TILES)),
        *(x, values, matrix.scales, matrix.zeros, matrix.bias, out, *experts, rows, tiles),
        INPUTS=matrix.inputs,
        OUTPUTS=outputs,
        FORMAT=form and form.dtype,
        GROUP=(form and form.group) or 0,
        GATED=gated,
        PAIRS_PER_ROW=pairs_per_row,
        **tile,
    )
    return out
