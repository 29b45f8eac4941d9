"""The CPU kernels behind the common interface. Activations are float32 NumPy arrays throughout."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu import attention, linear, norm
from slackwater.kernels.cpu.simd import LANES
from slackwater.kernels.cpu.tile import CACHE_LINE, PANEL
from slackwater.kernels.interface import Floats, Heads, Ints, Layout, Weight
from slackwater.kernels.weights import row_slices, total_rows

Cache = tuple[Floats, Floats]

_SLAB_BYTES = 256 << 20
_NO_WINDOW = 1 << 40


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: linear.Panels
    outputs: int
    bias: Floats | None = None


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    layout: Layout
    cache_slots: Ints
    cos: Floats
    sin: Floats
    sequences: Ints


class CpuKernels:
    kv_itemsize = 4

    def __init__(self, threads: int) -> None:
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        self._slab = np.empty(0, np.uint8)
        self._tickets = np.zeros(1, np.int64)

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An array on a cache line. It is cut from a large slab, since NumPy asks for huge pages only for those."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(self._slab) < size + CACHE_LINE:
            self._slab = np.empty(max(size + CACHE_LINE, _SLAB_BYTES), np.uint8)
        start = -self._slab.ctypes.data % CACHE_LINE
        array, self._slab = self._slab[start : start + size], self._slab[start + size :]
        return array.view(dtype).reshape(shape)

    def _pack(self, count: int, slices: Iterable[torch.Tensor]) -> linear.Panels:
        """`count` panels, from consecutive slices of a weight's rows. All slices but the last are of whole panels."""
        filled = 0
        for packed in map(linear.pack, slices):
            if not filled:
                panels = self._allocate((count, *packed.shape[1:]), packed.dtype)
            panels[filled : filled + len(packed)] = packed
            filled += len(packed)
        return panels

    def vector(self, values: torch.Tensor) -> Floats:
        return values.float().numpy().copy()

    def matrix(self, weights: Sequence[Weight], biases: Sequence[Weight] = ()) -> Matrix:
        outputs = total_rows(weights)
        panels = self._pack(-(-outputs // PANEL), (rows for _, rows in row_slices(weights, PANEL)))
        return Matrix(panels, outputs, self.vector(torch.cat([bias[:] for bias in biases])) if biases else None)

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        outputs, pairs = gate.shape[0], zip(row_slices([gate], LANES), row_slices([up], LANES), strict=True)
        slices = (linear.interleave(gate_rows, up_rows) for (_, gate_rows), (_, up_rows) in pairs)
        return Matrix(self._pack(-(-outputs // LANES), slices), outputs)

    def kv_cache(self, blocks: int, heads: Heads) -> Cache:
        keys = self._allocate((blocks, heads.kv, BLOCK_TOKENS // PANEL, heads.size, PANEL), np.float32)
        values = self._allocate((blocks, heads.kv, -(-heads.size // PANEL), BLOCK_TOKENS, PANEL), np.float32)
        keys[:] = values[:] = 0  # the page faults come now, not in someone's first token
        return keys, values

    def attention_metadata(self, layout: Layout, cos: Floats, sin: Floats) -> AttentionMetadata:
        return AttentionMetadata(layout, layout.cache_slots(), cos, sin, layout.sequences())

    def embed(self, matrix: Matrix, token_ids: Ints) -> Floats:
        return linear.unpack_rows(matrix.panels, token_ids)

    def add_rms_norm(self, x: Floats | None, residual: Floats, weight: Floats, eps: float) -> Floats:
        return norm.add_rms_norm(x, residual, weight, eps)

    def _multiply(self, x: Floats, matrix: Matrix, *, gated: bool) -> Floats:
        out = linear.multiply(x, matrix.panels, gated, self._tickets, self.threads)
        return out if out.shape[1] == matrix.outputs else np.ascontiguousarray(out[:, : matrix.outputs])

    def linear(self, x: Floats, matrix: Matrix) -> Floats:
        out = self._multiply(x, matrix, gated=False)
        if matrix.bias is not None:
            out += matrix.bias
        return out

    def swiglu(self, x: Floats, gated_matrix: Matrix) -> Floats:
        return self._multiply(x, gated_matrix, gated=True)

    def head_norm(self, qkv: Floats, heads: Heads, q_weight: Floats, k_weight: Floats, eps: float) -> None:
        q_width, k_width = heads.query * heads.size, heads.kv * heads.size
        for part, weight in ((qkv[:, :q_width], q_weight), (qkv[:, q_width : q_width + k_width], k_weight)):
            by_head = np.ascontiguousarray(part).reshape(-1, heads.size)
            part[:] = norm.add_rms_norm(None, by_head, weight, eps).reshape(part.shape)

    def rope_store(self, qkv: Floats, heads: Heads, cache: Cache, metadata: AttentionMetadata) -> None:
        attention.rope_store(qkv, *cache, metadata.cache_slots, metadata.cos, metadata.sin)

    def attention(
        self, qkv: Floats, heads: Heads, cache: Cache, metadata: AttentionMetadata, window: int | None
    ) -> Floats:
        out = np.empty((len(qkv), heads.query * heads.size), np.float32)
        where = metadata.layout.positions, metadata.sequences, metadata.layout.block_tables
        attention.attend(qkv, *cache, *where, window or _NO_WINDOW, out, self._tickets, self.threads)
        return out

    def take(self, x: Floats, rows: Ints) -> Floats:
        return x[rows]

    def to_host(self, x: Floats) -> Floats:
        return x
