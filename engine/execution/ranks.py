"""What a model runner needs from the ranks that share its model. `distributed/` has the version for several."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from torch import Tensor

from slackwater.core.models import Device
from slackwater.engine.execution.devices import free_bytes
from slackwater.engine.execution.forward_pass import BoundSegment
from slackwater.engine.execution.step_input import ModelInput
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.interface import Collective, ForwardBatch, Segment


class Ranks:
    """A single rank, which has nobody to wait for."""

    rank = 0
    labels: tuple[str, ...] = ()
    """Of each rank's device, if there are several."""

    def own_part(self, config: ModelConfig) -> ModelConfig:
        return config

    def smallest(self, value: int) -> int:
        """Of the values that the ranks give. Every rank must call this."""
        return value

    def all_or_none(self) -> AbstractContextManager[None]:
        """A block that every rank runs. If it raises an error on one, it raises `MemoryError` on the others."""
        return nullcontext()

    def bind(
        self, segments: Sequence[Segment | Collective], batch: ForwardBatch, tokens: int, sampled: int
    ) -> list[BoundSegment]:
        """A model's segments for one step, of `tokens` tokens."""
        return self.bind_for_capture(segments, batch)

    def bind_for_capture(self, segments: Sequence[Segment | Collective], batch: ForwardBatch) -> list[BoundSegment]:
        """Like `bind`, but nothing waits on the host, so a CUDA graph can hold them."""
        return [partial(segment, batch) for segment in segments if not isinstance(segment, Collective)]

    def lead(self, inputs: ModelInput, batch: ForwardBatch, segments: list[BoundSegment]) -> list[BoundSegment]:
        """The same segments, each of which also makes the other ranks run theirs."""
        return segments

    def gather_blocks(self, blocks: list[int], read_own: Callable[[list[int]], Tensor]) -> Tensor:
        """KV blocks with every rank's heads."""
        return read_own(blocks)

    def scatter_blocks(self, blocks: list[int], values: Tensor, write_own: Callable[[list[int], Tensor], None]) -> None:
        """Have each rank write its heads of the KV blocks."""
        write_own(blocks, values)

    def free_bytes(self, device: Device) -> int:
        """On the device that has the least."""
        return free_bytes(device)
