"""What one layer caches for each token. The size of a KV block, and so the number of blocks, follows from this."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from slackwater.kernels.interface import Heads, Kernels, LatentHeads


class KVCacheSpec(Protocol):
    @property
    def heads(self) -> Heads: ...

    @property
    def values_per_token(self) -> int: ...

    def allocate(self, kernels: Kernels, blocks: int) -> Any:
        """The layer's cache, on the kernels' device."""

    def with_heads(self, heads: Heads) -> "KVCacheSpec": ...


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """A key and a value for each KV head."""

    heads: Heads
    sliding_window: int | None = None

    @property
    def values_per_token(self) -> int:
        return 2 * self.heads.kv * self.heads.size

    def allocate(self, kernels: Kernels, blocks: int) -> Any:
        return kernels.kv_cache(blocks, self.heads)

    def with_heads(self, heads: Heads) -> "AttentionSpec":
        return replace(self, heads=heads)


@dataclass(frozen=True, slots=True)
class MLAAttentionSpec(AttentionSpec):
    """One latent and one rotary key, which all heads share."""

    heads: LatentHeads

    @property
    def values_per_token(self) -> int:
        return self.heads.size

    def allocate(self, kernels: Kernels, blocks: int) -> Any:
        return kernels.latent_cache(blocks, self.heads)
