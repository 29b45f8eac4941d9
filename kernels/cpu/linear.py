"""Linear layers over weights packed into panels, kept in the checkpoint's own precision and multiplied in float32."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy.typing import NDArray

from slackwater.kernels.cpu.simd import LANES, address, exp, load, splat, store, take_ticket
from slackwater.kernels.cpu.tile import MAX_DEPTH, PANEL, TILE_ROWS, X_STRIDE, aligned, tile
from slackwater.kernels.interface import Floats, Ints

Panels = NDArray[Any]  # [panels, inputs, one row of a panel]

_L2_FLOATS = 128 * 1024  # rows are taken in bands of about this size, so that a band stays in L2 for every panel


def pack(weight: torch.Tensor) -> Panels:
    """Rearrange [outputs, inputs] into panels, padding the outputs with zeros. Nothing is rounded."""
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % PANEL))
    if weight.dtype == torch.bfloat16:
        pairs = padded.unflatten(0, (-1, 2, LANES)).permute(0, 3, 2, 1).contiguous()
        return pairs.flatten(2).view(torch.int32).numpy().view(np.uint32)
    panels = padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
    return panels.numpy().view(np.uint16) if weight.dtype == torch.float16 else panels.float().numpy()


def interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Order two weights so that each panel holds LANES gate outputs and then the matching up outputs."""
    halves = [torch.nn.functional.pad(w, (0, 0, 0, -len(w) % LANES)).unflatten(0, (-1, LANES)) for w in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)


def unpack_rows(panels: Panels, rows: Ints) -> Floats:
    """Rows of the original weight. Reading embeddings this way lets a tied output layer share their memory."""
    panel, column = np.divmod(rows, PANEL)
    if panels.dtype == np.uint32:
        shift = (column // LANES * 16).astype(np.uint32)[:, None]
        return np.ascontiguousarray(panels[panel, :, column % LANES] >> shift << 16).view(np.float32)
    stored = panels.view(np.float16) if panels.dtype == np.uint16 else panels
    return np.ascontiguousarray(stored[panel, :, column], dtype=np.float32)


@njit(cache=True)
def _stage_band(x: Floats, first: int, rows: int, staged: Floats) -> None:
    """Copy rows of x to where `tile` reads them: [pieces of the depth, rows, X_STRIDE]."""
    for piece in range(len(staged)):
        for r in range(rows):
            source = address(x, (first + r) * x.shape[1] + piece * MAX_DEPTH)
            target = address(staged, (piece * staged.shape[1] + r) * X_STRIDE)
            for k in range(min(MAX_DEPTH, x.shape[1] - piece * MAX_DEPTH)):
                target[k] = source[k]


@njit(cache=True)
def _multiply_panels(x: Floats, panels: Panels, out: Floats, gated: bool, tickets: Ints) -> None:
    """One thread's part. A ticket is one panel for one band of rows."""
    rows, depth = x.shape
    width, row_size = out.shape[1], panels.shape[2]
    bands = -(-rows // max(TILE_ROWS * 4, _L2_FLOATS // depth))
    pieces, band_rows = -(-depth // MAX_DEPTH), -(-rows // bands)
    staged = aligned(pieces * band_rows, X_STRIDE).reshape(pieces, band_rows, X_STRIDE)
    scratch = aligned(TILE_ROWS, PANEL)
    staged_band, ticket = -1, take_ticket(address(tickets, 0))
    while ticket < bands * len(panels):
        band, p = ticket // len(panels), ticket % len(panels)
        ticket = take_ticket(address(tickets, 0))  # taken early, so that its panel can be prefetched
        top = rows * band // bands
        height = rows * (band + 1) // bands - top
        if band != staged_band:
            _stage_band(x, top, height, staged)
            staged_band = band
        tiles = -(-height // TILE_ROWS)
        ahead_step = -(-panels.strides[1] // tiles)
        for t in range(tiles):
            row = height * t // tiles  # equal tiles: a very short one would wait on its own sums
            count = height * (t + 1) // tiles - row
            target = address(scratch, 0) if gated else address(out, (top + row) * width + p * PANEL)
            for k in range(0, depth, MAX_DEPTH):
                operand = address(staged, (k // MAX_DEPTH * staged.shape[1] + row) * X_STRIDE)
                panel = address(panels, (p * depth + k) * row_size)
                ahead = address(panels, (ticket % len(panels) * depth + (depth * t + k) // tiles) * row_size)
                length = min(MAX_DEPTH, depth - k)
                tile(target, PANEL if gated else width, operand, panel, length, count, k > 0, ahead, ahead_step)
            if gated:
                for r in range(count):
                    gate, up = load(target, r * PANEL), load(target, r * PANEL + LANES)
                    value = gate * up / (splat(1) + exp(splat(0) - gate))
                    store(address(out, (top + row + r) * width), p * LANES, value)


@njit(cache=True, parallel=True)
def multiply(x: Floats, panels: Panels, gated: bool, tickets: Ints, threads: int) -> Floats:
    """x @ weight.T, or SwiGLU of an interleaved weight. Tickets keep a slowed core from holding up the rest."""
    out = aligned(len(x), len(panels) * (LANES if gated else PANEL))
    tickets[0] = 0
    for _ in prange(threads):
        _multiply_panels(x, panels, out, gated, tickets)
    return out
