"""The decoder's scheduler: which tokens of which sequences run in the next step."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field

from slackwater.core.requests import Tier
from slackwater.core.results import FinishReason
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.outputs import Ending, ModelRunnerOutput, TokenOutput
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.output import PLACEHOLDER, SchedulerOutput
from slackwater.engine.scheduling.policy import Policy, StepKind
from slackwater.engine.scheduling.sequence import Sequence

_ALONE_EVERY = 16  # One sync step in this many has no piggybacked tokens, so the cost model knows its time alone.
_MIN_SHARE_STEP = 2.0  # A step under `min_share` stalls live streams, so it lasts at most this many one-token steps.
_REGROW_EVERY = 100  # After a step ran out of memory, the token budget doubles each time this many steps have fitted.


@dataclass(slots=True)
class _Batch:
    """A step while it is being filled."""

    counts: dict[Sequence, int] = field(default_factory=dict)
    """How many tokens each sequence computes."""
    shape: BatchShape = field(default_factory=BatchShape)
    writing: set[bytes] = field(default_factory=set)
    """Hashes of the blocks that the step writes to. A sequence that needs one waits, then has a prefix cache hit."""


class Scheduler:
    """Implements `SchedulerInterface`. Sync and queued work are one list each, oldest first, with flex ahead of batch.

    A sequence that is preempted loses its KV blocks, and keeps its tokens and its place.
    """

    def __init__(self, block_manager: BlockManager, cost_model: CostModel, slots: int) -> None:
        self.block_manager = block_manager
        self.cost_model = cost_model
        self.slots = slots
        self.policy = Policy()
        self.computed_tokens: Counter[Tier] = Counter()
        self.sequences: dict[int, Sequence] = {}
        self.sync: list[Sequence] = []
        self.queued: list[Sequence] = []
        self.running: set[Sequence] = set()
        """The sequences that hold a slot and KV blocks."""
        self.suspended: SchedulerOutput | None = None
        """A queued step that was preempted between two segments. It is dropped if one of its sequences loses its KV."""
        self._suspended_batch = _Batch()
        self._step_id = 0
        self._sync_steps = 0
        self._token_budget = cost_model.tokens[-1]
        self._steps_since_oom = 0

    @property
    def has_sync(self) -> bool:
        return bool(self.sync)

    @property
    def has_queued(self) -> bool:
        return bool(self.queued)

    @property
    def blocks_in_use(self) -> int:
        return len(self.block_manager.blocks) - self.block_manager.num_free

    def add_request(self, request: GenerationRequest) -> None:
        self.sequences[request.id] = sequence = Sequence(request)
        self._enqueue(sequence)

    def abort_request(self, request_id: int) -> None:
        if sequence := self.sequences.pop(request_id, None):
            self._dequeue(sequence)

    def schedule(self, now: float, *, others_have_sync: bool = False) -> SchedulerOutput | None:
        self.block_manager.expire_protection(now)
        policy, batch, has_queued = self.policy, _Batch(), bool(self.queued)
        kind = policy.next_step(has_sync=bool(self.sync), has_queued=has_queued, others_have_sync=others_have_sync)
        if kind is StepKind.MIN_SHARE:
            self._fill_min_share(batch)
            return self._output(kind, batch, BatchShape())
        if kind is StepKind.SYNC:
            self._fill(batch, self.sync, math.inf)
            if (sync_shape := batch.shape).tokens:
                if policy.queue_may_run(others_have_sync):
                    self._piggyback(batch)
                return self._output(kind, batch, sync_shape)
            # No sync sequence fits beside the KV that `min_share` reserves, so queued work may use the device.
            kind = policy.next_step(has_sync=False, has_queued=has_queued, others_have_sync=others_have_sync)
        if kind is None:
            return None
        if self.suspended:
            return self.suspended
        self._fill(batch, self.queued, math.inf)
        return self._output(kind, batch, BatchShape())

    def suspend(self, output: SchedulerOutput) -> None:
        counts = {self.sequences[chunk.request_id]: len(chunk.token_ids) for chunk in output.chunks}
        writing = {name for sequence, count in counts.items() for name in sequence.hashes_written_by(count)}
        self.suspended, self._suspended_batch = output, _Batch(counts, output.shape, writing)

    def advance(self, output: SchedulerOutput) -> None:
        if output is self.suspended:
            self._drop_suspended()
        self._steps_since_oom += 1
        if not self._steps_since_oom % _REGROW_EVERY:
            self._token_budget = min(2 * self._token_budget, self.cost_model.tokens[-1])
        sampled = []
        for chunk in output.chunks:
            sequence, count = self.sequences[chunk.request_id], len(chunk.token_ids)
            # Whatever `computed` has over `max_computed` came from the prefix cache, and has not been counted before.
            sequence.cached_tokens += max(0, min(sequence.computed, sequence.prompt_length) - sequence.max_computed)
            self.block_manager.mark_computed(sequence, count)
            sequence.max_computed = max(sequence.max_computed, sequence.computed)
            self.computed_tokens[sequence.tier] += count
            if sequence.tiles:
                sequence.encoded_tiles.update(sequence.tiles_in(chunk.start, chunk.stop))
            if chunk.sampling:
                sampled.append(sequence)
        for sequence in sampled:
            sequence.tokens.append(PLACEHOLDER)
            if len(sequence.tokens) >= sequence.max_length:
                self._dequeue(sequence)

    def update_from_output(
        self, output: SchedulerOutput, result: ModelRunnerOutput, device_s: float | None
    ) -> tuple[list[TokenOutput], list[Ending]]:
        sequences = self.sequences
        # The cost model knows nothing of the vision encoder, which a prefill with images may have run.
        prefills = (sequences[chunk.request_id] for chunk in output.chunks if len(chunk.token_ids) > 1)
        if device_s is not None and not any(sequence.tiles for sequence in prefills):
            self.cost_model.observe(output.shape, device_s)

        tokens: list[TokenOutput] = []
        ended: list[Ending] = []
        sampled = [sequences[chunk.request_id] for chunk in output.chunks if chunk.sampling]
        for sequence, sample in zip(sampled, result.samples, strict=True):
            sequence.tokens[-1] = sample.token_id
            full, stopped = len(sequence.tokens) >= sequence.max_length, sample.token_id in sequence.stop_token_ids
            reason: FinishReason | None = "stop" if stopped else "length" if full else None
            if reason:
                del sequences[sequence.id]
            if stopped and not full:  # `advance` has already dequeued a sequence that is full.
                self._dequeue(sequence)
            if reason and (failure := result.grammar_failures.get(sequence.id)):
                ended.append((sequence.id, failure))
            else:
                tokens.append(TokenOutput(sequence.id, sample, reason, sequence.cached_tokens))
        return tokens, ended

    def handle_oom(self, output: SchedulerOutput) -> int | None:
        """Halve the token budget. If not even one token fitted, its sequence goes to the back of its list."""
        self._drop_suspended()
        self._token_budget, self._steps_since_oom = max(output.num_tokens // 2, 1), 0
        if output.num_tokens > 1:
            return None
        self._dequeue(sequence := self.sequences[output.chunks[0].request_id])
        self._enqueue(sequence)
        return sequence.id

    def queued_share(self, output: SchedulerOutput) -> float:
        if output.shape == output.sync_shape:
            return 0.0
        return max(0, 1 - self.cost_model.predict_s(output.sync_shape) / self.cost_model.predict_s(output.shape))

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.tier is Tier.FLEX:
            self.queued.insert(sum(other.tier is Tier.FLEX for other in self.queued), sequence)
        else:
            (self.sync if sequence.sync else self.queued).append(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        self._preempt(sequence)
        (self.sync if sequence.sync else self.queued).remove(sequence)

    def _output(self, kind: StepKind, batch: _Batch, sync_shape: BatchShape) -> SchedulerOutput | None:
        if not batch.counts:
            return None
        self._step_id += 1
        chunks = [sequence.next_chunk(count) for sequence, count in batch.counts.items()]
        return SchedulerOutput(self._step_id, kind, chunks, batch.shape, sync_shape)

    @property
    def _reserved(self) -> Sequence | None:
        """While the queue is starved, its oldest batch item, or else flex call, outranks sync work for KV blocks."""
        if not (self.queued and self.policy.queue_is_starved):
            return None
        return next((sequence for sequence in self.queued if sequence.tier is Tier.BATCH), self.queued[0])

    def _fill_min_share(self, batch: _Batch) -> None:
        reserved = self._reserved
        assert reserved is not None, "the policy asks for a step under min_share only for a starved queue"
        self._drop_suspended()
        limit_s = _MIN_SHARE_STEP * self.cost_model.predict_s(BatchShape(tokens=1, sampled=1))
        self._add(batch, reserved, limit_s, at_least=1)
        self._fill(batch, [other for other in self.queued if other is not reserved], limit_s)

    def _piggyback(self, batch: _Batch) -> None:
        """Add queued tokens to a sync step, for as long as they lengthen it by no more than `slack`."""
        self._sync_steps += 1
        if (slack := self.policy.controls.slack) and self._sync_steps % _ALONE_EVERY:
            idle = [sequence for sequence in self.queued if sequence not in self._suspended_batch.counts]
            self._fill(batch, idle, self.cost_model.predict_s(batch.shape) * (1 + slack))

    def _fill(self, batch: _Batch, sequences: list[Sequence], limit_s: float) -> None:
        """Add decodes, then prefill chunks, oldest first, while the step's predicted time stays within `limit_s`."""
        decodes = [sequence for sequence in sequences if sequence.pending == 1 and sequence in self.running]
        prefills = [sequence for sequence in sequences if sequence.pending > 1 or sequence not in self.running]
        for sequence in decodes:
            if sequence in self.running and not self._add(batch, sequence, limit_s) and limit_s < math.inf:
                break
        admitting = True  # No sequence overtakes one that waits for room, or that one might wait for ever.
        without_slots: set[Tier] = set()  # But a tier that has filled its own slots holds up no other tier.
        for sequence in prefills:
            if sequence not in self.running:
                if not admitting or sequence.tier in without_slots:
                    continue
                if not self._has_slot(sequence):
                    without_slots.add(sequence.tier)
                    continue
            admitting &= self._add(batch, sequence, limit_s)

    def _add(self, batch: _Batch, sequence: Sequence, limit_s: float, at_least: int = 0) -> bool:
        """Add as many of a sequence's tokens as time and KV blocks allow. Returns False if either is lacking."""
        if not at_least and not self._tokens_that_fit(batch, sequence, 1, limit_s):
            return False
        admitted = sequence in self.running
        self.block_manager.match_prefix(sequence)
        wanted = sequence.next_cacheable_hash()
        awaits_block = wanted in batch.writing or (not sequence.sync and wanted in self._suspended_batch.writing)
        count = 0 if awaits_block else max(at_least, self._tokens_that_fit(batch, sequence, sequence.pending, limit_s))
        # A new sequence is admitted only if its whole prompt fits, so that older ones do not preempt it halfway.
        if not count or not self._make_room(batch, sequence, count if admitted else sequence.pending):
            if not admitted:
                self._preempt(sequence)
            return awaits_block
        self.running.add(sequence)
        self.block_manager.allocate(sequence, count)
        batch.counts[sequence] = count
        batch.shape = batch.shape.plus(sequence.computed, count, count == sequence.pending)
        batch.writing.update(sequence.hashes_written_by(count))
        return True

    def _tokens_that_fit(self, batch: _Batch, sequence: Sequence, most: int, limit_s: float) -> int:
        """How many of the sequence's next `most` tokens fit in the token budget and in the time limit."""
        counts = range(1, min(most, self._token_budget - batch.shape.tokens) + 1)
        if limit_s == math.inf:
            return len(counts)
        if sequence.tiles:  # Running the vision encoder on a tile takes longer than any limit allows.
            counts = counts[: sequence.tokens_before_vision_encoder()]

        def predict_s(count: int) -> float:
            return self.cost_model.predict_s(batch.shape.plus(sequence.computed, count, count == sequence.pending))

        return bisect_right(counts, limit_s, key=predict_s)

    def _has_slot(self, sequence: Sequence) -> bool:
        """Each tier has its own slots, so sync work never has to preempt queued work for one."""
        return sequence is self._reserved or sum(other.tier is sequence.tier for other in self.running) < self.slots

    def _make_room(self, batch: _Batch, sequence: Sequence, count: int) -> bool:
        """Free blocks for `count` tokens: first from queued work, then protected prefixes, last younger sync work."""
        needed = self.block_manager.blocks_needed(sequence, count)
        while needed > self.block_manager.num_unprotected:
            victims, reserved = self._victims(batch, sequence), self._reserved
            if victims and not victims[-1].sync:
                self._preempt(victims[-1])
                continue
            alone = not self.sync and self.running <= {sequence}  # It could never finish without protected blocks.
            if (sequence.sync or sequence is reserved or alone) and needed <= self.block_manager.num_free:
                return True
            if not victims or (sequence not in self.running and sequence is not reserved):
                return False
            self._preempt(victims[-1])
        return True

    def _victims(self, batch: _Batch, sequence: Sequence) -> list[Sequence]:
        """The running sequences that `sequence` outranks and this step does not use, the lowest priority last."""
        reserved = self._reserved
        ranked = [other for other in self.sync + self.queued if other is not reserved]
        below = ranked if sequence is reserved else ranked[ranked.index(sequence) + 1 :]
        return [other for other in below if other in self.running and other not in batch.counts]

    def _preempt(self, sequence: Sequence) -> None:
        """Take a sequence's slot and KV blocks."""
        if sequence in self._suspended_batch.counts:
            self._drop_suspended()
        self.running.discard(sequence)
        self.block_manager.free(sequence)

    def _drop_suspended(self) -> None:
        self.suspended, self._suspended_batch = None, _Batch()
