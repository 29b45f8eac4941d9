"""What a model family provides, and what its segments work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.layers.rope import Rope
from slackwater.engine.models.shard import WHOLE, Part, Shard
from slackwater.kernels.interface import AnyWeight, Kernels, Weight

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class ForwardBatch:
    """One step's inputs, and the activations that pass from one segment to the next. Arrays are the kernels' own."""

    kernels: Kernels
    kv_caches: list[Any]
    """One for each layer."""
    token_ids: Any = None
    attention_metadata: Any = None
    sampled: Any = None
    """The indices of the tokens that need logits."""
    image_embeddings: list[tuple[int, Any]] = field(default_factory=list)
    """Each has the index of a token, and embeddings that replace those of the tokens from there on."""

    hidden_states: Any = None
    residual: Any = None
    logits: Any = None
    """[sampled tokens, vocabulary]"""


Segment = Callable[[ForwardBatch], None]
"""A part of a forward pass. A step can be preempted, or cut into CUDA graphs, only between two segments."""


class Collective(Enum):
    """Stands between two segments, where each rank has only a part of a result. With one rank it is skipped."""

    ALL_REDUCE_RESIDUAL = auto()
    ALL_REDUCE_HIDDEN_STATES = auto()
    ALL_REDUCE_SAMPLED = auto()
    """Of hidden states that have only the tokens that are sampled."""
    GATHER_LOGITS = auto()


class Tensors(Protocol):
    """A checkpoint's tensors by name."""

    def __contains__(self, name: str, /) -> bool: ...

    def __getitem__(self, name: str, /) -> Weight: ...


class Weights(Tensors, Protocol):
    """A checkpoint's tensors, and its linear layers by name, in whatever format they have."""

    @property
    def shard(self) -> Shard: ...

    def linears(self, names: Sequence[str]) -> list[AnyWeight]:
        """Layers that are computed as one product, and so must share one format."""

    def stacked_experts(self, name: str, parts: int) -> list[list[AnyWeight]]:
        """A tensor [experts, outputs, inputs], with its outputs cut into equal parts: for each, this rank's experts."""

    def part_of(self, weight: AnyWeight, outputs: Part = WHOLE, inputs: Part = WHOLE) -> AnyWeight: ...

    def dequantized(self, name: str, outputs: Part = WHOLE) -> "Tensor":
        """A small layer's weight, in floats."""


class Model(Protocol):
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        """`config` is what `parse_config` returned."""

    @classmethod
    def parse_config(cls, name: str, raw: dict[str, Any]) -> ModelConfig:
        """Read a `config.json`. Raises `StartupError` for an option that the family cannot run, naming the model."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def rope(self) -> Rope: ...

    def segments(self, needs_logits: bool) -> Sequence[Segment | Collective]:
        """The forward pass. It ends with the output layer and the gathering of its logits.

        When no token is sampled, the list may end as soon as every layer has written its KV cache.
        """
