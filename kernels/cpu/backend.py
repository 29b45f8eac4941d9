"""The CPU kernels behind the common interface. Activations are float32 NumPy arrays throughout."""

import math
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu import attention, linear, norm
from slackwater.kernels.cpu.tile import CACHE_LINE, PANEL
from slackwater.kernels.interface import Floats, Heads, Ints, Layout

Cache = tuple[Floats, Floats]

_SLAB_BYTES = 256 << 20
_NO_WINDOW = 1 << 40


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: linear.Panels
    outputs: int
    bias: Floats | None = None


@dataclass(frozen=True, slots=True)
class Step:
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
        """Aligned. Cutting from large slabs gets huge pages, which NumPy asks for only on big arrays."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(self._slab) < size + CACHE_LINE:
            self._slab = np.empty(max(size + CACHE_LINE, _SLAB_BYTES), np.uint8)
        start = -self._slab.ctypes.data % CACHE_LINE
        array, self._slab = self._slab[start : start + size], self._slab[start + size :]
        return array.view(dtype).reshape(shape)

    def _pack(self, weight: torch.Tensor) -> linear.Panels:
        packed = linear.pack(weight)
        panels = self._allocate(packed.shape, packed.dtype)
        panels[:] = packed
        return panels

    def vector(self, weight: torch.Tensor) -> Floats:
        return weight.float().numpy().copy()

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        return Matrix(self._pack(weight), len(weight), None if bias is None else self.vector(bias))

    def gated_matrix(self, gate: torch.Tensor, up: torch.Tensor) -> Matrix:
        return Matrix(self._pack(linear.interleave(gate, up)), len(gate))

    def kv_cache(self, blocks: int, heads: Heads) -> Cache:
        keys = self._allocate((blocks, heads.kv, BLOCK_TOKENS // PANEL, heads.size, PANEL), np.float32)
        values = self._allocate((blocks, heads.kv, -(-heads.size // PANEL), BLOCK_TOKENS, PANEL), np.float32)
        keys[:] = values[:] = 0  # the page faults come now, not in someone's first token
        return keys, values

    def step(self, layout: Layout, cos: Floats, sin: Floats) -> Step:
        return Step(layout, layout.cache_slots(), cos, sin, layout.sequences())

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

    def rope_store(self, qkv: Floats, heads: Heads, cache: Cache, step: Step) -> None:
        attention.rope_store(qkv, *cache, step.cache_slots, step.cos, step.sin)

    def attention(self, qkv: Floats, heads: Heads, cache: Cache, step: Step, window: int | None) -> Floats:
        out = np.empty((len(qkv), heads.query * heads.size), np.float32)
        where = step.layout.positions, step.sequences, step.layout.block_tables
        attention.attend(qkv, *cache, *where, window or _NO_WINDOW, out, self._tickets, self.threads)
        return out

    def take(self, x: Floats, rows: Ints) -> Floats:
        return x[rows]

    def to_host(self, x: Floats) -> Floats:
        return x
