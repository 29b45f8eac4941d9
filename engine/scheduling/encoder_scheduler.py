"""The encoder's scheduler: which texts run in the next step. An encoder keeps no KV cache, so a text runs whole."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from slackwater.core.requests import Pooling, Tier
from slackwater.engine.inputs import PoolingRequest, TokenizedText
from slackwater.engine.outputs import DecoderOutput, Ending, Floats
from slackwater.engine.scheduling.length_queue import LengthQueue, TextRef
from slackwater.engine.scheduling.policy import Policy, StepKind
from slackwater.engine.scheduling.token_budget import TokenBudget


class EncoderSchedulerOutput(NamedTuple):
    step_id: int
    kind: StepKind
    tier: Tier
    refs: list[TextRef]
    texts: list[TokenizedText]
    poolings: list[Pooling]

    @property
    def num_tokens(self) -> int:
        return sum(ref.length for ref in self.refs)

    @property
    def one_segment(self) -> bool:
        """A text cannot be cut into chunks, so a step under `min_share` is suspended after every segment."""
        return self.kind is StepKind.MIN_SHARE

    @property
    def may_overlap(self) -> bool:
        return False


class EncoderScheduler:
    """Implements `SchedulerInterface`. A step has texts of one tier."""

    blocks_in_use = 0

    def __init__(self, max_step_tokens: int) -> None:
        self.policy = Policy()
        self.computed_tokens: Counter[Tier] = Counter()
        self.recomputed_tokens = 0
        self._budgets = {tier: TokenBudget(max_step_tokens) for tier in Tier}
        self._queues = {tier: LengthQueue(round_robin=tier is Tier.SYNC) for tier in Tier}
        self._requests: dict[int, PoolingRequest] = {}
        self._outputs: dict[int, dict[int, Floats]] = {}  # by request id, then by the number of the text
        self._suspended: EncoderSchedulerOutput | None = None
        self._step_id = 0

    @property
    def has_sync(self) -> bool:
        return bool(self._queues[Tier.SYNC])

    @property
    def has_queued(self) -> bool:
        return bool(self._queues[Tier.FLEX] or self._queues[Tier.BATCH])

    def add_request(self, request: PoolingRequest) -> None:
        self._requests[request.id], self._outputs[request.id] = request, {}
        self._queues[request.tier].add(request)

    def abort_request(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            del self._outputs[request_id]
            self._queues[request.tier].remove_request(request)
            if self._suspended and not any(ref.request_id in self._requests for ref in self._suspended.refs):
                self._suspended = None

    def prompt_progress(self, request_id: int) -> tuple[int, int]:
        done = self._outputs.get(request_id, ())
        return sum(len(self._requests[request_id].texts[number].token_ids) for number in done), 0

    def schedule(self, now: float, *, others_have_sync: bool = False) -> EncoderSchedulerOutput | None:
        policy = self.policy
        kind = policy.next_step(has_sync=self.has_sync, has_queued=self.has_queued, others_have_sync=others_have_sync)
        if kind is None:
            return None
        if kind is not StepKind.SYNC and self._suspended:
            return self._suspended._replace(kind=kind)
        # Flex goes ahead of batch items, except in the time that `min_share` is there to give them.
        queued = (Tier.BATCH, Tier.FLEX) if kind is StepKind.MIN_SHARE else (Tier.FLEX, Tier.BATCH)
        tier = Tier.SYNC if kind is StepKind.SYNC else next(tier for tier in queued if self._queues[tier])
        refs = self._queues[tier].next_batch(self._budgets[tier].tokens)
        texts = [self._requests[ref.request_id].texts[ref.number] for ref in refs]
        poolings = [self._requests[ref.request_id].pooling for ref in refs]
        self._step_id += 1
        return EncoderSchedulerOutput(self._step_id, kind, tier, refs, texts, poolings)

    def suspend(self, output: EncoderSchedulerOutput) -> None:
        self._suspended = output

    def advance(self, output: EncoderSchedulerOutput) -> None:
        if output.kind is not StepKind.SYNC:
            self._suspended = None
        self._budgets[output.tier].step_fitted()
        self._queues[output.tier].remove(output.refs)
        self.computed_tokens[output.tier] += output.num_tokens

    def update_from_output(
        self, output: EncoderSchedulerOutput, result: Floats, device_s: float | None
    ) -> tuple[list[DecoderOutput], list[Ending]]:
        ended: list[Ending] = []
        for ref, vector in zip(output.refs, result, strict=True):
            if (request := self._requests.get(ref.request_id)) is None:  # It was aborted while the step was suspended.
                continue
            outputs = self._outputs[request.id]
            outputs[ref.number] = vector
            if len(outputs) == len(request.texts):
                ended.append((request.id, np.stack([outputs[number] for number in range(len(outputs))])))
                self.abort_request(request.id)
        return [], ended

    def handle_oom(self, output: EncoderSchedulerOutput) -> int | None:
        self._suspended = None
        if len(output.refs) > 1:
            self._budgets[output.tier].halve(output.num_tokens)
            return None
        self._budgets[output.tier].reset()
        return output.refs[0].request_id

    def only_batch_items(self, output: EncoderSchedulerOutput) -> bool:
        return output.tier is Tier.BATCH

    def record_time(self, output: EncoderSchedulerOutput, seconds: float) -> None:
        """Nothing is piggybacked on an encoder's step, so there is nothing to correct."""

    def target_estimates(self) -> tuple[()]:
        """An encoder has no tokens to time."""
        return ()

    def queued_share(self, output: EncoderSchedulerOutput) -> float:
        return 0.0 if output.kind is StepKind.SYNC else 1.0
