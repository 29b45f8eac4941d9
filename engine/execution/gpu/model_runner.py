"""The runner for a device that works on its own: it launches a step, and waits only once, for all of its tokens."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from slackwater.core.models import Device
from slackwater.engine.execution.gpu.graphs import Graphs, run
from slackwater.engine.execution.gpu.sampler import start_sampling
from slackwater.engine.execution.gpu.timeline import Timeline, exhaust
from slackwater.engine.execution.model_runner import ModelRunner, layout_of, token_ids_of
from slackwater.engine.loop import LAUNCHED, Progress
from slackwater.engine.models.llama import Llama
from slackwater.engine.scheduling.scheduler import Chunk
from slackwater.kernels.gpu.backend import TritonKernels


class GpuModelRunner(ModelRunner):
    long_context = 16384

    def __init__(self, model: Llama, kernels: TritonKernels, blocks: int, device: Device, cuda: Any) -> None:
        """`cuda` is `torch.cuda`, for its graphs and events."""
        super().__init__(model, blocks, device)
        self.graphs: Graphs | None = None
        self._kernels = kernels
        self._timeline = Timeline(cuda)

    def clock(self) -> float:
        return self._timeline.busy_s

    def edges(self) -> list[int]:
        return [bucket + over for bucket in self.graphs.buckets for over in (0, 1)] if self.graphs else []

    def pieces(self, chunks: list[Chunk]) -> Generator[None, None, Tensor | None]:
        """Prepares, yields, and then launches a piece between each two yields. The logits may have rows to spare."""
        layout, sampled = layout_of(chunks)
        seeing = any(one.tiles and one.tiles_in(one.computed, one.computed + rows) for one, rows in chunks)
        bucket = self.graphs.bucket_for(layout) if self.graphs and not seeing else None
        staged = self._kernels.stage(layout, *self.model.rope.at(layout.positions), sampled, bucket)
        yield
        staged.set_token_ids(token_ids_of(chunks))
        if self.graphs and bucket:
            return (yield from self.graphs.replay(staged, bucket))
        patches = yield from self.patches(chunks)
        logits: Tensor | None = yield from run(self.model, self._kernels.upload(staged), self.caches, patches)
        return logits

    def step(self, chunks: list[Chunk]) -> Progress:
        timeline, pieces = self._timeline, self.pieces(chunks)
        sequences = [chunk.sequence for chunk in chunks if chunk.sampled]
        yield next(pieces)
        read = None
        try:
            if any(chunk.sequence.sync for chunk in chunks):
                logits = timeline.at_once(pieces)
            else:
                logits = yield from timeline.paced(pieces)
            if logits is not None and sequences:
                with timeline.span():
                    read = start_sampling(logits[: len(sequences)], sequences)
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        yield LAUNCHED
        timeline.wait()
        return read() if read else []

    def time_s(self, chunks: list[Chunk]) -> tuple[float, float]:
        """A graph runs the output layer for every row, so it counts with the layers."""
        started = self.clock()
        exhaust(self.step(chunks))
        return self.clock() - started, 0.0
