"""The model runner for a GPU: its segments only launch work, and it samples on the device."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from slackwater.core.models import Device
from slackwater.engine.execution.executor import Executor
from slackwater.engine.execution.forward_pass import ForwardPass, fuse
from slackwater.engine.execution.gpu.executor import CudaExecutor
from slackwater.engine.execution.gpu.graphs import Graphs
from slackwater.engine.execution.gpu.sampler import start_sampling
from slackwater.engine.execution.model_runner import ModelRunner, StepInput
from slackwater.engine.execution.request_state import RequestState
from slackwater.engine.models.interface import ForwardBatch, Model
from slackwater.engine.outputs import ModelRunnerOutput, Sample
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.kernels.gpu.backend import TritonKernels


class GpuModelRunner(ModelRunner):
    long_context = 16384

    def __init__(self, model: Model, kernels: TritonKernels, blocks: int, device: Device, cuda: Any) -> None:
        """`cuda` is `torch.cuda`, for its events."""
        super().__init__(model, kernels, blocks, device)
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
        step = StepInput(list(output.chunks), states)
        forward = self.forward_on_device(step)
        read_samples: Callable[[], list[Sample]] = list

        def launch_sampler() -> None:
            nonlocal read_samples
            sampled = [(chunk.request_id, chunk.sampling) for chunk in step.chunks if chunk.sampling]
            masks = {row: mask for row, each in enumerate(sampled) if (mask := step.bitmask(*each)) is not None}
            if sampled:
                read_samples = start_sampling(forward.result()[: len(sampled)], [each for _, each in sampled], masks)

        segments = [*forward.segments[:-1], fuse(forward.segments[-1], launch_sampler)]
        return ForwardPass(segments, lambda: self.finish(step, read_samples()), forward.overwritten)

    def forward_on_device(self, step: StepInput) -> ForwardPass[Tensor]:
        """Stages all of the inputs now but the token ids, which the first segment adds. Logits may have extra rows."""
        layout, sampled = step.layout()
        batch = ForwardBatch(self.kernels, self.kv_caches)
        images = self.image_segments(step, batch)
        bucket = self.graphs.bucket_for(layout) if self.graphs and not images else None
        staged = self._triton.stage(layout, *self.model.rope.at(layout.positions), sampled, bucket)

        def stage_token_ids() -> None:
            self.fill_placeholders(step)
            staged.set_token_ids(step.token_ids())

        def upload() -> None:
            batch.attention_metadata = inputs = self._triton.upload(staged)
            batch.token_ids, batch.sampled = inputs.token_ids, inputs.sampled

        if self.graphs and bucket:
            forward = self.graphs.forward(staged, bucket)
        else:
            segments = [upload, *images, *self.model_segments(batch, len(sampled) > 0)]
            forward = ForwardPass(segments, lambda: batch.logits)
        forward.segments[0] = fuse(stage_token_ids, forward.segments[0])
        return forward
