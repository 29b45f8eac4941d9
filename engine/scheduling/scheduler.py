"""The step scheduler: state in, plan out. It knows no tensors, no clock and no sockets."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from slackwater.core.models import BLOCK_TOKENS, Controls
from slackwater.core.requests import Tier
from slackwater.core.results import FinishReason
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.min_share import MinShare
from slackwater.engine.scheduling.sequence import UNKNOWN, Sequence

_ALONE_EVERY = 16  # one sync step in this many takes no riders, which keeps its own time in the table fresh
_OWED_STEP = 2.0  # a step paid under `min_share` stalls live streams, so it lasts at most this many one-row steps
_REGROW_EVERY = 100  # after a step ran out of memory, the cap on rows doubles again after this many that did not
_QUEUE_GONE_S = 5.0  # with no queued work for less than this, the worker is only between two items


class Chunk(NamedTuple):
    sequence: Sequence
    rows: int

    @property
    def sampled(self) -> bool:
        return self.rows == self.sequence.pending


@dataclass(eq=False, slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    shape: BatchShape = field(default_factory=BatchShape)
    sync_shape: BatchShape = field(default_factory=BatchShape)
    forced: bool = False
    """Queued work that `min_share` puts ahead of sync work."""
    filling: set[bytes] = field(default_factory=set)
    """Hashes of the blocks that this step starts or continues. Others who need one wait a step and share it."""

    @property
    def gives_way(self) -> bool:
        return not self.sync_shape.rows and not self.forced

    def holds(self, sequence: Sequence) -> bool:
        return any(chunk.sequence is sequence for chunk in self.chunks)


class Scheduler:
    """Sync work is one list and queued work another, oldest first, with flex ahead of batch.

    A sequence that is evicted keeps its tokens and its place.
    """

    def __init__(self, cache: BlockManager, times: CostModel, slots: int) -> None:
        self.cache = cache
        self.times = times
        self.slots = slots
        self.controls = Controls()
        self.sync: list[Sequence] = []
        self.queued: list[Sequence] = []
        self.running: set[Sequence] = set()
        """The sequences that hold a slot and KV blocks."""
        self.suspended: SchedulerOutput | None = None
        """A queued step that gave way partway through. It goes on later, unless one of its sequences is disturbed."""
        self._share = MinShare()
        self._empty_s = 0.0
        self._sync_steps = 0
        self._most_rows = times.rows[-1]
        self._steps_that_fitted = 0

    def add(self, sequence: Sequence) -> None:
        if sequence.tier is Tier.FLEX:
            self.queued.insert(sum(other.tier is Tier.FLEX for other in self.queued), sequence)
        else:
            (self.sync if sequence.sync else self.queued).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._evict(sequence)
        (self.sync if sequence.sync else self.queued).remove(sequence)

    def plan(self, now: float, *, device_wanted: bool = False) -> SchedulerOutput | None:
        """The next step, or None when nothing may run. `device_wanted`: another engine here has sync work."""
        self.cache.age(now)
        plan = SchedulerOutput()
        if (guarded := self._guarded) and self._share.due:
            one_row_s = self.times.predict_s(BatchShape(rows=1, sampled=1))
            self.suspended, plan.forced = None, True
            self._place(plan, guarded, _OWED_STEP * one_row_s, at_least=1)
            self._fill(plan, [other for other in self.queued if other is not guarded], _OWED_STEP * one_row_s)
            return plan

        self._fill(plan, self.sync, math.inf)
        plan.sync_shape = plan.shape
        if self.controls.paused or device_wanted:
            pass
        elif plan.chunks:
            self._sync_steps += 1
            if self.controls.slack and self._sync_steps % _ALONE_EVERY:
                self._fill(plan, self._riders(), self.times.predict_s(plan.shape) * (1 + self.controls.slack))
        elif self.suspended:
            plan, self.suspended = self.suspended, None
        else:
            self._fill(plan, self.queued, math.inf)
        return plan if plan.chunks else None

    def commit(self, plan: SchedulerOutput, token_ids: list[int]) -> list[tuple[Sequence, FinishReason | None]]:
        """Apply a finished step, given one token for each sampled chunk. Returns those sequences, in order."""
        return self.settle(self.advance(plan), token_ids)

    def advance(self, plan: SchedulerOutput) -> list[Sequence]:
        """The half of `commit` that needs no tokens. The next step can then be planned while this one still runs."""
        self._steps_that_fitted += 1
        if not self._steps_that_fitted % _REGROW_EVERY:
            self._most_rows = min(2 * self._most_rows, self.times.rows[-1])
        sampled = [chunk.sequence for chunk in plan.chunks if chunk.sampled]
        for sequence, count in plan.chunks:
            # What `computed` has over `furthest` was adopted, not computed. Counted here, it is counted once.
            sequence.cached_tokens += max(0, min(sequence.computed, sequence.prompt_length) - sequence.furthest)
            self.cache.advance(sequence, count)
            sequence.furthest = max(sequence.furthest, sequence.computed)
        for sequence in sampled:
            sequence.tokens.append(UNKNOWN)
            if len(sequence.tokens) >= sequence.max_length:
                self.remove(sequence)
        return sampled

    def settle(self, sampled: list[Sequence], token_ids: list[int]) -> list[tuple[Sequence, FinishReason | None]]:
        """The other half. A "stop" was not foreseen, so a plan that was made since `advance` must be dropped."""
        results: list[tuple[Sequence, FinishReason | None]] = []
        for sequence, token_id in zip(sampled, token_ids, strict=True):
            sequence.tokens[-1] = token_id
            full = len(sequence.tokens) >= sequence.max_length
            reason: FinishReason | None = "stop" if token_id in sequence.stop_token_ids else "length" if full else None
            if reason and not full:
                self.remove(sequence)
            results.append((sequence, reason))
        return results

    def out_of_memory(self, plan: SchedulerOutput) -> Sequence | None:
        """Drop a step that the device had no room for, and make the next one smaller.

        If it was of one row, that row's sequence is removed and returned: nothing smaller can be tried.
        """
        self.suspended, self._steps_that_fitted = None, 0
        self._most_rows = max(plan.shape.rows // 2, 1)
        if plan.shape.rows > 1:
            return None
        self.remove(sequence := plan.chunks[0].sequence)
        return sequence

    def spent(self, plan: SchedulerOutput | None, seconds: float) -> None:
        """Account for time in a step, or with no plan, for time left to another engine's sync work."""
        if not self.queued:
            self._empty_s += seconds
            if self._empty_s > _QUEUE_GONE_S:
                self._share = MinShare()
            return
        self._empty_s = 0.0
        if self.controls.paused:
            return
        queued_s = seconds * self.queued_share(plan) if plan else 0.0
        self._share.record(self.controls, seconds, queued_s, bool(plan and plan.forced))

    def queued_share(self, plan: SchedulerOutput) -> float:
        """The part of a step's time that its queued rows add."""
        if plan.shape == plan.sync_shape:
            return 0.0
        return max(0, 1 - self.times.predict_s(plan.sync_shape) / self.times.predict_s(plan.shape))

    @property
    def _guarded(self) -> Sequence | None:
        """While the queue is starved, its oldest batch item, or else flex call, outranks sync work for KV."""
        if not (self._share.starved and self.queued) or self.controls.paused:
            return None
        return next((sequence for sequence in self.queued if sequence.tier is Tier.BATCH), self.queued[0])

    def _riders(self) -> list[Sequence]:
        if not self.suspended:
            return self.queued
        busy = {chunk.sequence for chunk in self.suspended.chunks}
        return [sequence for sequence in self.queued if sequence not in busy]

    def _fill(self, plan: SchedulerOutput, sequences: list[Sequence], limit_s: float) -> None:
        """Add decodes, then prefill chunks, oldest first, until one does not fit."""
        decodes = [sequence for sequence in sequences if sequence.pending == 1 and sequence in self.running]
        prefills = [sequence for sequence in sequences if sequence.pending > 1 or sequence not in self.running]
        for sequence in decodes:
            if sequence in self.running and not self._place(plan, sequence, limit_s) and limit_s < math.inf:
                break
        admitting = True  # nobody overtakes a sequence that waits for room, or it might wait for ever
        without_slots: set[Tier] = set()  # but a tier that has filled its own slots holds up no other
        for sequence in prefills:
            if sequence not in self.running:
                if not admitting or sequence.tier in without_slots:
                    continue
                if not self._has_slot(sequence):
                    without_slots.add(sequence.tier)
                    continue
            admitting &= self._place(plan, sequence, limit_s)

    def _place(self, plan: SchedulerOutput, sequence: Sequence, limit_s: float, at_least: int = 0) -> bool:
        """Put as much of a sequence in the plan as time and room allow. False if either is lacking."""
        if not at_least and not self._fitting(plan, sequence, 1, limit_s):
            return False
        admitted = sequence in self.running
        self.cache.adopt(sequence)
        wanted = sequence.next_shareable_hash()
        awaited = wanted in plan.filling or (not sequence.sync and self.suspended and wanted in self.suspended.filling)
        count = 0 if awaited else max(at_least, self._fitting(plan, sequence, sequence.pending, limit_s))
        # A newcomer starts only if its whole prompt fits, so that it is not evicted halfway by its elders.
        if not count or not self._take_blocks(plan, sequence, count if admitted else sequence.pending):
            if not admitted:
                self._evict(sequence)
            return bool(awaited)
        self.running.add(sequence)
        self.cache.grow(sequence, count)
        chunk = Chunk(sequence, count)
        plan.chunks.append(chunk)
        plan.shape = plan.shape.plus(sequence.computed, count, chunk.sampled)
        begun = -(-(sequence.computed + count) // BLOCK_TOKENS)
        blocks = range(sequence.computed // BLOCK_TOKENS, min(begun, sequence.known // BLOCK_TOKENS))
        plan.filling.update(map(sequence.block_hash, blocks))
        return True

    def _fitting(self, plan: SchedulerOutput, sequence: Sequence, most: int, limit_s: float) -> int:
        """How many of `most` tokens fit in the largest step, and in the time."""
        counts = range(1, min(most, self._most_rows - plan.shape.rows) + 1)
        if limit_s == math.inf:
            return len(counts)
        if sequence.tiles:  # Encoding one takes longer than any limit allows.
            counts = counts[: sequence.rows_before_encoding()]

        def predict_s(count: int) -> float:
            return self.times.predict_s(plan.shape.plus(sequence.computed, count, count == sequence.pending))

        return bisect_right(counts, limit_s, key=predict_s)

    def _has_slot(self, sequence: Sequence) -> bool:
        """Slots are counted by tier. Queued work that sits out a step costs nothing, so sync work need not evict it."""
        return sequence is self._guarded or sum(other.tier is sequence.tier for other in self.running) < self.slots

    def _take_blocks(self, plan: SchedulerOutput, sequence: Sequence, count: int) -> bool:
        """Free enough blocks: first from queued work, then from live sessions' caches, last from younger sync work."""
        needed, guarded = self.cache.shortfall(sequence, count), self._guarded
        while needed > self.cache.spare:
            victims = self._victims(plan, sequence)
            if victims and not victims[-1].sync:
                self._evict(victims[-1])
                continue
            alone = not self.sync and self.running <= {sequence}  # it would never finish without protected blocks
            if (sequence.sync or sequence is guarded or alone) and needed <= self.cache.unused:
                return True
            if not victims or (sequence not in self.running and sequence is not guarded):
                return False
            self._evict(victims[-1])
        return True

    def _victims(self, plan: SchedulerOutput, sequence: Sequence) -> list[Sequence]:
        """The running sequences that `sequence` outranks and this step does not use, the least entitled last."""
        guarded = self._guarded
        ranked = [other for other in self.sync + self.queued if other is not guarded]
        below = ranked if sequence is guarded else ranked[ranked.index(sequence) + 1 :]
        return [other for other in below if other in self.running and not plan.holds(other)]

    def _evict(self, sequence: Sequence) -> None:
        if self.suspended and self.suspended.holds(sequence):
            self.suspended = None
        self.running.discard(sequence)
        self.cache.release(sequence)
