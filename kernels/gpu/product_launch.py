"""Launches expert products and quantized products, with 16-bit activations or on the FP8 tensor cores."""

from functools import cache

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from slackwater.kernels.gpu import fp8, products
from slackwater.kernels.gpu.attention_launch import Launch
from slackwater.kernels.gpu.tiling import TiledAssignment, tile_constants, tile_height
from slackwater.kernels.matrix import Matrix
from slackwater.kernels.reference import FP8

_BAND_TILES = 8
_COLUMNS = 1024  # that one program of `apply_scales` takes


def fits_fp8_cores(matrix: Matrix) -> bool:
    """The tensor cores sum 32 inputs at a time, which must share a scale."""
    form = matrix.format
    return form is not None and form.dtype == "fp8" and not form.zero_points and (form.group or 0) % 32 == 0


def multiply(
    launch: Launch, x: Tensor, matrix: Matrix, assignment: TiledAssignment | None, *, gated: bool, fp8_cores: bool
) -> Tensor:
    """With an `assignment`, a gated product reads a row for each token. Any other reads each pair's, and weights it.

    With `fp8_cores`, `x` is quantized first.
    """
    x = x.contiguous() if matrix.input_order is None else x.index_select(1, matrix.input_order)
    form, outputs = matrix.format, matrix.outputs // 2 if gated else matrix.outputs
    summed_with_gaps = assignment and assignment.partial and not gated
    rows = assignment.experts.numel() if assignment else len(x)
    out, values, x_scales = (x.new_zeros if summed_with_gaps else x.new_empty)(rows, outputs), matrix.values, None
    if fp8_cores:
        x, x_scales = _quantize(launch, x)
        if not assignment and form and not form.group and matrix.inputs % 16 == matrix.outputs % 16 == 0:
            # cuBLAS is up to twice as fast with one scale a tensor as with one a row, so the real scales come after.
            # The unscaled sums would overflow float16.
            sums = torch._scaled_mm(x, values.T, _one(x.device), _one(x.device), out_dtype=torch.bfloat16)
            grid, arguments = (rows, cdiv(outputs, _COLUMNS)), (sums, x_scales, matrix.scales, matrix.bias, out)
            launch(fp8.apply_scales, grid, *arguments, OUTPUTS=outputs, GATED=gated, COLUMNS=_COLUMNS)
            return out
    elif form and form.dtype == "fp8":
        values = values.view(torch.int8)  # Before sm_89, Triton refuses even a pointer to FP8.

    experts: tuple[Tensor | None, ...] = None, None, None
    height, pairs_per_row = tile_height(rows), 1
    tiles = cdiv(rows, height)
    if assignment:
        experts = assignment.tile_experts, assignment.tile_pairs, None if gated else assignment.weights
        tiles, height = assignment.tile_pairs.shape
        pairs_per_row = assignment.experts.shape[1] if gated else 1
    tile = tile_constants(matrix, height, fp8_cores=fp8_cores)
    launch(
        products.multiply,
        (min(tiles, _BAND_TILES), cdiv(matrix.outputs, tile["WIDTH"]), cdiv(tiles, _BAND_TILES)),
        *(x, x_scales, values, matrix.scales, matrix.zeros, matrix.bias, out, *experts, rows, tiles),
        INPUTS=matrix.inputs,
        OUTPUTS=outputs,
        FORMAT=form and form.dtype,
        GROUP=(form and form.group) or 0,
        GATED=gated,
        PAIRS_PER_ROW=pairs_per_row,
        **tile,
    )
    return out


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


def _quantize(launch: Launch, x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in FP8, and each row's scale."""
    (rows, width), out = x.shape, torch.empty_like(x, dtype=torch.int8)
    scales, padded = x.new_empty(rows, dtype=torch.float32), next_power_of_2(width)
    warps = min(max(padded // 512, 4), 16)
    launch(fp8.quantize_rows, (rows,), x, out, scales, WIDTH=width, PADDED=padded, num_warps=warps)
    return out.view(FP8), scales
