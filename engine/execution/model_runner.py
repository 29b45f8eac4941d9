"""A decoder on its device: turns a scheduler's output into a forward pass that ends in sampled tokens."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from slackwater.core.errors import Failure
from slackwater.core.models import Device
from slackwater.engine.execution.executor import Executor
from slackwater.engine.execution.forward_pass import BoundSegment, ForwardPass, fuse
from slackwater.engine.execution.limits import CPU_LIMITS
from slackwater.engine.execution.memory import WORKING_BYTES
from slackwater.engine.execution.prompt_logprobs import start_scoring
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.execution.request_state import RequestState, TileState
from slackwater.engine.execution.sampler import sample
from slackwater.engine.execution.step_input import BlockTables, ModelInput, StepInput
from slackwater.engine.execution.uniproc_executor import UniProcExecutor
from slackwater.engine.models.interface import ForwardBatch, Model, Segment
from slackwater.engine.outputs import ModelRunnerOutput, PromptLogprobs, Sample
from slackwater.engine.scheduling.output import Chunk, SchedulerOutput
from slackwater.engine.scheduling.policy import StepKind
from slackwater.kernels.interface import Floats, Kernels

if TYPE_CHECKING:  # A host that only runs the GPU report need not have Pillow.
    from slackwater.engine.execution.vision_encoder import VisionEncoder


class ModelRunner:
    """Runs each segment as it is called, and samples on the host."""

    long_context = 1024
    """For calibration: enough tokens for the cost of attention to stand out from the noise."""

    def __init__(self, model: Model, kernels: Kernels, blocks: int, device: Device, ranks: Ranks | None = None) -> None:
        self.model = model
        self.kernels = kernels
        self.blocks = blocks
        self.device = device
        self.limits = CPU_LIMITS
        """The most that it has memory for. A GPU's cost table may then choose less."""
        self.kv_caches = [spec.allocate(kernels, blocks) for spec in model.config.kv_cache]
        self.ranks = ranks or Ranks()
        self.working_bytes = WORKING_BYTES
        """The memory that a step needs besides the weights and the KV cache."""
        self.vision_encoder: VisionEncoder | None = None
        self._block_tables = BlockTables()

    def local_executor(self) -> Executor[SchedulerOutput, ModelRunnerOutput]:
        """An executor that runs this runner's steps in this process."""
        return UniProcExecutor(self)

    @property
    def max_scored(self) -> int:
        """The most prompt tokens for a step to score. The output layer cannot be preempted, so on a CPU it gets no
        more of them than it does decodes."""
        return CPU_LIMITS.slots

    def graph_sizes(self) -> Sequence[int]:
        """For calibration: the sizes that steps are padded to, ascending."""
        return ()

    def output_segments(self, sampled: int) -> int:
        """For calibration: how many of a step's last segments can be timed as its output layer and sampling."""
        return sampled + 1

    @property
    def block_format(self) -> str:
        """Two runners of one model can exchange KV blocks if this is equal, whatever their numbers of ranks."""
        return f"{self.device.kind} {self.kernels.kv_dtype}"

    def read_blocks(self, blocks: list[int]) -> Tensor:
        """A copy of KV blocks on the host: [blocks, layers, KV heads, the values that a block has for one head]."""
        return self.ranks.gather_blocks(blocks, self.read_own_blocks)

    def write_blocks(self, blocks: list[int], values: Tensor) -> None:
        """`values` are what `read_blocks` gave."""
        self.ranks.scatter_blocks(blocks, values, self.write_own_blocks)

    def read_own_blocks(self, blocks: list[int]) -> Tensor:
        """Like `read_blocks`, with only this rank's heads."""
        layers = zip(self.model.config.kv_cache, self.kv_caches, strict=True)
        return torch.stack([self.kernels.read_blocks(cache, spec.heads, blocks) for spec, cache in layers], 1).cpu()

    def write_own_blocks(self, blocks: list[int], values: Tensor) -> None:
        for spec, kv_cache, layer in zip(self.model.config.kv_cache, self.kv_caches, values.unbind(1), strict=True):
            self.kernels.write_blocks(kv_cache, spec.heads, blocks, layer)

    def prepare_step(
        self, output: SchedulerOutput, states: Mapping[int, RequestState]
    ) -> ForwardPass[ModelRunnerOutput]:
        """The model's segments, then one for each sampled token, and one for any prompt tokens that are scored."""
        step = StepInput(list(output.chunks), states, output.kind is not StepKind.SYNC)
        forward = self.forward(step) if output.num_tokens else ForwardPass([], step.logits_kept)
        samples: list[Sample | Failure | None] = []
        prompt_logprobs: list[PromptLogprobs] = []

        def sample_chunk(index: int) -> None:
            chunk = step.chunks[index]
            assert chunk.sampling is not None, "only a chunk that is sampled gets this segment"
            logits, matcher = forward.result()[len(samples)], step.matcher(chunk.request_id)
            if matcher is None:
                return samples.append(sample(logits, chunk.sampling))
            if matcher.mask is None:
                matcher.pool.poll()
            if matcher.mask is None:
                states[chunk.request_id].deferred_logits = logits.copy()
            mask = matcher.mask
            samples.append(sample(logits, chunk.sampling, mask) if isinstance(mask, bytes) else mask)

        def score() -> None:
            prompt_logprobs.extend(start_scoring(torch.from_numpy(forward.result()[len(samples) :]), step.scorings())())

        sampling = [partial(sample_chunk, index) for index, chunk in enumerate(step.chunks) if chunk.sampling]
        segments: list[BoundSegment] = [*forward.segments, *sampling, *([score] if output.shape.scored else [])]
        if not output.num_tokens:  # Such a step is never suspended, so it is one segment.
            segments = [fuse(*sampling)]
        return ForwardPass(segments, lambda: self.finish(step, samples, prompt_logprobs))

    def forward(self, step: StepInput) -> ForwardPass[Floats]:
        """From the step's token ids to logits [sampled tokens, vocabulary] on the host."""
        batch = ForwardBatch(self.kernels, self.kv_caches)
        images = self.image_segments(step, batch)
        inputs = step.model_input(self._block_tables, has_images=bool(images))
        segments = self.ranks.lead(inputs, batch, self._eager_segments(inputs, batch))
        return ForwardPass([*images, *segments], cache(lambda: self.kernels.to_host(batch.logits)))

    def follow(self, inputs: ModelInput) -> list[BoundSegment]:
        """For a rank other than 0: its segments of a step, which match those that rank 0 leads."""
        return self._eager_segments(inputs, ForwardBatch(self.kernels, self.kv_caches))

    def _eager_segments(self, inputs: ModelInput, batch: ForwardBatch) -> list[BoundSegment]:
        def load_inputs(batch: ForwardBatch) -> None:
            layout, batch.token_ids, batch.sampled = inputs.layout, inputs.token_ids(), inputs.sampled
            batch.attention_metadata = self.kernels.attention_metadata(layout, *self.model.rope.at(layout.positions))

        return self.bind_model(load_inputs, inputs, batch)

    def bind_model(self, load_inputs: Segment, inputs: ModelInput, batch: ForwardBatch) -> list[BoundSegment]:
        segments = [load_inputs, *self.model.segments(needs_logits=len(inputs.sampled) > 0)]
        return self.ranks.bind(segments, batch, len(inputs.layout.positions), len(inputs.sampled))

    def image_segments(self, step: StepInput, batch: ForwardBatch) -> list[BoundSegment]:
        """Give the batch the embeddings of its images.

        A tile is encoded when a step first reaches it, so a tile that lies in a cached prefix never is.
        """
        if self.vision_encoder is None:
            return []
        segments: list[BoundSegment] = []
        offset = 0  # of the chunk's first token in the step

        def place(tile: TileState, chunk: Chunk, offset: int) -> None:
            first = max(chunk.start, tile.start)
            embeddings = tile.embeddings[first - tile.start : chunk.stop - tile.start]
            batch.image_embeddings.append((offset + first - chunk.start, embeddings))

        for chunk in step.chunks:
            state = step.states.get(chunk.request_id)
            for tile in state.tiles if state else ():
                if tile.start < chunk.stop and chunk.start < tile.stop:
                    segments += self.vision_encoder.segments(tile) if tile.embeddings is None else ()
                    segments.append(partial(place, tile, chunk, offset))
            offset += len(chunk.token_ids)
        return segments

    def finish(
        self, step: StepInput, samples: list[Sample | Failure | None], prompt_logprobs: list[PromptLogprobs]
    ) -> ModelRunnerOutput:
        """The next masks start here, so that they are computed during the next forward pass."""
        sampled = (chunk.request_id for chunk in step.chunks if chunk.sampling)
        pool = None
        for request_id, each in zip(sampled, samples, strict=True) if step.states else ():
            if isinstance(each, Sample) and (state := step.states.get(request_id)):
                state.deferred_logits = None
                if state.matcher:
                    state.matcher.advance(each.token_id)
                    pool = state.matcher.pool
        if pool:
            pool.flush()
        return ModelRunnerOutput(samples, prompt_logprobs)
