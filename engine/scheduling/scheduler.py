"""The decoder's scheduler: which tokens of which sequences run in the next step."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from slackwater.core.activity import TargetEstimate
from slackwater.core.errors import Failure
from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Tier
from slackwater.core.results import FinishReason
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.outputs import DecoderOutput, Ending, ModelRunnerOutput, TokenOutput
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.fair_share import FairShare, blocks_by_account
from slackwater.engine.scheduling.imports import Imports
from slackwater.engine.scheduling.output import PLACEHOLDER, Chunk, SchedulerOutput
from slackwater.engine.scheduling.piggybacking import Piggybacking
from slackwater.engine.scheduling.policy import MIN_SHARE_STEP, Policy, StepKind
from slackwater.engine.scheduling.sequence import Sequence
from slackwater.engine.scheduling.token_budget import TokenBudget
from slackwater.engine.scheduling.victims import outranked

_MOST_SUSPECTS = 16  # A step of more decodes than this that runs out of memory is taken to have been too large.


@dataclass(slots=True)
class _Batch:
    """A step while it is being filled."""

    counts: dict[Sequence, int] = field(default_factory=dict)
    """How many tokens each sequence computes."""
    shape: BatchShape = field(default_factory=BatchShape)
    writing: set[bytes] = field(default_factory=set)
    """Hashes of the blocks that the step writes to. A sequence that needs one waits, then has a prefix cache hit."""

    def shape_with(self, sequence: Sequence, count: int) -> BatchShape:
        return self.shape.plus(sequence.computed, count, count == sequence.pending, sequence.scored_by(count))


class Scheduler:
    """Implements `SchedulerInterface`. Sync and queued work are one list each, oldest first, with flex ahead of batch.

    A sequence that is preempted loses its KV blocks, and keeps its tokens and its place.
    """

    def __init__(
        self,
        block_manager: BlockManager,
        cost_model: CostModel,
        slots: int,
        has_mask: Callable[[int], bool] = lambda _: True,
    ) -> None:
        """`has_mask` says whether a request's grammar mask has arrived."""
        self.block_manager = block_manager
        self.cost_model = cost_model
        self.slots = slots
        self.policy = Policy()
        self.imports = Imports(block_manager, self._preempt_queued)
        self.computed_tokens: Counter[Tier] = Counter()
        self.recomputed_tokens = 0
        self.sequences: dict[int, Sequence] = {}
        self.sync: list[Sequence] = []
        self.queued: list[Sequence] = []
        self.running: set[Sequence] = set()
        """The sequences that hold a slot and KV blocks."""
        self.suspended: SchedulerOutput | None = None
        """A queued step that was preempted between two segments. It is dropped if one of its sequences loses its KV."""
        self._suspended_batch = _Batch()
        self._step_id = 0
        self._budgets = {sync: TokenBudget(cost_model.tokens[-1]) for sync in (True, False)}
        self._suspects: dict[Sequence, TokenBudget | None] = {}
        """Each runs a step alone, since one that it was in ran out of memory. If that step does too, the sequence gets
        a budget of its own, and stays alone until its prompt is done."""
        self._loner_ran_last = {True: False, False: False}  # for sync work, and for queued work
        self._shares = {tier: FairShare() for tier in Tier}
        self._has_mask = has_mask
        self._deferred: dict[Sequence, Chunk] = {}  # those that wait for a grammar mask, with what is to be sampled
        self._sampled: set[int] = set()  # the requests that get a token from the step that was advanced last
        self._piggybacking = Piggybacking(cost_model, self.policy)

    @property
    def has_sync(self) -> bool:
        return self._has_work(sync=True)

    @property
    def has_queued(self) -> bool:
        return self._has_work(sync=False)

    @property
    def blocks_in_use(self) -> int:
        return len(self.block_manager.blocks) - self.block_manager.num_free

    def add_request(self, request: GenerationRequest) -> None:
        self.sequences[request.id] = sequence = Sequence(request)
        self._enqueue(sequence)

    def abort_request(self, request_id: int) -> None:
        if sequence := self.sequences.pop(request_id, None):
            self._deferred.pop(sequence, None)
            if not sequence.is_full:  # `advance` has already dequeued a sequence that is full.
                self._dequeue(sequence)

    def prompt_progress(self, request_id: int) -> tuple[int, int]:
        sequence = self.sequences.get(request_id)
        return (min(sequence.max_computed, sequence.prompt_length), sequence.cached_tokens) if sequence else (0, 0)

    def schedule(self, now: float, *, others_have_sync: bool = False) -> SchedulerOutput | None:
        self.block_manager.expire_protection(now)
        policy, batch, has_queued = self.policy, _Batch(), self.has_queued
        kind = policy.next_step(has_sync=self.has_sync, has_queued=has_queued, others_have_sync=others_have_sync)
        if kind and self._deferred and (sampling := self._sample_deferred(kind, others_have_sync)):
            return sampling
        if kind is StepKind.MIN_SHARE:
            self._fill_min_share(batch)
            return self._output(kind, batch, BatchShape())
        if kind is StepKind.SYNC:
            self._fill_step(batch, self.sync)
            if (sync_shape := batch.shape).tokens:
                if policy.queue_may_run(others_have_sync) and not any(map(self._runs_alone, batch.counts)):
                    self._piggyback(batch)
                return self._output(kind, batch, sync_shape)
            # No sync sequence fits beside the KV that `min_share` reserves, so queued work may use the device.
            kind = policy.next_step(has_sync=False, has_queued=has_queued, others_have_sync=others_have_sync)
        if kind is None:
            return None
        if self.suspended:
            return self.suspended
        self._fill_step(batch, self.queued)
        return self._output(kind, batch, BatchShape())

    def suspend(self, output: SchedulerOutput) -> None:
        if len(chunks := self._still_valid(output)) < len(output.chunks):
            return  # Resumed, it could write to blocks that another sequence has been given.
        counts = {sequence: len(chunk.token_ids) for sequence, chunk in chunks}
        writing = {name for sequence, count in counts.items() for name in sequence.hashes_written_by(count)}
        self.suspended, self._suspended_batch = output, _Batch(counts, output.shape, writing)

    def advance(self, output: SchedulerOutput) -> None:
        if output is self.suspended:
            self._drop_suspended()
        if not output.num_tokens:
            self._sampled = {chunk.request_id for chunk in output.chunks}
            for request_id in self._sampled:
                del self._deferred[self.sequences[request_id]]
            return
        chunks, self._sampled = self._still_valid(output), set()
        self._piggybacking.record_launch(
            output, has_first_tokens=any(one.sync and one.is_starting for one, _ in chunks)
        )
        if chunks:
            self._record_fit(*chunks[0])
        for sequence, chunk in chunks:
            count = len(chunk.token_ids)
            if sequence.is_starting:
                sequence.cached_tokens += sequence.uncounted_cache_hits
            if chunk.scoring:
                sequence.unscored -= len(chunk.scoring.token_ids)
            if sequence.tiles:
                sequence.encoded_tiles.update(sequence.tiles_in(chunk.start, chunk.stop))
            if sequence.computed < sequence.max_computed and not sequence.sync:
                self.recomputed_tokens += min(count, sequence.max_computed - sequence.computed)
            self.block_manager.mark_computed(sequence, count)
            sequence.max_computed = max(sequence.max_computed, sequence.computed)
            sequence.last_step = output.step_id
            self.computed_tokens[sequence.tier] += count
            self._shares[sequence.tier].charge(sequence, count)
        for sequence, chunk in chunks:
            if chunk.sampling:
                self._sampled.add(sequence.id)
                sequence.tokens.append(PLACEHOLDER)
                if sequence.is_full:
                    self._dequeue(sequence)

    def update_from_output(
        self, output: SchedulerOutput, result: ModelRunnerOutput, device_s: float | None
    ) -> tuple[list[DecoderOutput], list[Ending]]:
        sequences = self.sequences
        # The cost model knows nothing of the vision encoder, which a prefill with images may have run.
        prefills = (sequences.get(chunk.request_id) for chunk in output.chunks if len(chunk.token_ids) > 1)
        if device_s is not None and output.num_tokens and all(each and not each.tiles for each in prefills):
            self.cost_model.observe(output.shape, device_s)

        tokens: list[DecoderOutput] = [each for each in result.prompt_logprobs if each.request_id in sequences]
        ended: list[Ending] = []
        for chunk, sample in zip((each for each in output.chunks if each.sampling), result.samples, strict=True):
            if (sequence := sequences.get(chunk.request_id)) is None or chunk.request_id not in self._sampled:
                continue
            if sample is None:
                self._deferred[sequence] = Chunk(sequence.id, chunk.stop, [], [], chunk.sampling)
            elif isinstance(sample, Failure):
                self.abort_request(sequence.id)
                ended.append((sequence.id, sample))
            else:
                sequence.tokens[-1] = sample.token_id
                stopped = sample.token_id in sequence.stop_token_ids
                reason: FinishReason | None = "stop" if stopped else "length" if sequence.is_full else None
                if reason:
                    self.abort_request(sequence.id)
                tokens.append(TokenOutput(sequence.id, sample, reason, sequence.cached_tokens))
        return tokens, ended

    def handle_oom(self, output: SchedulerOutput) -> int | None:
        """The step's prefills each run alone next, which finds one that can never fit.

        A sequence of which not even one token fitted goes to the back, so that it holds up no other.
        """
        self._drop_suspended()
        if output.sync_shape.tokens and output.shape != output.sync_shape:
            self._piggybacking.pause_after_oom()
            return None
        budget = self._budgets[output.kind is StepKind.SYNC]
        if not (sequences := [each for chunk in output.chunks if (each := self.sequences.get(chunk.request_id))]):
            return None
        if output.num_tokens > 1 and sequences[0] in self._suspects:
            self._suspects[sequences[0]] = own_budget = TokenBudget(budget.tokens)
            own_budget.halve(output.num_tokens)
            return None
        if output.num_tokens > 1:
            budget.halve(output.num_tokens)
            prefills = [each for each in sequences if each.computed < each.prompt_length]
            self._suspects |= dict.fromkeys(prefills or (sequences if len(sequences) <= _MOST_SUSPECTS else ()))
            return None
        budget.reset()
        if output.num_tokens:
            self._dequeue(sequences[0])
            self._enqueue(sequences[0])
        return sequences[0].id

    def only_batch_items(self, output: SchedulerOutput) -> bool:
        return all(self.sequences[chunk.request_id].tier is Tier.BATCH for chunk in output.chunks)

    def queued_share(self, output: SchedulerOutput) -> float:
        if output.shape == output.sync_shape:
            return 0.0
        return max(0, 1 - self.cost_model.predict_s(output.sync_shape) / self.cost_model.predict_s(output.shape))

    def record_time(self, output: SchedulerOutput, seconds: float) -> None:
        self._piggybacking.record_time(output, seconds, has_sync=bool(self.sync))

    def target_estimates(self) -> tuple[TargetEstimate, ...]:
        return self._piggybacking.estimates()

    def _still_valid(self, output: SchedulerOutput) -> list[tuple[Sequence, Chunk]]:
        """Without the sequences that the step before has since ended, or left without a next token."""
        sequences, deferred = self.sequences, self._deferred
        return [
            (each, chunk)
            for chunk in output.chunks
            if (each := sequences.get(chunk.request_id)) and each not in deferred
        ]

    def _record_fit(self, first: Sequence, first_chunk: Chunk) -> None:
        """The step that begins with this sequence did not run out of memory."""
        self._budgets[first.sync].step_fitted()
        self._loner_ran_last[first.sync] = self._runs_alone(first)
        if (own_budget := self._suspects.get(first)) and not first_chunk.sampling:
            own_budget.step_fitted()
        else:
            self._suspects.pop(first, None)

    def _has_work(self, *, sync: bool) -> bool:
        sequences = self.sync if sync else self.queued
        return any(each not in self._deferred for each in sequences) or bool(self._ready_to_sample(sync=sync))

    def _runs_alone(self, sequence: Sequence) -> bool:
        return sequence.alone or sequence in self._suspects

    def _sample_deferred(self, kind: StepKind, others_have_sync: bool) -> SchedulerOutput | None:
        """A step with no tokens. A piggybacked sequence gets one between sync steps too, as those may never stop."""
        chunks = self._ready_to_sample(sync=kind is StepKind.SYNC)
        decoding = kind is StepKind.SYNC and not any(each.is_starting for each in self.sync)
        if not chunks and decoding and self.policy.queue_may_run(others_have_sync):
            kind, chunks = StepKind.QUEUED, self._ready_to_sample(sync=False)
        if not chunks:
            return None
        self._step_id += 1
        return SchedulerOutput(self._step_id, kind, chunks, BatchShape(), BatchShape())

    def _ready_to_sample(self, *, sync: bool) -> list[Chunk]:
        return [chunk for each, chunk in self._deferred.items() if each.sync is sync and self._has_mask(each.id)]

    def _enqueue(self, sequence: Sequence) -> None:
        self._shares[sequence.tier].add(sequence)
        if sequence.tier is Tier.FLEX:
            self.queued.insert(sum(other.tier is Tier.FLEX for other in self.queued), sequence)
        else:
            (self.sync if sequence.sync else self.queued).append(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        self._preempt(sequence)
        (self.sync if sequence.sync else self.queued).remove(sequence)
        self._shares[sequence.tier].remove(sequence)
        self._suspects.pop(sequence, None)

    def _output(self, kind: StepKind, batch: _Batch, sync_shape: BatchShape) -> SchedulerOutput | None:
        if not batch.counts:
            return None
        self._step_id += 1
        chunks = [sequence.next_chunk(count) for sequence, count in batch.counts.items()]
        # A step under `min_share` decides by its time whether another is owed. One that may kill the engine must be
        # the only one that the device holds.
        may_overlap = kind is not StepKind.MIN_SHARE and not self._runs_alone(next(iter(batch.counts)))
        return SchedulerOutput(self._step_id, kind, chunks, batch.shape, sync_shape, may_overlap)

    @property
    def _reserved(self) -> Sequence | None:
        """While the queue is starved, its oldest batch item, or else flex call, outranks sync work for KV blocks."""
        if not self.policy.queue_is_starved:
            return None
        ready = [sequence for sequence in self.queued if sequence not in self._deferred]
        return next((sequence for sequence in ready if sequence.tier is Tier.BATCH), ready[0] if ready else None)

    def _fill_min_share(self, batch: _Batch) -> None:
        reserved = self._reserved
        assert reserved is not None, "the policy asks for a step under min_share only for a starved queue"
        self._drop_suspended()
        limit_s = MIN_SHARE_STEP * self.cost_model.predict_s(BatchShape(tokens=1, sampled=1))
        self._add(batch, reserved, limit_s, at_least=1)
        if not self._runs_alone(reserved):
            self._fill(batch, [other for other in self.queued if other is not reserved], limit_s)

    def _piggyback(self, batch: _Batch) -> None:
        """Add queued tokens to a sync step, for as long as `slack` or `token_target_ms` allows."""
        piggybacking, starting = self._piggybacking, any(each.is_starting for each in batch.counts)
        if (limit_s := piggybacking.limit_s(batch.shape, has_first_tokens=starting)) is None:
            return
        if self.suspended and piggybacking.is_held_up_by(self.suspended):
            self._drop_suspended()
        self._fill(batch, [each for each in self.queued if each not in self._suspended_batch.counts], limit_s)
        if self.suspended:
            piggybacking.unused_s += limit_s - self.cost_model.predict_s(batch.shape)

    def _fill_step(self, batch: _Batch, sequences: list[Sequence]) -> None:
        """Fill an empty step. Sequences that must run alone take turns with the rest."""
        loners = [each for each in sequences if (each.alone or each in self._suspects) and each not in self._deferred]
        if loners and self._loner_ran_last[loners[0].sync]:
            self._fill(batch, sequences, math.inf)
        for sequence in loners:
            if not batch.counts and (sequence in self.running or self._has_slot(sequence)):
                self._add(batch, sequence, math.inf)
        if not batch.counts:
            self._fill(batch, sequences, math.inf)

    def _fill(self, batch: _Batch, sequences: list[Sequence], limit_s: float) -> None:
        """Add decodes, then prefill chunks, while the step's predicted time stays within `limit_s`.

        Prefills go in the order of their tiers, then of the least served account, then of their age.
        """
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        running, left_out = self.running, self._deferred.keys() | self._suspects.keys()
        for each in sequences:
            if not (each.alone or each in left_out):
                (decodes if len(each.tokens) - each.computed == 1 and each in running else prefills).append(each)
        if sequences is self.sync:
            decodes = self._shares[Tier.SYNC].decodes_for_step(decodes, self.cost_model)
        self._add_decodes(batch, decodes, limit_s)
        if any(share.contended for share in self._shares.values()):
            prefills.sort(key=lambda each: (each.tier is Tier.BATCH, self._shares[each.tier].served(each)))
        # No sequence overtakes one of its account that waits for room, or that one might wait for ever. Nor does one
        # of another account, if the account that waits has nothing running.
        waiting: set[bytes] = set()
        admitting = True
        without_slots: set[tuple[Tier, bytes]] = set()
        for sequence in prefills:
            if sequence not in self.running:
                if not admitting or sequence.account in waiting or (sequence.tier, sequence.account) in without_slots:
                    continue
                if not self._has_slot(sequence):
                    without_slots.add((sequence.tier, sequence.account))
                    continue
            if not self._add(batch, sequence, limit_s):
                waiting.add(sequence.account)
                admitting &= any(other.account == sequence.account for other in self.running)

    def _add_decodes(self, batch: _Batch, decodes: list[Sequence], limit_s: float) -> None:
        """Like `_add` for each, but only a sequence that needs a new block costs more than a few operations."""
        if not decodes:
            return
        shape = batch.shape
        decodes = decodes[: max(self._budgets[decodes[0].sync].tokens - shape.tokens, 0)]
        if limit_s < math.inf:
            contexts, predict_s = [0, *accumulate(each.computed for each in decodes)], self.cost_model.predict_s
            counts = range(1, len(contexts))
            decodes = decodes[
                : bisect_right(counts, limit_s, key=lambda n: predict_s(shape.plus_decodes(n, contexts[n])))
            ]
        added = context = 0
        for sequence in decodes:
            if sequence.computed == len(sequence.block_table) * BLOCK_TOKENS:
                if sequence not in self.running or not self._make_room(batch, sequence, 1):
                    continue
                self.block_manager.allocate(sequence, 1)
            batch.counts[sequence] = 1
            added, context = added + 1, context + sequence.computed
        batch.shape = shape.plus_decodes(added, context)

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
        batch.shape = batch.shape_with(sequence, count)
        batch.writing.update(sequence.hashes_written_by(count))
        return True

    def _tokens_that_fit(self, batch: _Batch, sequence: Sequence, most: int, limit_s: float) -> int:
        """How many of the sequence's next `most` tokens fit in the token budget and in the time limit."""
        budget = self._suspects.get(sequence) or self._budgets[sequence.sync]
        counts = range(1, min(most, budget.tokens - batch.shape.tokens) + 1)
        if sequence.unscored:
            room = self.cost_model.max_scored - batch.shape.scored
            counts = counts[: bisect_right(counts, room, key=sequence.scored_by)]
        if limit_s == math.inf:
            return len(counts)
        if sequence.tiles:  # Running the vision encoder on a tile takes longer than any limit allows.
            counts = counts[: sequence.tokens_before_vision_encoder()]
        predict_s = self.cost_model.predict_s
        return bisect_right(counts, limit_s, key=lambda count: predict_s(batch.shape_with(sequence, count)))

    def _has_slot(self, sequence: Sequence) -> bool:
        """Each tier has its own slots, so sync work never has to preempt queued work for one."""
        running = [other for other in self.running if other.tier is sequence.tier]
        return sequence is self._reserved or self._shares[sequence.tier].has_slot(sequence, running, self.slots)

    def _make_room(self, batch: _Batch, sequence: Sequence, count: int) -> bool:
        """Free blocks for `count` tokens: from queued work, protected prefixes, imports, and last other sync work."""
        needed = self.block_manager.blocks_needed(sequence, count)
        while needed > self.block_manager.num_unprotected:
            victims, reserved = self._victims(batch, sequence, needed), self._reserved
            if victims and not victims[-1].sync:
                self._preempt(victims[-1])
                continue
            alone = not self.sync and self.running <= {sequence}  # It could never finish without protected blocks.
            if (sequence.sync or sequence is reserved or alone) and needed <= self.block_manager.num_free:
                return True
            imported = self.imports.blocks_held if sequence.sync or sequence is reserved else 0
            if imported and needed <= self.block_manager.num_free + imported + blocks_by_account(victims).total():
                self.imports.end_one()
            elif victims:
                self._preempt(victims[-1])
            else:
                return False
        return True

    def _preempt_queued(self) -> bool:
        reserved = self._reserved
        victim = next((each for each in reversed(self.queued) if each in self.running and each is not reserved), None)
        if victim:
            self._preempt(victim)
        return victim is not None

    def _victims(self, batch: _Batch, sequence: Sequence, needed: int) -> list[Sequence]:
        """The running sequences that `sequence` outranks and this step does not use, the lowest priority last."""
        reserved = self._reserved
        below = [other for other in self.sync + self.queued if other is not reserved]
        if sequence is not reserved:
            below = outranked(sequence, needed, below, self.running, contended=self._shares[sequence.tier].contended)
        return [other for other in below if other in self.running and other not in batch.counts]

    def _preempt(self, sequence: Sequence) -> None:
        """Take a sequence's slot and KV blocks."""
        if sequence in self._suspended_batch.counts:
            self._drop_suspended()
        self.running.discard(sequence)
        self.block_manager.free(sequence)

    def _drop_suspended(self) -> None:
        self.suspended, self._suspended_batch, self._piggybacking.unused_s = None, _Batch(), 0.0
