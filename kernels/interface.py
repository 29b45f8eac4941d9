"""The operations that a model is written in. Each device implements them on its own array and weight types."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from slackwater.core.models import BLOCK_TOKENS

if TYPE_CHECKING:  # Model families import this file, and workers import them without loading torch.
    from torch import Tensor

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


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


class Weight(Protocol):
    """A tensor, or one that is still in its checkpoint and is read a slice at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: slice, /) -> "Tensor": ...


class Kernels(Protocol):
    """Arrays, weights, caches and metadata are opaque: a model only hands them from one operation to the next."""

    kv_itemsize: int

    def vector(self, values: "Tensor") -> Any:
        """A small tensor, such as a norm's weight, as an array on the device."""

    def matrix(self, weights: Sequence[Weight], biases: Sequence[Weight] = ()) -> Any:
        """[outputs, inputs] weights stacked into one, for `linear` and `embed`. Each has a bias, or none has."""

    def gated_matrix(self, gate: Weight, up: Weight) -> Any:
        """Two [outputs, inputs] weights, for `swiglu`."""

    def kv_cache(self, blocks: int, heads: Heads) -> Any:
        """One layer's keys and values."""

    def attention_metadata(self, layout: Layout, cos: Floats, sin: Floats) -> Any:
        """What every layer of one step shares. `cos` and `sin` are [tokens, head size / 2]."""

    def embed(self, matrix: Any, token_ids: Any) -> Any: ...

    def add_rms_norm(self, x: Any | None, residual: Any, weight: Any, eps: float) -> Any:
        """Add `x` to `residual` in place, and return the sum normalized."""

    def linear(self, x: Any, matrix: Any) -> Any: ...

    def swiglu(self, x: Any, gated_matrix: Any) -> Any:
        """silu(x @ gate.T) * (x @ up.T)"""

    def head_norm(self, qkv: Any, heads: Heads, q_weight: Any, k_weight: Any, eps: float) -> None:
        """RMS-normalize each query and key head in place."""

    def rope_store(self, qkv: Any, heads: Heads, cache: Any, metadata: Any) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache."""

    def attention(self, qkv: Any, heads: Heads, cache: Any, metadata: Any, window: int | None) -> Any:
        """Causal attention over each sequence's cached tokens, or the last `window` of them."""

    def take(self, x: Any, rows: Ints) -> Any: ...

    def to_host(self, x: Any) -> Floats: ...
