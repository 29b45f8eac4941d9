"""A step as a model runner sees it, and the part of it that the model's layers need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slackwater.engine.execution.grammar import GrammarMatcher
from slackwater.engine.execution.request_state import RequestState
from slackwater.engine.scheduling.output import Chunk, Scoring
from slackwater.kernels.interface import Ints, Layout


class ModelInput(NamedTuple):
    """All that a rank needs to run its part of a step."""

    layout: Layout
    sampled: Ints
    """The indices of the tokens that need logits: those that are sampled, and then those that are scored."""
    token_ids: Callable[[], Ints]
    """Call it as late as possible, since it may wait for the tokens that the step before samples."""
    has_images: bool
    preemptible: bool


class BlockTables:
    """Converts a step's block tables to one array. It reuses those that are unchanged since the step before."""

    def __init__(self) -> None:
        self._converted: dict[int, tuple[list[int], Ints]] = {}  # by request id

    def of(self, chunks: list[Chunk]) -> Ints:
        before, self._converted = self._converted, {}
        tables = np.zeros((len(chunks), max(len(chunk.block_table) for chunk in chunks)), np.int64)
        for row, chunk in enumerate(chunks):
            if (entry := before.get(chunk.request_id)) is None or entry[0] is not chunk.block_table:
                entry = chunk.block_table, np.array(chunk.block_table, np.int64)
            self._converted[chunk.request_id], tables[row, : len(entry[0])] = entry, entry[1]
        return tables


@dataclass(slots=True)
class StepInput:
    """A step's chunks, with the states of those of their requests that have one."""

    chunks: list[Chunk]
    states: Mapping[int, RequestState]
    preemptible: bool = False

    def token_ids(self) -> Ints:
        return np.array([token_id for chunk in self.chunks for token_id in chunk.token_ids])

    def model_input(self, block_tables: BlockTables, has_images: bool) -> ModelInput:
        chunks, tables = self.chunks, block_tables.of(self.chunks)
        starts = np.cumsum([0, *(len(chunk.token_ids) for chunk in chunks)])
        offsets = np.array([chunk.start for chunk in chunks]) - starts[:-1]
        positions = np.arange(starts[-1]) + np.repeat(offsets, np.diff(starts))
        sampled = (starts[1:] - 1)[[chunk.sampling is not None for chunk in chunks]]
        if any(chunk.scoring for chunk in chunks):
            scorings = zip((chunk.scoring for chunk in chunks), offsets, strict=True)
            scored = [np.arange(len(each.token_ids)) + each.start - offset for each, offset in scorings if each]
            sampled = np.concatenate([sampled, *scored])
        return ModelInput(Layout(positions, starts, tables), sampled, self.token_ids, has_images, self.preemptible)

    def scorings(self) -> dict[int, Scoring]:
        """By request id."""
        return {chunk.request_id: chunk.scoring for chunk in self.chunks if chunk.scoring}

    def matcher(self, request_id: int) -> GrammarMatcher | None:
        state = self.states.get(request_id)
        return state.matcher if state else None

    def logits_kept(self) -> list[Any]:
        """For a step that only does deferred sampling: each chunk's logits, from the step that computed them."""
        return [self.states[chunk.request_id].deferred_logits for chunk in self.chunks]
