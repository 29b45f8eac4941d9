"""CUDA graphs of the model, one set for each bucket of rows.

A step is a row of graphs, not one, so that a queued step can give way between them.
"""

import gc
from bisect import bisect_left
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slackwater.engine.execution.gpu.timeline import exhaust
from slackwater.engine.models.llama import Llama
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.staging import Staged, Step
from slackwater.kernels.interface import Layout

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_PIECE_BYTES = 400 << 20  # of weights: reading them takes several times as long as launching a graph
_YIELDS_PER_LAYER = 4
_TABLE_CELLS = 1 << 20


class Graphs:
    def __init__(
        self, model: Llama, kernels: TritonKernels, caches: list[Any], buckets: Sequence[int], cuda: Any
    ) -> None:
        self._model, self._caches, self._cuda = model, caches, cuda
        self.buckets = buckets
        self._pieces: dict[int, list[Any]] = {}
        self._logits: dict[int, Tensor] = {}
        self._owner: Staged | None = None  # the step whose inputs and activations the buffers hold

        none = np.zeros(0, np.int64)
        nothing = Layout(none, np.zeros(1, np.int64), np.zeros((0, 0), np.int64))
        blanks = {bucket: kernels.stage(nothing, *model.rope.at(none), none, bucket) for bucket in buckets}
        self._inputs = torch.zeros(
            len(blanks[buckets[-1]].buffer) + _TABLE_CELLS, dtype=torch.int32, device=kernels.device
        )
        gc.collect()  # Freeing device memory in the middle of a capture would break it.
        cuda.synchronize()
        pool = cuda.graph_pool_handle()
        with cuda.stream(cuda.Stream()):
            for bucket in reversed(buckets):  # The smaller ones then fit in the memory that the largest took.
                self._load(blanks[bucket])
                self._capture(bucket, blanks[bucket].views(self._inputs), pool)
        cuda.synchronize()

    def bucket_for(self, layout: Layout) -> int | None:
        rows = len(layout.positions)
        fits = rows <= self.buckets[-1] and layout.block_tables.size <= _TABLE_CELLS
        return self.buckets[bisect_left(self.buckets, rows)] if fits else None

    def replay(self, staged: Staged, bucket: int) -> Generator[None, None, Tensor]:
        """Logits [bucket, vocab], good until the next replay. If another step runs in a pause, this starts again."""
        pieces, done = self._pieces[bucket], 0
        while True:
            if self._owner is not staged:
                self._load(staged)
                done = 0
            pieces[done].replay()
            if (done := done + 1) == len(pieces):
                return self._logits[bucket]
            yield

    def _load(self, staged: Staged) -> None:
        self._inputs[: len(staged.buffer)].copy_(staged.buffer, non_blocking=True)
        self._owner = staged

    def _capture(self, bucket: int, step: Step, pool: Any) -> None:
        exhaust(run(self._model, step, self._caches))  # Neither Triton nor cuBLAS can set itself up in a capture.
        self._cuda.synchronize()
        layers = len(self._model.layers)
        layers_each = min(layers + 1, -(-_PIECE_BYTES * layers // self._model.config.weight_bytes))
        progress, self._pieces[bucket] = run(self._model, step, self._caches), []
        while bucket not in self._logits:
            graph = self._cuda.CUDAGraph()
            graph.capture_begin(pool)
            try:
                for _ in range(layers_each * _YIELDS_PER_LAYER):
                    next(progress)
            except StopIteration as done:
                self._logits[bucket] = done.value
            finally:
                graph.capture_end()
            self._pieces[bucket].append(graph)


def run(
    model: Llama, step: Step, caches: list[Any], patches: Sequence[tuple[int, Tensor]] = ()
) -> Generator[None, None, Any]:
    """The whole model, from inputs that are all on the device."""
    embedded = model.embed(step.token_ids, patches)
    return (yield from model.compute(embedded, step, step.sampled, caches))
