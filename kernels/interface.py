"""The operations that a model is written in. Each device implements them on its own array and weight types."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from slackwater.core.models import BLOCK_TOKENS

if TYPE_CHECKING:  # Model families import this file, and workers import them without loading torch.
    import torch
    from torch import Tensor

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

GROUP_MULTIPLE = 16
"""The number of inputs that share a scale is a multiple of this."""
MAX_LATENT_SIZE = 1024
"""The most values that latent attention caches for a token. The CPU's microkernel takes no longer row."""


@dataclass(frozen=True, slots=True)
class Layout:
    """Where the tokens of one step belong. A sequence's tokens are adjacent and its positions consecutive."""

    positions: Ints  # [tokens]
    starts: Ints  # [sequences + 1]: sequence i has tokens starts[i] to starts[i + 1]
    block_tables: Ints  # [sequences, blocks], padded with zeros

    def sequences(self) -> Ints:
        """[tokens]: which sequence each token belongs to."""
        return np.repeat(np.arange(len(self.block_tables)), np.diff(self.starts))

    def cache_slots(self) -> Ints:
        """[tokens]: block * BLOCK_TOKENS + offset, for each token's key and value."""
        slots: Ints = self.block_tables[self.sequences(), self.positions // BLOCK_TOKENS] * BLOCK_TOKENS
        return slots + self.positions % BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class Heads:
    query: int
    kv: int
    size: int
    rotary: int | None = None
    """How many of a head's first values are rotated, if not all."""
    scale: float | None = None
    """What attention's scores are multiplied by, if not 1 / sqrt(size)."""

    @property
    def rotary_size(self) -> int:
        return self.rotary or self.size

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.size**-0.5)


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentHeads(Heads):
    """Latent attention in its absorbed form, which has one KV head: a latent, and then a rotary key.

    So here `rotary` counts a head's last values. The latent alone is the head's value.
    """

    nope: int
    """How many values a query has before its rotary ones, until it is absorbed."""
    value: int
    """The size of a head's output, once it is expanded from a latent."""
    interleaved: bool = True
    """Rotary pairs are adjacent values, and not one from each half."""

    @property
    def rank(self) -> int:
        return self.size - self.rotary_size


class Weight(Protocol):
    """A tensor, or one that is still in its checkpoint and is read a slice at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: slice | tuple[slice, ...], /) -> "Tensor": ...


@dataclass(frozen=True, slots=True)
class WeightFormat:
    dtype: Literal["int4", "int8", "fp8"]
    group: int | None = None
    """How many adjacent inputs share a scale. None gives each output one scale."""
    zero_points: bool = False


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """The weight `(values - zeros) * scales`, however its checkpoint lays it out. Each device packs it again."""

    format: WeightFormat
    values: Weight  # [outputs, inputs]: float8_e4m3fn, or int8. An int4 is an int8 from -8 to 7.
    scales: Weight  # [outputs, groups], in any float type. The last group may be short.
    zeros: Weight | None = None  # [outputs, groups]: int8
    input_order: "Tensor | None" = None
    """If the inputs were sorted by group, the input that each column of `values` belongs to. It may repeat one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


AnyWeight = Weight | QuantizedWeight


@dataclass(frozen=True, slots=True)
class Routing:
    """How a router's logits choose each token's experts, and weight them."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """The chosen experts' weights are made to sum to 1, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only from this many groups: those whose two best scores have the largest sums."""


