"""A step as a list of segments. Preemption, CUDA graphs and collectives can cut it only between two of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from slackwater.engine.execution.executor import Result

BoundSegment = Callable[[], None]
"""A segment together with the step that it works on."""


@dataclass(frozen=True, slots=True)
class ForwardPass(Generic[Result]):
    """What a model runner makes of a step: segments to call in order, and then a way to read the result."""

    segments: list[BoundSegment]
    result: Callable[[], Result]
    overwritten: Callable[[], bool] = lambda: False
    """Whether another step has used this one's buffers since its last segment, so that it has to start again."""


def fuse(*segments: BoundSegment) -> BoundSegment:
    """One segment that runs all of these, with no place to preempt between them."""

    def fused() -> None:
        for segment in segments:
            segment()

    return fused
