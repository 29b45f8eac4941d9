"""What the engine needs to know of any decoder. A family's config extends this with what its own layers need."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.models.kv_cache_spec import KVCacheSpec
from slackwater.engine.models.quantization.config import Quantization
from slackwater.engine.models.shard import Shard
from slackwater.kernels.interface import Heads, Routing


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    intermediate_size: int
    routing: Routing
    layers: frozenset[int]
    """The layers that have experts. The others have a dense feed-forward network."""
    shared: int = 0
    """How many more experts every token goes through."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig:
    architecture: str
    """The family's key in the registry."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: Heads
    context_length: int
    dtype: str
    matrices: Mapping[str, int]
    """The parameters of each linear layer, by name. All of a layer's experts count under the first one's names."""
    kv_cache: tuple[KVCacheSpec, ...]
    """One for each layer."""
    experts: Experts | None = None
    quantization: Quantization | None = None
    vision_parameters: int = 0
    """Those of the vision encoder in front of the decoder, which are never quantized."""
    shard: Shard = field(default_factory=Shard)

    @property
    def parameters(self) -> int:
        return sum(self.matrices.values()) + self.vision_parameters

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights take once they are loaded."""
        plain, packed = 4 if self.dtype == "float32" else 2, self.quantization
        return self.vision_parameters * plain + round(
            sum(
                count * (packed.bytes_per_parameter if packed and packed.covers(name) else plain)
                for name, count in self.matrices.items()
            )
        )

    def block_bytes(self, itemsize: int) -> int:
        """The size of one KV block over all layers, with `itemsize` bytes for each value."""
        return BLOCK_TOKENS * itemsize * sum(spec.values_per_token for spec in self.kv_cache)
