"""The CPU kernels behind the common interface. Activations are float32 NumPy arrays throughout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu import attention, experts, latent, norm
from slackwater.kernels.cpu import blocks as kv_blocks
from slackwater.kernels.cpu.matrix import NO_INTS, Choice, PackedMatrix
from slackwater.kernels.cpu.onednn import OneDnnMatrix
from slackwater.kernels.cpu.panels import PanelFormat, Storage
from slackwater.kernels.cpu.selection import Operands
from slackwater.kernels.cpu.tile import CACHE_LINE, PANEL, Microkernel, address_of
from slackwater.kernels.interface import AnyWeight, Floats, Heads, Ints, LatentHeads, Layout, Routing, Weight

Cache = tuple[Floats, Floats]

_SLAB_BYTES = 256 << 20
_NO_WINDOW = 1 << 40


@dataclass(frozen=True, slots=True)
class Matrix:
    multiply: Callable[[Floats], Floats]
    bias: Floats | None = None


@dataclass(frozen=True, slots=True)
class Router:
    matrix: PackedMatrix
    bias: Floats
    routing: Routing
    local: range | None


class Assignment(NamedTuple):
    """What `experts.route` returns."""

    sources: Ints
    starts: Ints
    places: Ints
    weights: Floats

    def only(self, local: range) -> "Assignment":
        """Without the pairs of other experts, whose places become -1."""
        starts = self.starts[local.start : local.stop + 1]
        first, stop = starts[0], starts[-1]
        places = np.where((self.places >= first) & (self.places < stop), self.places - first, -1)
        return Assignment(self.sources[first:stop], starts - first, places, self.weights)


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    layout: Layout
    cache_slots: Ints
    cos: Floats
    sin: Floats
    sequences: Ints


class CpuKernels:
    kv_dtype = torch.float32

    def __init__(self, threads: int, choose: Callable[[Operands, int], Choice] | None = None) -> None:
        """Without `choose`, every product is in float32."""
        self._choose, self._float32_tile = choose, address_of(Microkernel.FLOAT32)
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        self._slab = np.empty(0, np.uint8)
        self._tickets = np.zeros(1, np.int64)

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """An array on a cache line. It is cut from a large slab, since NumPy asks for huge pages only for those."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(self._slab) < size + CACHE_LINE:
            self._slab = np.empty(max(size + CACHE_LINE, _SLAB_BYTES), np.uint8)
        start = -self._slab.ctypes.data % CACHE_LINE
        array, self._slab = self._slab[start : start + size], self._slab[start + size :]
        return array.view(dtype).reshape(shape)

    def _choice(self, weights: Sequence[AnyWeight]) -> Choice:
        form = PanelFormat.of(weights)
        if self._choose is None or form.storage in (Storage.FLOAT32, Storage.FLOAT16):
            return Choice()
        if form.is_per_channel_int8:
            return self._choose("int8", self.threads)
        choice = self._choose("bfloat16", self.threads)
        return replace(choice, onednn=False) if form.group else choice  # oneDNN would need the weights unpacked.

    def _pack(self, weights: Sequence[Sequence[AnyWeight]], *, gated: bool = False) -> PackedMatrix:
        return PackedMatrix(weights, self._choice(weights[0]), self._allocate, self.threads, gated=gated)

    def _dense(self, weights: Sequence[AnyWeight], *, gated: bool = False) -> Callable[[Floats], Floats]:
        if self._choice(weights).onednn:
            return OneDnnMatrix(weights, gated=gated)
        return self._pack([weights], gated=gated)

    def vector(self, values: torch.Tensor) -> Floats:
        return values.float().numpy().copy()

    def matrix(self, weights: Sequence[AnyWeight], biases: Sequence[Weight] = ()) -> Matrix:
        return Matrix(self._dense(weights), self.vector(torch.cat([bias[:] for bias in biases])) if biases else None)

    def embedding(self, weight: AnyWeight) -> Matrix:
        return Matrix(self._pack([[weight]]))

    def gated_matrix(self, gate: AnyWeight, up: AnyWeight) -> Matrix:
        return Matrix(self._dense([gate, up], gated=True))

    def router(self, weight: Weight, bias: torch.Tensor | None, routing: Routing, local: range | None = None) -> Router:
        matrix = PackedMatrix([[weight]], Choice(), self._allocate, self.threads)
        return Router(matrix, self.vector(torch.zeros(weight.shape[0]) if bias is None else bias), routing, local)

    def expert_matrices(self, weights: Sequence[AnyWeight]) -> PackedMatrix:
        return self._pack([[weight] for weight in weights])

    def gated_expert_matrices(self, gates: Sequence[AnyWeight], ups: Sequence[AnyWeight]) -> PackedMatrix:
        return self._pack(list(zip(gates, ups, strict=True)), gated=True)

    def kv_cache(self, blocks: int, heads: Heads) -> Cache:
        keys = self._allocate((blocks, heads.kv, BLOCK_TOKENS // PANEL, heads.size, PANEL), np.float32)
        values = self._allocate((blocks, heads.kv, -(-heads.size // PANEL), BLOCK_TOKENS, PANEL), np.float32)
        keys[:] = values[:] = 0  # the page faults come now, not in someone's first token
        return keys, values

    def latent_matrices(self, weight: torch.Tensor, heads: LatentHeads) -> latent.LatentMatrices:
        keys, values = weight.unflatten(0, (heads.query, -1)).split([heads.nope, heads.value], dim=1)
        return latent.LatentMatrices(self.expert_matrices(list(keys.mT)), self.expert_matrices(list(values)))

    def latent_cache(self, blocks: int, heads: LatentHeads) -> Floats:
        cache = self._allocate((blocks, -(-heads.size // PANEL), BLOCK_TOKENS, PANEL), np.float32)
        cache[:] = 0
        return cache

    def read_blocks(self, cache: Any, heads: Heads, blocks: list[int]) -> torch.Tensor:
        if isinstance(heads, LatentHeads):
            return kv_blocks.read_latent(cache, heads.size, blocks)
        return kv_blocks.read(cache[0], cache[1], heads.size, blocks)

    def write_blocks(self, cache: Any, heads: Heads, blocks: list[int], values: torch.Tensor) -> None:
        if isinstance(heads, LatentHeads):
            return kv_blocks.write_latent(cache, heads.size, blocks, values)
        kv_blocks.write(cache[0], cache[1], heads.size, blocks, values)

    def attention_metadata(self, layout: Layout, cos: Floats, sin: Floats) -> AttentionMetadata:
        return AttentionMetadata(layout, layout.cache_slots(), cos, sin, layout.sequences())

    def embed(self, matrix: Matrix, token_ids: Ints, local: range | None = None) -> Floats:
        assert isinstance(matrix.multiply, PackedMatrix), "only `embedding` makes a matrix for this"
        if local is None:
            return matrix.multiply.rows(token_ids)
        held = (token_ids >= local.start) & (token_ids < local.stop)
        embedded = matrix.multiply.rows((token_ids - local.start) * held)
        embedded[~held] = 0
        return embedded

    def add_rms_norm(self, x: Floats | None, residual: Floats, weight: Floats, eps: float) -> Floats:
        return norm.add_rms_norm(x, residual, weight, eps)

    def linear(self, x: Floats, matrix: Matrix) -> Floats:
        out = matrix.multiply(x)
        if matrix.bias is not None:
            out += matrix.bias
        return out

    def swiglu(self, x: Floats, gated_matrix: Matrix) -> Floats:
        return gated_matrix.multiply(x)

    def route(self, x: Floats, router: Router) -> Assignment:
        how = router.routing
        rules = how.top_k, how.scoring == "sigmoid", how.renormalize, float(how.scale), how.groups, how.top_groups
        assignment = Assignment(*experts.route(router.matrix(x), router.bias, *rules))
        return assignment if router.local is None else assignment.only(router.local)

    def expert_swiglu(self, x: Floats, gated_matrices: PackedMatrix, assignment: Assignment) -> Floats:
        return gated_matrices(x, assignment.sources, assignment.starts)

    def expert_linear(self, x: Floats, matrices: PackedMatrix, assignment: Assignment) -> Floats:
        return experts.combine(matrices(x, NO_INTS, assignment.starts), assignment.places, assignment.weights)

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
        attention.attend(
            self._float32_tile,
            qkv,
            *cache,
            *where,
            window or _NO_WINDOW,
            heads.softmax_scale,
            out,
            self._tickets,
            self.threads,
        )
        return out

    def latent_store(
        self, kv: Floats, heads: LatentHeads, weight: Floats, eps: float, cache: Floats, metadata: AttentionMetadata
    ) -> None:
        latent.latent_store(kv, heads, weight, eps, cache, metadata.cache_slots, metadata.cos, metadata.sin)

    def latent_attention(
        self, q: Floats, heads: LatentHeads, matrices: latent.LatentMatrices, cache: Floats, metadata: AttentionMetadata
    ) -> Floats:
        where = metadata.layout, metadata.cos, metadata.sin
        return latent.latent_attention(self._float32_tile, q, heads, matrices, cache, *where, self.threads)

    def take(self, x: Floats, rows: Ints) -> Floats:
        return x[rows]

    def to_host(self, x: Floats) -> Floats:
        return x
