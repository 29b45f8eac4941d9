"""Every operation in plain torch: the definition that tuned kernels are tested against, and a GPU's last resort."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.interface import AnyWeight, Floats, Heads, Ints, LatentHeads, Layout, Routing, Weight
from slackwater.kernels.matrix import Matrix

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0

_QUERY_TOKENS = 256  # with a mask, torch may hold every score at once: heads * tokens * context
_LATENT_QUERIES = 1024  # the same bound, as heads * tokens


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    layout: Layout
    positions: Tensor  # [tokens]
    cache_slots: Tensor  # [tokens]
    block_tables: Tensor  # [sequences, blocks]
    cos: Tensor  # [tokens, 1, rotary size / 2]
    sin: Tensor


@dataclass(frozen=True, slots=True)
class Router:
    weight: Tensor  # [experts, hidden], float32
    bias: Tensor  # [experts], float32
    routing: Routing
    local: range | None = None

    def to_local(self, experts: Tensor) -> Tensor:
        """The experts' numbers among those of this rank, or -1."""
        if self.local is None:
            return experts
        return torch.where((experts >= self.local.start) & (experts < self.local.stop), experts - self.local.start, -1)


@dataclass(frozen=True, slots=True)
class Assignment:
    experts: Tensor  # [tokens, top k]: -1 for an expert that another rank holds
    weights: Tensor  # [tokens, top k], float32


