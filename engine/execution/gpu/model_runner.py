"""The model runner for a GPU: its segments only launch work, and it samples on the device."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slackwater.core.errors import Failure
from slackwater.core.models import Device
from slackwater.engine.execution.executor import Executor
from slackwater.engine.execution.forward_pass import BoundSegment, ForwardPass, fuse
from slackwater.engine.execution.gpu.executor import CudaExecutor
from slackwater.engine.execution.gpu.graphs import Graphs
from slackwater.engine.execution.gpu.sampler import DeviceSampler
from slackwater.engine.execution.gpu.token_counts import upload
from slackwater.engine.execution.grammar import GrammarMatcher
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.execution.prompt_logprobs import start_scoring
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.execution.request_state import RequestState
from slackwater.engine.execution.step_input import ModelInput, StepInput
from slackwater.engine.models.interface import ForwardBatch, Model
from slackwater.engine.outputs import ModelRunnerOutput, PromptLogprobs, Sample
from slackwater.engine.scheduling.output import PLACEHOLDER, SamplingMetadata, SchedulerOutput
from slackwater.engine.scheduling.policy import StepKind
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.interface import Ints

_MASK_POLL_S = 200e-6


class _LastSampled(NamedTuple):
    """The tokens that a step chose, which may still be only on the device."""

    token_ids: Tensor
    rows: dict[int, int]
    """By request id."""


class GpuModelRunner(ModelRunner):
    long_context = 16384

    def __init__(
        self, model: Model, kernels: TritonKernels, blocks: int, device: Device, cuda: Any, ranks: Ranks | None = None
    ) -> None:
        """`cuda` is `torch.cuda`, for its events."""
        super().__init__(model, kernels, blocks, device, ranks)
        self.graphs: Graphs | None = None
        self._triton, self._cuda = kernels, cuda
        self._last_sampled = _LastSampled(torch.empty(0), {})

    @cached_property
    def sampler(self) -> DeviceSampler:
        """Each of the three tiers may run up to twice its slots."""
        return DeviceSampler(self.model.config.vocab_size, self._triton.device, 6 * self.limits.slots)

    def local_executor(self) -> Executor[SchedulerOutput, ModelRunnerOutput]:
        return CudaExecutor(self, self._cuda)

    @property
    def max_scored(self) -> int:
        """Their logits and log probabilities then take a quarter of the memory that is set aside for sampling."""
        return max(4 * self.limits.slots, super().max_scored)

    def graph_sizes(self) -> Sequence[int]:
        return self.graphs.buckets if self.graphs else ()

    def output_segments(self, sampled: int) -> int:
        """A sync step is launched without waiting, so all of its time counts as the layers'."""
        return 0

    def prepare_step(
        self, output: SchedulerOutput, states: Mapping[int, RequestState]
    ) -> ForwardPass[ModelRunnerOutput]:
        """The last segment also launches the sampler, so no other step can overwrite its inputs first."""
        step = StepInput(output.chunks, states, output.kind is not StepKind.SYNC)
        batch = ForwardBatch(self.kernels, self.kv_caches)
        forward = self.forward_on_device(step, batch) if output.num_tokens else None
        sequences = [(chunk.request_id, chunk.sampling) for chunk in step.chunks if chunk.sampling]
        rows = {request_id: row for row, (request_id, _) in enumerate(sequences)}
        read_samples: Callable[[], list[Sample]] = list
        read_prompt_logprobs: Callable[[], list[PromptLogprobs]] = list
        unsampled: dict[int, Failure | None] = {}  # by row: a grammar that has failed, or a mask that is late

        def launch_sampler() -> None:
            nonlocal read_samples, read_prompt_logprobs
            if forward and output.shape.scored:
                scored = forward.result()[len(sequences) :]
                read_prompt_logprobs = start_scoring(scored, step.scorings(), partial(upload, device=scored.device))
            if not sequences:
                return
            if forward:
                logits = forward.result()[: len(sequences)]
                last_token_ids = batch.token_ids[batch.sampled[: len(sequences)]]
            else:
                logits, last_token_ids = (torch.stack(each) for each in zip(*step.logits_kept(), strict=True))
            valid: list[tuple[int, SamplingMetadata] | None] = list(sequences)
            matchers, masks = {}, {}
            for request_id in rows.keys() & states.keys():
                if forward and states[request_id].deferred_logits is not None:
                    # This step was launched before it was known that the last one could choose no token for it.
                    valid[rows[request_id]] = unsampled[rows[request_id]] = None
                elif matcher := states[request_id].matcher:
                    matchers[rows[request_id]] = matcher
            self._await_masks(list(matchers.values()))
            for row, matcher in matchers.items():
                if isinstance(matcher.mask, bytes):
                    masks[row] = matcher.mask
                else:
                    unsampled[row] = matcher.mask
                    states[matcher.request_id].deferred_logits = logits[row].clone(), last_token_ids[row]
            token_ids, read_samples = self.sampler.start(logits, last_token_ids, valid, masks)
            self._last_sampled = _LastSampled(token_ids, rows)

        def result() -> ModelRunnerOutput:
            samples = [unsampled.get(row, sample) for row, sample in enumerate(read_samples())]
            return self.finish(step, samples, read_prompt_logprobs())

        if forward is None:
            return ForwardPass([launch_sampler], result)
        segments = [*forward.segments[:-1], fuse(forward.segments[-1], launch_sampler)]
        return ForwardPass(segments, result, forward.overwritten)

    def _await_masks(self, matchers: list[GrammarMatcher]) -> None:
        """Wait for grammar masks only while the device is still busy with the forward pass, when waiting is free."""
        if not any(matcher.mask is None for matcher in matchers):
            return
        (forward_done := self._cuda.Event()).record()
        while True:
            matchers[0].pool.poll()
            if forward_done.query() or all(matcher.mask is not None for matcher in matchers):
                return
            time.sleep(_MASK_POLL_S)

    def forward_on_device(self, step: StepInput, batch: ForwardBatch | None = None) -> ForwardPass[Tensor]:
        """Each `PLACEHOLDER` gets its token from the step before without the host's knowing it.

        With several ranks the host does wait for those tokens, because it has to send them to the others.
        """
        batch = batch or ForwardBatch(self.kernels, self.kv_caches)
        images = self.image_segments(step, batch)
        inputs, token_ids = step.model_input(self._block_tables, has_images=bool(images)), step.token_ids()
        sampled, rows = self._last_sampled
        places = np.flatnonzero(token_ids == PLACEHOLDER)
        sources = [rows[chunk.request_id] for chunk in step.chunks if chunk.token_ids[-1] == PLACEHOLDER]
        on_device = bool(sources) and self.model.config.shard.ranks == 1

        @cache
        def staged_token_ids() -> Ints:
            if sources:
                token_ids[places] = ~np.array(sources) if on_device else sampled.cpu().numpy()[sources]
            return token_ids

        def fill_placeholders() -> None:
            ids = batch.token_ids
            ids.copy_(torch.where(ids < 0, sampled[(~ids).clamp_(min=0)], ids))

        inputs = inputs._replace(token_ids=staged_token_ids)
        forward = self._launches(inputs, batch)
        if on_device:
            forward.segments[0] = fuse(forward.segments[0], fill_placeholders)
        return replace(forward, segments=[*images, *self.ranks.lead(inputs, batch, forward.segments)])

    def follow(self, inputs: ModelInput) -> list[BoundSegment]:
        return self._launches(inputs, ForwardBatch(self.kernels, self.kv_caches)).segments

    def _launches(self, inputs: ModelInput, batch: ForwardBatch) -> ForwardPass[Tensor]:
        """Stages all of the inputs now but the token ids. With one rank, the first segment only uploads them."""
        layout = inputs.layout
        bucket = self.graphs.bucket_for(layout) if self.graphs and not inputs.has_images else None
        staged = self._triton.stage(layout, *self.model.rope.at(layout.positions), inputs.sampled, bucket)

        def load_inputs(batch: ForwardBatch) -> None:
            batch.attention_metadata = on_device = self._triton.upload(staged)
            batch.token_ids, batch.sampled = on_device.token_ids, on_device.sampled

        if self.graphs and bucket:
            forward = self.graphs.forward(staged, bucket, batch, len(inputs.sampled))
        else:
            forward = ForwardPass(self.bind_model(load_inputs, inputs, batch), lambda: batch.logits)
        forward.segments[0] = fuse(lambda: staged.set_token_ids(inputs.token_ids()), forward.segments[0])
        return forward