class Kernels(Protocol):
    """Arrays, weights, caches and metadata are opaque: a model only hands them from one operation to the next."""

    kv_dtype: "torch.dtype"

    def vector(self, values: "Tensor") -> Any:
        """A small tensor, such as a norm's weight, as an array on the device."""

    def matrix(self, weights: Sequence[AnyWeight], biases: Sequence[Weight] = ()) -> Any:
        """[outputs, inputs] weights of one format, stacked into one for `linear`. Each has a bias, or none has."""

    def embedding(self, weight: AnyWeight) -> Any:
        """A matrix for `embed` as well as `linear`."""

    def gated_matrix(self, gate: AnyWeight, up: AnyWeight) -> Any:
        """Two [outputs, inputs] weights of one format, for `swiglu`."""

    def router(self, weight: Weight, bias: "Tensor | None", routing: Routing, local: range | None = None) -> Any:
        """For `route`. `weight` is [experts, hidden]. `bias` counts in choosing the experts, not in weighting them.

        With `local`, the expert matrices hold only those experts, and any other that a token chooses adds nothing.
        """

    def expert_matrices(self, weights: Sequence[AnyWeight]) -> Any:
        """One [outputs, inputs] weight for each expert, for `expert_linear`."""

    def gated_expert_matrices(self, gates: Sequence[AnyWeight], ups: Sequence[AnyWeight]) -> Any:
        """Two [outputs, inputs] weights for each expert, for `expert_swiglu`."""

    def latent_matrices(self, weight: "Tensor", heads: LatentHeads) -> Any:
        """For `latent_attention`. `weight` is [heads * (nope + value), rank]: from a latent to keys and values."""

    def kv_cache(self, blocks: int, heads: Heads) -> Any:
        """One layer's keys and values."""

    def latent_cache(self, blocks: int, heads: LatentHeads) -> Any:
        """One layer's latents and rotary keys."""

    def read_blocks(self, cache: Any, heads: Heads, blocks: list[int]) -> "Tensor":
        """A copy of some blocks of either kind of cache, as [blocks, KV heads, values], for `write_blocks`."""

    def write_blocks(self, cache: Any, heads: Heads, blocks: list[int], values: "Tensor") -> None: ...

    def attention_metadata(self, layout: Layout, cos: Floats, sin: Floats) -> Any:
        """What every layer of one step shares. `cos` and `sin` are [tokens, rotary size / 2]."""

    def embed(self, matrix: Any, token_ids: Any, local: range | None = None) -> Any:
        """With `local`, the matrix holds only those tokens, and any other is embedded as zeros."""

    def add_rms_norm(self, x: Any | None, residual: Any, weight: Any, eps: float) -> Any:
        """Add `x` to `residual` in place, and return the sum normalized."""

    def linear(self, x: Any, matrix: Any) -> Any: ...

    def swiglu(self, x: Any, gated_matrix: Any) -> Any:
        """silu(x @ gate.T) * (x @ up.T)"""

    def route(self, x: Any, router: Any) -> Any:
        """The assignment of tokens to experts, with their weights. It is computed in float32."""

    def expert_swiglu(self, x: Any, gated_matrices: Any, assignment: Any) -> Any:
        """`swiglu` of each token with each of its experts, in rows that only `expert_linear` can read."""

    def expert_linear(self, x: Any, matrices: Any, assignment: Any) -> Any:
        """[tokens, outputs]: each row of `expert_swiglu` times its expert's matrix, summed by the router's weights."""

    def head_norm(self, qkv: Any, heads: Heads, q_weight: Any, k_weight: Any, eps: float) -> None:
        """RMS-normalize each query and key head in place."""

    def rope_store(self, qkv: Any, heads: Heads, cache: Any, metadata: Any) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache."""

    def attention(self, qkv: Any, heads: Heads, cache: Any, metadata: Any, window: int | None) -> Any:
        """Causal attention over each sequence's cached tokens, or the last `window` of them."""

    def latent_store(self, kv: Any, heads: LatentHeads, weight: Any, eps: float, cache: Any, metadata: Any) -> None:
        """`kv` is [tokens, rank + rotary]. Write its latent RMS-normalized, and its key rotated, to the cache."""

    def latent_attention(self, q: Any, heads: LatentHeads, matrices: Any, cache: Any, metadata: Any) -> Any:
        """[tokens, heads * value]: causal attention. `q` is [tokens, heads * (nope + rotary)], not yet rotated."""

    def take(self, x: Any, rows: Ints) -> Any: ...

    def to_host(self, x: Any) -> Floats: ...
