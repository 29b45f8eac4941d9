"""The matrix product under dense layers and expert layers alike. A dense layer is one expert that takes every row."""

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from slackwater.kernels.cpu.operands import Product, dequantize, load_scales, stage_row
from slackwater.kernels.cpu.simd import LANES, address, as_bytes, exp, load, splat, store, take_tickets
from slackwater.kernels.cpu.tile import (
    MAX_DEPTH,
    PANEL,
    TILE_ROWS,
    VALUES_PER_STEP,
    X_STRIDE,
    Microkernel,
    aligned,
    tile,
)
from slackwater.kernels.interface import Floats, Ints

Panels = NDArray[np.uint8]  # [experts, panels, bytes]

_L2_FLOATS = 128 * 1024  # rows are taken in bands of about this size, so that a band stays in L2 for every panel


@njit(cache=True)
def _bands(starts: Ints, rows: int, depth: int) -> Ints:
    """[bands, 3]: each one's expert, first row and height. An expert without rows has none, so it is never read."""
    most, experts = max(TILE_ROWS * 4, _L2_FLOATS // depth), max(len(starts) - 1, 1)
    bands, count = np.empty((experts + rows // most, 3), np.int64), 0
    for expert in range(experts):
        first, height = (starts[expert], starts[expert + 1] - starts[expert]) if len(starts) else (0, rows)
        parts = -(-height // most)
        for part in range(parts):
            top, bottom = height * part // parts, height * (part + 1) // parts
            bands[count, 0], bands[count, 1], bands[count, 2] = expert, first + top, bottom - top
            count += 1
    return bands[:count]


@njit(cache=True, error_model="numpy")
def _multiply_panels(
    x: Floats, sources: Ints, bands: Ints, panels: Panels, how: Ints, out: Floats, tickets: Ints, threads: int
) -> None:
    """One thread's part. A ticket is one panel for one band of rows."""
    product = Product(how[0], how[1], how[2], how[3], how[4], how[5], how[6], how[7], how[8])
    depth, width, count, panel_bytes = x.shape[1], out.shape[1], panels.shape[1], panels.shape[2]
    per_step, value_bytes = VALUES_PER_STEP[product.microkernel], product.scales_at // depth
    scaled_last = product.microkernel == Microkernel.INT8_DOT
    dequantized = aligned(MAX_DEPTH if product.group and not scaled_last else 0, PANEL)
    band_rows = 0
    for band in range(len(bands)):
        band_rows = max(band_rows, bands[band, 2])
    staged, sums = aligned(-(-depth // MAX_DEPTH) * band_rows, X_STRIDE), aligned(band_rows, PANEL)

    # With many bands, a thread takes a run of tickets, so that the threads do not all stage every band.
    total, longest = len(bands) * count, count if len(bands) > 2 * threads else 1
    run = max(1, min(longest, total // (4 * threads)))
    ticket, staged_band = take_tickets(address(tickets, 0), run), -1
    run_end = ticket + run
    while ticket < total:
        band, p = ticket // count, ticket % count
        ticket += 1
        if ticket == run_end:  # The next is taken early, so that its panel can be prefetched.
            run = max(1, min(longest, (total - ticket) // (4 * threads)))
            ticket = take_tickets(address(tickets, 0), run)
            run_end = ticket + run
        top, height = bands[band, 1], bands[band, 2]
        if band != staged_band:
            for r in range(height):
                row = sources[top + r] if len(sources) else top + r
                for k in range(0, depth, MAX_DEPTH):
                    target = address(staged, (k // MAX_DEPTH * band_rows + r) * X_STRIDE)
                    stage_row(address(x, row * depth + k), min(MAX_DEPTH, depth - k), product.microkernel, target)
            staged_band = band

        here, tiles = (bands[band, 0] * count + p) * panel_bytes, -(-height // product.tile_rows)
        ahead = (bands[ticket // count, 0] * count + ticket % count) * panel_bytes if ticket < total else here
        ahead_step = -(-panel_bytes * per_step // (depth * tiles))
        for k in range(0, depth, MAX_DEPTH):
            steps = min(MAX_DEPTH, depth - k) // per_step
            piece = address(panels, here + k * value_bytes)
            if len(dequantized):
                dequantize(address(panels, here), product, k, steps * per_step, address(dequantized, 0))
                piece = as_bytes(address(dequantized, 0))
            for t in range(tiles):
                row = height * t // tiles  # equal tiles: a very short one would wait on its own sums
                rows, operand = height * (t + 1) // tiles - row, (k // MAX_DEPTH * band_rows + row) * X_STRIDE
                tile(
                    product.kernel, address(sums, row * PANEL), PANEL, address(staged, operand), piece, steps, rows,
                    k > 0, address(panels, ahead), ahead_step,
                )  # fmt: skip
                ahead += steps * ahead_step

        low_scale = load_scales(address(panels, here), product, 0) if scaled_last else splat(1)
        high_scale = load_scales(address(panels, here), product, LANES) if scaled_last else splat(1)
        for r in range(height):
            low = load(address(sums, r * PANEL), 0) * low_scale
            high = load(address(sums, r * PANEL), LANES) * high_scale
            result = address(out, (top + r) * width)
            if product.gated:
                store(result, p * LANES, low * high / (splat(1) + exp(splat(0) - low)))
            else:
                store(result, p * PANEL, low)
                store(result, p * PANEL + LANES, high)


@njit(cache=True, parallel=True)
def multiply(x: Floats, sources: Ints, starts: Ints, panels: Panels, how: Ints, tickets: Ints, threads: int) -> Floats:
    """x @ weight.T, or SwiGLU of a gated weight. `how` is a `Product`.

    Row i of the result is made from row `sources[i]` of `x`, or from row i if `sources` is empty. Expert e has the
    result's rows from `starts[e]` to `starts[e + 1]`; a dense layer's `starts` is empty. The threads take tickets for
    the work, so that a slowed core does not hold up the rest.
    """
    rows = len(sources) or len(x)
    out, bands = aligned(rows, panels.shape[1] * (LANES if how[3] else PANEL)), _bands(starts, rows, x.shape[1])
    tickets[0] = 0
    for _ in prange(threads):
        _multiply_panels(x, sources, bands, panels, how, out, tickets, threads)
    return out
