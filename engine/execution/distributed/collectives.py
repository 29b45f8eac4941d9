"""Runs a rank's segments of a step with the collectives between them, so that no rank is left waiting in one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from slackwater.engine.execution.forward_pass import BoundSegment
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.interface import Collective, ForwardBatch, Segment
from slackwater.engine.models.shard import Part

_LONG_STEP_TOKENS = 48  # In a shorter step, telling the other ranks of each further segment costs more than it saves.


class DeviceGroup(Protocol):
    def all_reduce(self, x: Tensor) -> None: ...

    def gather(self, parts: Tensor) -> None: ...


class Collectives:
    """Each segment that it makes ends with a collective. Only a long step is also cut between two of them."""

    def __init__(self, group: DeviceGroup, config: ModelConfig, spare: Tensor, on_any_rank: Callable[[bool], bool]):
        """`spare` is [the most tokens in a step, hidden]. `on_any_rank` is a collective on the host."""
        self._group, self._spare, self._on_any_rank = group, spare, on_any_rank
        self._rank, ranks = config.shard.rank, config.shard.ranks
        self._vocabularies = [len(Part(rank, ranks).within(config.vocab_size)) for rank in range(ranks)]

    def bind_for_capture(self, segments: Sequence[Segment | Collective], batch: ForwardBatch) -> list[BoundSegment]:
        def run(local: list[Segment], collective: Collective | None) -> None:
            self._compute(local, collective, batch)
            self._communicate(collective, batch)

        return [partial(run, *each) for each in _cut(segments)]

    def bind(
        self, segments: Sequence[Segment | Collective], batch: ForwardBatch, tokens: int, sampled: int
    ) -> list[BoundSegment]:
        """A rank that fails, as by running out of memory, goes on through the all-reduces with zeros.

        The last segment then raises an error on every rank: its own on that one, and `MemoryError` on the others.
        """
        errors: list[Exception] = []

        def compute(local: list[Segment], collective: Collective | None) -> None:
            try:
                if not errors:
                    self._compute(local, collective, batch)
            except Exception as error:
                # The traceback of a failed allocation would keep the step's activations alive.
                errors.append(MemoryError() if isinstance(error, MemoryError | torch.OutOfMemoryError) else error)
                batch.hidden_states = batch.residual = None

        def run(local: list[Segment], collective: Collective | None) -> None:
            compute(local, collective)
            if errors and collective:
                rows = sampled if collective is Collective.ALL_REDUCE_SAMPLED else tokens
                self._group.all_reduce(self._spare[:rows].zero_())
            elif not errors:
                self._communicate(collective, batch)

        def run_last(local: list[Segment], collective: Collective | None) -> None:
            compute(local, collective)
            if self._on_any_rank(bool(errors)):
                raise errors[0] if errors else MemoryError()
            self._communicate(collective, batch)

        *others, last = _cut(segments, every_segment=tokens >= _LONG_STEP_TOKENS)
        return [*(partial(run, *each) for each in others), partial(run_last, *last)]

    def _compute(self, local: list[Segment], collective: Collective | None, batch: ForwardBatch) -> None:
        """This also allocates all that the collective needs."""
        for segment in local:
            segment(batch)
        if collective is Collective.GATHER_LOGITS:
            own = torch.as_tensor(batch.logits)  # The hidden states are done with, so they hold every rank's logits.
            batch.hidden_states = own.new_empty(len(self._vocabularies), len(own), max(self._vocabularies))
            batch.hidden_states[self._rank, :, : own.shape[1]] = own

    def _communicate(self, collective: Collective | None, batch: ForwardBatch) -> None:
        if collective is Collective.GATHER_LOGITS:
            self._group.gather(parts := batch.hidden_states)
            if self._rank == 0:
                logits = torch.cat([part[:, :size] for part, size in zip(parts, self._vocabularies, strict=True)], 1)
                batch.logits = logits if isinstance(batch.logits, Tensor) else logits.numpy()
        elif collective is not None:
            partial_sums = batch.residual if collective is Collective.ALL_REDUCE_RESIDUAL else batch.hidden_states
            self._group.all_reduce(torch.as_tensor(partial_sums))


def _cut(
    segments: Sequence[Segment | Collective], *, every_segment: bool = False
) -> list[tuple[list[Segment], Collective | None]]:
    """Each collective with the segments before it, and then any that follow the last."""
    runs: list[tuple[list[Segment], Collective | None]] = []
    local: list[Segment] = []
    for segment in segments:
        if isinstance(segment, Collective):
            runs.append((local, segment))
            local = []
        elif local and every_segment:
            runs.append((local, None))
            local = [segment]
        else:
            local.append(segment)
    return [*runs, (local, None)] if local else runs
