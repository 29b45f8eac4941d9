"""A float32 linear layer for steps of many tokens, by one level of Strassen's algorithm, with the bias and GELU fused.

An encoder's products are bound by the CPU's multipliers. Strassen makes a product of 2 x 2 blocks from seven products
of blocks instead of eight, for a weight that takes 7/4 of the memory:

    x        a11 a12    an even row: the first and the second half of its inputs
             a21 a22    the odd row after it
    weight   b11 b12    the first half of the inputs: PANEL outputs, and the PANEL after them
             b21 b22    the second half

A row's rounding depends on the other row of its pair, and on nothing else in the step.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange

from slackwater.kernels.cpu.simd import LANES, address, exp, load, maximum, splat, store, take_tickets
from slackwater.kernels.cpu.tile import MAX_DEPTH, PANEL, TILE_ROWS, X_STRIDE, Microkernel, address_of, aligned, tile
from slackwater.kernels.interface import Floats, Ints

WIDTH_MULTIPLE = 2 * PANEL
"""A layer's inputs and outputs must both be multiples of this."""

_BAND_PAIRS = 4 * TILE_ROWS  # Their seven sums of blocks stay in L2 for every panel.
_STEP_BYTES = 4 * PANEL


class StrassenLinear:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, threads: int, *, gelu: bool = False) -> None:
        (b11, b12), (b21, b22) = weight.view(-1, 2, PANEL, 2, weight.shape[1] // 2).permute(3, 1, 0, 4, 2)
        sums = b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22
        self._panels = torch.stack(sums, 1).contiguous().numpy()  # [pairs of panels, 7, inputs / 2, PANEL]
        self._bias, self._gelu, self._threads = bias.numpy().copy(), gelu, threads
        self._kernel, self._tickets = address_of(Microkernel.FLOAT32), np.zeros(1, np.int64)

    def __call__(self, x: Floats) -> Floats:
        assert len(x) % 2 == 0 and x.shape[1] == 2 * self._panels.shape[2], "rows come in pairs, of the weight's inputs"
        return _multiply(self._kernel, x, self._panels, self._bias, self._gelu, self._tickets, self._threads)


@njit(cache=True, error_model="numpy", inline="always")
def _activate(value: Any, gelu: bool) -> Any:
    """GELU(v) = max(v, 0) - |v| erfc(|v| / sqrt(2)) / 2, with erfc to 1.5e-7 by Abramowitz and Stegun's 7.1.26."""
    if not gelu:
        return value
    size = maximum(value, splat(0) - value)
    t = splat(1) / (splat(1) + size * splat(0.3275911 * 0.5**0.5))
    series = (splat(1.061405429) * t - splat(1.453152027)) * t + splat(1.421413741)
    series = ((series * t - splat(0.284496736)) * t + splat(0.254829592)) * t
    return maximum(value, splat(0)) - splat(0.5) * size * series * exp(splat(-0.5) * size * size)


@njit(cache=True, error_model="numpy")
def _stage(x: Floats, top: int, pairs: int, staged: Floats) -> None:
    """The left operands of the seven products, as [pieces of MAX_DEPTH, 7, _BAND_PAIRS, X_STRIDE]."""
    half, block = x.shape[1] // 2, _BAND_PAIRS * X_STRIDE
    for pair in range(pairs):
        rows = address(x, (top + pair) * 4 * half)
        for k in range(0, half, LANES):
            a11, a12, a21, a22 = load(rows, k), load(rows, half + k), load(rows, 2 * half + k), load(rows, 3 * half + k)
            target = address(staged, k // MAX_DEPTH * 7 * block + pair * X_STRIDE + k % MAX_DEPTH)
            store(target, 0, a11 + a22)
            store(target, block, a21 + a22)
            store(target, 2 * block, a11)
            store(target, 3 * block, a22)
            store(target, 4 * block, a11 + a12)
            store(target, 5 * block, a21 - a11)
            store(target, 6 * block, a12 - a22)


@njit(cache=True, error_model="numpy", fastmath={"contract"})
def _combine(products: Floats, pairs: int, bias: Any, gelu: bool, out: Any, width: int) -> None:
    """Two panels of the result, from `products`, which is [7, _BAND_PAIRS, PANEL]."""
    block = _BAND_PAIRS * PANEL
    for pair in range(pairs):
        for lane in range(0, PANEL, LANES):
            m, at = address(products, pair * PANEL + lane), 2 * pair * width + lane
            m1, m2, m3, m4, m5 = load(m, 0), load(m, block), load(m, 2 * block), load(m, 3 * block), load(m, 4 * block)
            left, right = load(bias, lane), load(bias, PANEL + lane)
            store(out, at, _activate(m1 + m4 - m5 + load(m, 6 * block) + left, gelu))
            store(out, at + PANEL, _activate(m3 + m5 + right, gelu))
            store(out, at + width, _activate(m2 + m4 + left, gelu))
            store(out, at + width + PANEL, _activate(m1 - m2 + m3 + load(m, 5 * block) + right, gelu))


@njit(cache=True, error_model="numpy")
def _multiply_panels(
    kernel: int, x: Floats, panels: Floats, bias: Floats, gelu: bool, out: Floats, tickets: Ints, threads: int
) -> None:
    """One thread's part. A ticket is two panels for one band of rows."""
    count, half, width, all_pairs = len(panels), panels.shape[2], out.shape[1], len(x) // 2
    staged, products = aligned(-(-half // MAX_DEPTH) * 7 * _BAND_PAIRS, X_STRIDE), aligned(7 * _BAND_PAIRS, PANEL)
    total, staged_band, stop = -(-all_pairs // _BAND_PAIRS) * count, -1, 0
    while True:
        # Runs start long, so that few bands are staged twice, and end short, so that the threads finish together.
        run = max(1, min(count, (total - stop) // (2 * threads)))
        first = take_tickets(address(tickets, 0), run)
        if first >= total:
            return
        stop = min(first + run, total)
        for ticket in range(first, stop):
            band, p = ticket // count, ticket % count
            top = band * _BAND_PAIRS
            pairs = min(_BAND_PAIRS, all_pairs - top)
            if band != staged_band:
                _stage(x, top, pairs, staged)
                staged_band = band
            tiles = -(-pairs // TILE_ROWS)
            for m in range(7):
                here, ahead = (p * 7 + m) * half * PANEL, (p * 7 + m + 1) % (count * 7) * half * PANEL
                for k in range(0, half, MAX_DEPTH):
                    depth = min(MAX_DEPTH, half - k)
                    for t in range(tiles):
                        row = pairs * t // tiles
                        operand = address(staged, ((k // MAX_DEPTH * 7 + m) * _BAND_PAIRS + row) * X_STRIDE)
                        tile(
                            kernel, address(products, (m * _BAND_PAIRS + row) * PANEL), PANEL, operand,
                            address(panels, here + k * PANEL), depth, pairs * (t + 1) // tiles - row, k > 0,
                            address(panels, ahead + (k + depth * t // tiles) * PANEL), _STEP_BYTES // tiles,
                        )  # fmt: skip
            result = address(out, 2 * (top * width + p * PANEL))
            _combine(products, pairs, address(bias, 2 * p * PANEL), gelu, result, width)


@njit(cache=True, parallel=True)
def _multiply(kernel: int, x: Floats, panels: Floats, bias: Floats, gelu: bool, tickets: Ints, threads: int) -> Floats:
    out = aligned(len(x), len(bias))
    tickets[0] = 0
    for _ in prange(threads):
        _multiply_panels(kernel, x, panels, bias, gelu, out, tickets, threads)
    return out
