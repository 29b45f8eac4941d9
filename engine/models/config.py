"""What the engine needs to know of any decoder. A family's config extends this with what its own layers need."""

from dataclasses import dataclass

from slackwater.core.errors import StartupError
from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.models.kv_cache_spec import KVCacheSpec
from slackwater.kernels.interface import Heads


@dataclass(frozen=True, slots=True)
class ModelConfig:
    architecture: str
    """The family's key in the registry."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: Heads
    context_length: int
    dtype: str
    parameters: int
    kv_cache: tuple[KVCacheSpec, ...]
    """One for each layer."""

    @property
    def weight_bytes(self) -> int:
        return self.parameters * (4 if self.dtype == "float32" else 2)

    def block_bytes(self, itemsize: int) -> int:
        """The size of one KV block over all layers, with `itemsize` bytes for each value."""
        return BLOCK_TOKENS * itemsize * sum(spec.values_per_token for spec in self.kv_cache)


def unsupported(name: str, what: str, instead: str) -> StartupError:
    return StartupError(f"The model {name} {what}, which Slackwater cannot run: {instead}.")