class TorchKernels:
    """Storage and matrix products, which the Triton kernels share."""

    def __init__(self, device: str, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        """`kv_dtype` may be `FP8`. Otherwise the KV cache has the activations' `dtype`."""
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        # An FP8 cache is held as its bits, because older GPUs and some of torch's operations take no FP8 tensor.
        self._stored = torch.int8 if kv_dtype == FP8 else dtype

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype, copy=True)

    def matrix(self, weights: Sequence[AnyWeight], biases: Sequence[Weight] = ()) -> Matrix:
        bias = self.vector(torch.cat([bias[:] for bias in biases])) if biases else None
        return replace(Matrix.stack(weights, self.device, self.dtype), bias=bias)

    def embedding(self, weight: AnyWeight) -> Matrix:
        return self.matrix([weight])

    def gated_matrix(self, gate: AnyWeight, up: AnyWeight) -> Matrix:
        return self.matrix([gate, up])

    def router(self, weight: Weight, bias: Tensor | None, routing: Routing, local: range | None = None) -> Router:
        tensors = weight[:], torch.zeros(weight.shape[0]) if bias is None else bias
        on_device, bias = (each.to(self.device, torch.float32, copy=True) for each in tensors)
        return Router(on_device, bias, routing, local)

    def expert_matrices(self, weights: Sequence[AnyWeight]) -> Matrix:
        return replace(self.matrix(weights), experts=len(weights))

    def gated_expert_matrices(self, gates: Sequence[AnyWeight], ups: Sequence[AnyWeight]) -> Matrix:
        weights = [weight for pair in zip(gates, ups, strict=True) for weight in pair]
        return replace(self.matrix(weights), experts=len(gates))

    def kv_cache(self, blocks: int, heads: Heads) -> Tensor:
        return torch.zeros(2, blocks, BLOCK_TOKENS, heads.kv, heads.size, device=self.device, dtype=self._stored)

    def latent_matrices(self, weight: Tensor, heads: LatentHeads) -> tuple[Tensor, ...]:
        """[heads, nope, rank] for the keys, and [heads, value, rank] for the values."""
        return tuple(self.vector(weight).unflatten(0, (heads.query, -1)).split([heads.nope, heads.value], dim=1))

    def latent_cache(self, blocks: int, heads: LatentHeads) -> Tensor:
        return torch.zeros(blocks, BLOCK_TOKENS, heads.size, device=self.device, dtype=self._stored)

    def to_cache(self, x: Tensor) -> Tensor:
        """Keys or values as the cache holds them. FP8 has a scale of 1, and saturates."""
        return x.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.int8) if self.kv_dtype == FP8 else x

    def read_blocks(self, cache: Tensor, heads: Heads, blocks: list[int]) -> Tensor:
        return _by_block_and_head(cache, heads)[blocks].flatten(2)

    def write_blocks(self, cache: Tensor, heads: Heads, blocks: list[int], values: Tensor) -> None:
        view = _by_block_and_head(cache, heads)
        view[blocks] = values.to(self.device).unflatten(2, view.shape[2:])

    def embed(self, matrix: Matrix, token_ids: Ints | Tensor, local: range | None = None) -> Tensor:
        ids = torch.as_tensor(token_ids, device=self.device)
        if local is None:
            return matrix.rows(ids, self.dtype)
        held = (ids >= local.start) & (ids < local.stop)
        return matrix.rows((ids - local.start) * held, self.dtype) * held[:, None]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.multiply(x)

    def take(self, x: Tensor, rows: Ints | Tensor) -> Tensor:
        return x[torch.as_tensor(rows, device=self.device)]

    def to_host(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()


class ReferenceKernels(TorchKernels):
    def attention_metadata(self, layout: Layout, cos: Floats, sin: Floats) -> AttentionMetadata:
        arrays = (layout.positions, layout.cache_slots(), layout.block_tables, cos[:, None], sin[:, None])
        return AttentionMetadata(layout, *(torch.as_tensor(array, device=self.device) for array in arrays))

    def add_rms_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return _rms_norm(residual, weight, eps)

    def swiglu(self, x: Tensor, gated_matrix: Matrix) -> Tensor:
        return _silu_and_mul(gated_matrix.multiply(x))

    def route(self, x: Tensor, router: Router) -> Assignment:
        how, logits = router.routing, F.linear(x.float(), router.weight)
        scores = logits.sigmoid() if how.scoring == "sigmoid" else logits.softmax(-1)
        keys = (scores + router.bias).unflatten(1, (how.groups, -1))  # [tokens, groups, experts in a group]
        if how.top_groups < how.groups:
            worst = keys.topk(2).values.sum(-1).topk(how.groups - how.top_groups, largest=False).indices
            keys = keys.scatter(1, worst[..., None].expand(-1, -1, keys.shape[2]), -torch.inf)
        experts = keys.flatten(1).topk(how.top_k).indices
        weights = scores.gather(1, experts)
        if how.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return Assignment(router.to_local(experts), weights * how.scale)

    def expert_swiglu(self, x: Tensor, gated_matrices: Matrix, assignment: Assignment) -> Tensor:
        """[tokens * top k, intermediate]"""
        pairs = x.repeat_interleave(assignment.experts.shape[1], dim=0)
        return _silu_and_mul(_multiply_by_expert(pairs, gated_matrices, assignment))

    def expert_linear(self, x: Tensor, matrices: Matrix, assignment: Assignment) -> Tensor:
        pairs = _multiply_by_expert(x, matrices, assignment).unflatten(0, assignment.experts.shape)
        return torch.sum(pairs * assignment.weights[..., None], dim=1).to(x.dtype)

    def head_norm(self, qkv: Tensor, heads: Heads, q_weight: Tensor, k_weight: Tensor, eps: float) -> None:
        q, k, _ = _split(qkv, heads)
        q.copy_(_rms_norm(q, q_weight, eps))
        k.copy_(_rms_norm(k, k_weight, eps))

    def rope_store(self, qkv: Tensor, heads: Heads, cache: Tensor, metadata: AttentionMetadata) -> None:
        q, k, v = _split(qkv, heads)
        q.copy_(_rotate(q, metadata))
        keys, values = cache.flatten(1, 2)  # [slots, kv heads, head size]
        keys[metadata.cache_slots] = self.to_cache(_rotate(k, metadata))
        values[metadata.cache_slots] = self.to_cache(v)

    def attention(
        self, qkv: Tensor, heads: Heads, cache: Tensor, metadata: AttentionMetadata, window: int | None
    ) -> Tensor:
        q = _split(qkv, heads)[0]
        out = torch.empty_like(q)
        for start, stop, blocks, length in _chunks(metadata, _QUERY_TOKENS):
            context = from_cache(cache[:, blocks], q.dtype)
            keys, values = context.flatten(1, 2)[:, None, :length].transpose(2, 3)  # [1, kv, length, size]
            distance = metadata.positions[start:stop, None] - torch.arange(length, device=self.device)
            visible = (distance >= 0) & (distance < (window or length))
            queries = q[None, start:stop].transpose(1, 2)
            attended = F.scaled_dot_product_attention(
                queries, keys, values, visible, scale=heads.softmax_scale, enable_gqa=True
            )
            out[start:stop] = attended[0].transpose(0, 1)
        return out.flatten(1)

    def latent_store(
        self, kv: Tensor, heads: LatentHeads, weight: Tensor, eps: float, cache: Tensor, metadata: AttentionMetadata
    ) -> None:
        key = _rotate_latent(kv[:, None, heads.rank :], heads, metadata)[:, 0]
        latent = _rms_norm(kv[:, : heads.rank], weight, eps)
        cache.flatten(0, 1)[metadata.cache_slots] = self.to_cache(torch.cat([latent, key], dim=1))

    def latent_attention(
        self, q: Tensor, heads: LatentHeads, matrices: tuple[Tensor, ...], cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        q = q.unflatten(1, (heads.query, -1))
        absorbed = torch.einsum("thn,hnr->thr", q[..., : heads.nope], matrices[0])
        queries = torch.cat([absorbed, _rotate_latent(q[..., heads.nope :], heads, metadata)], dim=2)
        out = torch.empty_like(absorbed)
        for start, stop, blocks, length in _chunks(metadata, max(_LATENT_QUERIES // heads.query, 1)):
            keys = from_cache(cache[blocks], torch.float32).flatten(0, 1)[:length]
            future = metadata.positions[start:stop, None, None] < torch.arange(length, device=self.device)
            scores = (queries[start:stop].float() * heads.softmax_scale) @ keys.T  # [tokens, heads, length]
            out[start:stop] = scores.masked_fill_(future, -torch.inf).softmax(2) @ keys[:, : heads.rank]
        return torch.einsum("thr,hvr->thv", out, matrices[1]).flatten(1)


def from_cache(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values from a cache of either format."""
    return (stored.view(FP8) if stored.dtype == torch.int8 else stored).to(dtype)


def _by_block_and_head(cache: Tensor, heads: Heads) -> Tensor:
    """A view that is [blocks, KV heads, ...]."""
    return cache[:, None] if isinstance(heads, LatentHeads) else cache.permute(1, 3, 0, 2, 4)


def _chunks(metadata: AttentionMetadata, tokens: int) -> Iterator[tuple[int, int, Tensor, int]]:
    """Runs of at most `tokens` of one sequence: the start and stop of each, and its context's blocks and length."""
    for table, (first, end) in zip(metadata.block_tables, pairwise(metadata.layout.starts.tolist()), strict=True):
        for start in range(first, end, tokens):
            stop = min(start + tokens, end)
            length = int(metadata.layout.positions[stop - 1]) + 1
            yield start, stop, table[: -(-length // BLOCK_TOKENS)], length


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def _multiply_by_expert(pairs: Tensor, matrices: Matrix, assignment: Assignment) -> Tensor:
    experts, out = assignment.experts.flatten(), pairs.new_zeros(len(pairs), matrices.outputs)
    for expert in experts[experts >= 0].unique().tolist():
        out[experts == expert] = matrices.multiply(pairs[experts == expert], expert)
    return out


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Views of [tokens, heads, head size] for the queries, keys and values."""
    return tuple(qkv.unflatten(1, (-1, heads.size)).split([heads.query, heads.kv, heads.kv], dim=1))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight


def _rotate(x: Tensor, metadata: AttentionMetadata) -> Tensor:
    cos, sin = metadata.cos, metadata.sin
    low, high, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


def _rotate_latent(x: Tensor, heads: LatentHeads, metadata: AttentionMetadata) -> Tensor:
    if not heads.interleaved:
        return _rotate(x, metadata)
    halves = _rotate(torch.cat([x[..., ::2], x[..., 1::2]], dim=-1), metadata)
    return torch.stack(halves.chunk(2, dim=-1), dim=-1).flatten(-2)
