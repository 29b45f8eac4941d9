"""Every operation in plain torch: the definition that tuned kernels are tested against, and a GPU's last resort."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.interface import Floats, Heads, Ints, Layout, Weight
from slackwater.kernels.weights import row_slices, total_rows

Matrix = tuple[Tensor, Tensor | None]

_QUERY_TOKENS = 256  # with a mask, torch may hold every score at once: heads * tokens * context


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    layout: Layout
    positions: Tensor  # [tokens]
    cache_slots: Tensor  # [tokens]
    block_tables: Tensor  # [sequences, blocks]
    cos: Tensor  # [tokens, 1, head size / 2]
    sin: Tensor


class TorchKernels:
    """Storage and matrix products, which the Triton kernels share."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_itemsize = dtype.itemsize

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype, copy=True)

    def matrix(self, weights: Sequence[Weight], biases: Sequence[Weight] = ()) -> Matrix:
        stacked = torch.empty(total_rows(weights), weights[0].shape[1], device=self.device, dtype=self.dtype)
        for start, rows in row_slices(weights):
            stacked[start : start + len(rows)] = rows
        return stacked, self.vector(torch.cat([bias[:] for bias in biases])) if biases else None

    def gated_matrix(self, gate: Weight, up: Weight) -> Tensor:
        return self.matrix([gate, up])[0]

    def kv_cache(self, blocks: int, heads: Heads) -> Tensor:
        return torch.zeros(2, blocks, BLOCK_TOKENS, heads.kv, heads.size, device=self.device, dtype=self.dtype)

    def embed(self, matrix: Matrix, token_ids: Ints | Tensor) -> Tensor:
        return self.take(matrix[0], token_ids)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, *matrix)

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

    def swiglu(self, x: Tensor, gated_matrix: Tensor) -> Tensor:
        gate, up = F.linear(x, gated_matrix).chunk(2, dim=-1)
        return F.silu(gate) * up

    def head_norm(self, qkv: Tensor, heads: Heads, q_weight: Tensor, k_weight: Tensor, eps: float) -> None:
        q, k, _ = _split(qkv, heads)
        q.copy_(_rms_norm(q, q_weight, eps))
        k.copy_(_rms_norm(k, k_weight, eps))

    def rope_store(self, qkv: Tensor, heads: Heads, cache: Tensor, metadata: AttentionMetadata) -> None:
        q, k, v = _split(qkv, heads)
        q.copy_(_rotate(q, metadata))
        keys, values = cache.flatten(1, 2)  # [slots, kv heads, head size]
        keys[metadata.cache_slots] = _rotate(k, metadata)
        values[metadata.cache_slots] = v

    def attention(
        self, qkv: Tensor, heads: Heads, cache: Tensor, metadata: AttentionMetadata, window: int | None
    ) -> Tensor:
        q = _split(qkv, heads)[0]
        out = torch.empty_like(q)
        spans = [
            (table, start, min(start + _QUERY_TOKENS, stop))
            for table, (first, stop) in zip(
                metadata.block_tables, pairwise(metadata.layout.starts.tolist()), strict=True
            )
            for start in range(first, stop, _QUERY_TOKENS)
        ]
        for table, start, stop in spans:
            length = int(metadata.layout.positions[stop - 1]) + 1
            blocks = table[: -(-length // BLOCK_TOKENS)]
            keys, values = cache[:, blocks].flatten(1, 2)[:, None, :length].transpose(2, 3)  # [1, kv, length, size]
            distance = metadata.positions[start:stop, None] - torch.arange(length, device=self.device)
            visible = (distance >= 0) & (distance < (window or length))
            queries = q[None, start:stop].transpose(1, 2)
            attended = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
            out[start:stop] = attended[0].transpose(0, 1)
        return out.flatten(1)


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Views of [tokens, heads, head size] for the queries, keys and values."""
    return tuple(qkv.unflatten(1, (-1, heads.size)).split([heads.query, heads.kv, heads.kv], dim=1))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight


def _rotate(x: Tensor, metadata: AttentionMetadata) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * metadata.cos - high * metadata.sin, high * metadata.cos + low * metadata.sin], dim=-1).to(
        x.dtype
    )
