"""CUDA graphs of the model, one set for each bucket of step sizes.

A step is captured as several graphs, each of some of the model's segments, so that it can be preempted between them.
The output layer stays outside, where it runs only on the tokens that are sampled.
"""

import gc
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slackwater.engine.execution.forward_pass import BoundSegment, ForwardPass, fuse
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.models.interface import Collective, ForwardBatch, Model
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.staging import DeviceInputs, StagedInputs
from slackwater.kernels.interface import Layout

_GRAPH_BYTES = 400 << 20  # of weights in one graph: reading them takes several times as long as launching the graph
_MAX_TABLE_ENTRIES = 1 << 20


def buckets_up_to(tokens: int) -> list[int]:
    """Past 128 tokens, padding is no longer nearly free, so the sizes stay close together."""
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 512, 32), *range(512, tokens, 64))
    return [*(size for size in sizes if size < tokens), tokens]


class Graphs:
    def __init__(
        self,
        model: Model,
        kernels: TritonKernels,
        kv_caches: list[Any],
        buckets: Sequence[int],
        cuda: Any,
        ranks: Ranks,
    ) -> None:
        self._model, self._kernels, self._kv_caches, self._cuda = model, kernels, kv_caches, cuda
        self.buckets, self._ranks = buckets, ranks
        self._graphs: dict[int, list[Any]] = {}
        self._captured: dict[int, ForwardBatch] = {}  # Each has the buffers of its graphs' inputs and outputs.
        segments = model.segments(needs_logits=True)
        output_layer = max(index for index, each in enumerate(segments) if not isinstance(each, Collective))
        self._layers, self._output_layer = segments[:output_layer], segments[output_layer:]
        self._owner: StagedInputs | None = None  # the step whose inputs and activations the graphs' buffers hold

        none = np.zeros(0, np.int64)
        empty = Layout(none, np.zeros(1, np.int64), np.zeros((0, 0), np.int64))
        with ranks.all_or_none():
            blanks = {bucket: kernels.stage(empty, *model.rope.at(none), none, bucket) for bucket in buckets}
            size = len(blanks[buckets[-1]].buffer) + _MAX_TABLE_ENTRIES
            self._inputs = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        gc.collect()  # Freeing device memory in the middle of a capture would break it.
        cuda.synchronize()
        pool = cuda.graph_pool_handle()
        with cuda.stream(cuda.Stream()):
            for bucket in reversed(buckets):  # The smaller ones then fit in the memory that the largest took.
                self._load(blanks[bucket])
                with ranks.all_or_none():
                    self._capture(bucket, blanks[bucket].views(self._inputs), pool)
        cuda.synchronize()

    def bucket_for(self, layout: Layout) -> int | None:
        tokens = len(layout.positions)
        fits = tokens <= self.buckets[-1] and layout.block_tables.size <= _MAX_TABLE_ENTRIES
        return self.buckets[bisect_left(self.buckets, tokens)] if fits else None

    def forward(self, staged: StagedInputs, bucket: int, batch: ForwardBatch, sampled: int) -> ForwardPass[Tensor]:
        """A segment that loads the inputs, one for each graph, and one for the output layer if any token is sampled."""
        captured = self._captured[bucket]
        batch.token_ids, batch.sampled = captured.token_ids, captured.sampled
        batch.hidden_states, batch.residual = captured.hidden_states[:sampled], captured.residual[:sampled]
        segments: list[BoundSegment] = [lambda: self._load(staged), *(graph.replay for graph in self._graphs[bucket])]
        if sampled:
            segments.append(fuse(*self._ranks.bind(self._output_layer, batch, sampled, sampled)))
        return ForwardPass(segments, lambda: batch.logits, overwritten=lambda: self._owner is not staged)

    def _load(self, staged: StagedInputs) -> None:
        self._inputs[: len(staged.buffer)].copy_(staged.buffer, non_blocking=True)
        self._owner = staged

    def _capture(self, bucket: int, inputs: DeviceInputs, pool: Any) -> None:
        def new_batch() -> ForwardBatch:
            return ForwardBatch(self._kernels, self._kv_caches, inputs.token_ids, inputs, inputs.sampled)

        # Triton, cuBLAS and NCCL cannot set themselves up inside a capture, so the step is run once first.
        fuse(*self._ranks.bind(self._layers, new_batch(), bucket, bucket))()
        self._cuda.synchronize()

        segments = self._ranks.bind_for_capture(self._layers, batch := new_batch())
        self._graphs[bucket], each = [], self._segments_per_graph(len(segments))
        for first in range(0, len(segments), each):
            graph = self._cuda.CUDAGraph()
            graph.capture_begin(pool, "thread_local")  # NCCL's watchdog thread makes CUDA calls of its own.
            try:
                fuse(*segments[first : first + each])()
            finally:
                graph.capture_end()
            self._graphs[bucket].append(graph)
        self._captured[bucket] = batch

    def _segments_per_graph(self, segments: int) -> int:
        """As many as there are in the fewest whole layers that hold `_GRAPH_BYTES` of weights."""
        config = self._model.config
        layers = len(config.kv_cache)
        return -(-_GRAPH_BYTES * layers // config.weight_bytes) * (segments // layers)
