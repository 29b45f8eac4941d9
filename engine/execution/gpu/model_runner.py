"""The model runner for a GPU: its segments only launch work, and it samples on the device."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slackwater.core.errors import Failure
from slackwater.core.models import Device
from slackwater.engine.execution.executor import Executor
from slackwater.engine.execution.forward_pass import BoundSegment, ForwardPass, fuse
from slackwater.engine.execution.gpu.executor import CudaExecutor
from slackwater.engine.execution.gpu.graphs import Graphs
from slackwater.engine.execution.gpu.sampler import start_sampling
from slackwater.engine.execution.grammar import GrammarMatcher
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.execution.request_state import RequestState
from slackwater.engine.execution.step_input import ModelInput, StepInput
from slackwater.engine.models.interface import ForwardBatch, Model
from slackwater.engine.outputs import ModelRunnerOutput, Sample
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.engine.scheduling.policy import StepKind
from slackwater.kernels.gpu.backend import TritonKernels

_MASK_POLL_S = 50e-6


class GpuModelRunner(ModelRunner):
    long_context = 16384

    def __init__(
        self, model: Model, kernels: TritonKernels, blocks: int, device: Device, cuda: Any, ranks: Ranks | None = None
    ) -> None:
        """`cuda` is `torch.cuda`, for its events."""
        super().__init__(model, kernels, blocks, device, ranks)
        self.graphs: Graphs | None = None
        self._triton, self._cuda = kernels, cuda

    def local_executor(self) -> Executor[SchedulerOutput, ModelRunnerOutput]:
        return CudaExecutor(self, self._cuda)

    def cost_jumps(self) -> list[int]:
        return [bucket + over for bucket in self.graphs.buckets for over in (0, 1)] if self.graphs else []

    def prepare_step(
        self, output: SchedulerOutput, states: Mapping[int, RequestState]
    ) -> ForwardPass[ModelRunnerOutput]:
        """The last segment also launches the sampler, so no other step can overwrite the logits first."""
        step = StepInput(list(output.chunks), states, output.kind is not StepKind.SYNC)
        stacked = ForwardPass([lambda: None], lambda: torch.stack(step.logits_kept()))
        forward = self.forward_on_device(step) if output.num_tokens else stacked
        read_samples: Callable[[], list[Sample]] = list
        unsampled: dict[int, Failure | None] = {}  # by row: a grammar that has failed, or a mask that is late

        def launch_sampler() -> None:
            nonlocal read_samples
            if not (sampled := [(chunk.request_id, chunk.sampling) for chunk in step.chunks if chunk.sampling]):
                return
            logits, masks = forward.result()[: len(sampled)], {}
            matchers = {row: matcher for row, each in enumerate(sampled) if (matcher := step.matcher(each[0]))}
            self._await_masks(list(matchers.values()))
            for row, matcher in matchers.items():
                if isinstance(matcher.mask, bytes):
                    masks[row] = matcher.mask
                else:
                    unsampled[row] = matcher.mask
                    states[matcher.request_id].deferred_logits = logits[row].clone()
            read_samples = start_sampling(logits, [each for _, each in sampled], masks).read

        def result() -> ModelRunnerOutput:
            return self.finish(step, [unsampled.get(row, sample) for row, sample in enumerate(read_samples())])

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

    def forward_on_device(self, step: StepInput) -> ForwardPass[Tensor]:
        """Logits may have extra rows."""
        batch = ForwardBatch(self.kernels, self.kv_caches)
        images = self.image_segments(step, batch)
        inputs = step.model_input(has_images=bool(images))
        forward = self._launches(inputs, batch)
        first, *rest = *images, *self.ranks.lead(inputs, batch, forward.segments)
        return replace(forward, segments=[fuse(partial(self.fill_placeholders, step), first), *rest])

    def follow(self, inputs: ModelInput) -> list[BoundSegment]:
        return self._launches(inputs, ForwardBatch(self.kernels, self.kv_caches)).segments

    def _launches(self, inputs: ModelInput, batch: ForwardBatch) -> ForwardPass[Tensor]:
        """Stages all of the inputs now but the token ids, which the first segment adds."""
        layout = inputs.layout
        bucket = self.graphs.bucket_for(layout) if self.graphs and not inputs.has_images else None
        staged = self._triton.stage(layout, *self.model.rope.at(layout.positions), inputs.sampled, bucket)

        def upload(batch: ForwardBatch) -> None:
            batch.attention_metadata = on_device = self._triton.upload(staged)
            batch.token_ids, batch.sampled = on_device.token_ids, on_device.sampled

        if self.graphs and bucket:
            forward = self.graphs.forward(staged, bucket)
        else:
            forward = ForwardPass(self.bind_model(upload, inputs, batch), lambda: batch.logits)
        forward.segments[0] = fuse(lambda: staged.set_token_ids(inputs.token_ids()), forward.segments[0])
        return forward
