"""Several ranks. While they load, each runs the same code. After that, the others do only what rank 0 tells them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from slackwater.core.models import Device
from slackwater.engine.config import ParallelConfig
from slackwater.engine.execution.devices import free_bytes
from slackwater.engine.execution.distributed.collectives import Collectives, DeviceGroup
from slackwater.engine.execution.distributed.commands import Operation, send_command, step_to_arrays
from slackwater.engine.execution.distributed.group import GlooGroup
from slackwater.engine.execution.forward_pass import BoundSegment, fuse
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.execution.step_input import ModelInput
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.interface import Collective, ForwardBatch, Segment
from slackwater.engine.models.parallel import for_rank

_NO_TOKEN = -1  # It is in no rank's part of the vocabulary, so it is embedded as zeros.


class ParallelRanks(Ranks):
    def __init__(
        self,
        model: ModelConfig,
        config: ParallelConfig,
        commands: GlooGroup,
        host: GlooGroup,
        activations: DeviceGroup,
        spare: Tensor,
    ) -> None:
        """`spare` is for `Collectives`."""
        self.rank, self.commands, self.host = config.rank, commands, host
        self._own = for_rank(model, config.rank, config.ranks, config.expert_parallel)
        self._collectives = Collectives(activations, self._own, spare, lambda failed: not self.smallest(not failed))
        self.leading = False
        """Set on rank 0 once every rank has loaded."""

    def own_part(self, config: ModelConfig) -> ModelConfig:
        return self._own

    def smallest(self, value: int) -> int:
        return min(map(int, self.host.all_gather(torch.tensor(int(value)))))

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            everywhere = self.smallest(succeeded)
        if not everywhere:
            raise MemoryError("It failed on another rank, whose log has the cause.")

    def bind(
        self, segments: Sequence[Segment | Collective], batch: ForwardBatch, tokens: int, sampled: int
    ) -> list[BoundSegment]:
        return self._collectives.bind(segments, batch, tokens, sampled)

    def bind_for_capture(self, segments: Sequence[Segment | Collective], batch: ForwardBatch) -> list[BoundSegment]:
        return self._collectives.bind_for_capture(segments, batch)

    def lead(self, inputs: ModelInput, batch: ForwardBatch, segments: list[BoundSegment]) -> list[BoundSegment]:
        """The others run a queued step's segment only when told to, so all ranks stop where rank 0 preempts it."""
        if not self.leading:
            return segments

        def start() -> None:
            token_ids = inputs.token_ids().copy()
            for first, embeddings in batch.image_embeddings:  # Rank 0 alone adds these to the sum.
                token_ids[first : first + len(embeddings)] = _NO_TOKEN
            operation = Operation.START_STEP if inputs.preemptible else Operation.RUN_STEP
            send_command(self.commands, operation, *step_to_arrays(inputs, token_ids))

        first, *rest = segments
        go_on = partial(send_command, self.commands, Operation.NEXT_SEGMENT)
        return [fuse(start, first), *(fuse(go_on, each) if inputs.preemptible else each for each in rest)]

    def gather_blocks(self, blocks: list[int], read_own: Callable[[list[int]], Tensor]) -> Tensor:
        send_command(self.commands, Operation.READ_BLOCKS, blocks)
        with self.all_or_none():
            own = read_own(blocks)
        replicas = self._own.shard.kv_replicas
        holders = range(replicas, self.host.size, replicas)
        return torch.cat([own, *(self.host.receive(torch.empty_like(own), rank) for rank in holders)], 2)

    def scatter_blocks(self, blocks: list[int], values: Tensor, write_own: Callable[[list[int], Tensor], None]) -> None:
        send_command(self.commands, Operation.WRITE_BLOCKS, blocks)
        parts = torch.split(values, self._own.heads.kv, 2)
        for rank in self.host.others:
            self.host.send(parts[rank // self._own.shard.kv_replicas].contiguous(), rank)
        with self.all_or_none():
            write_own(blocks, parts[0])

    def free_bytes(self, device: Device) -> int:
        if self.leading:
            send_command(self.commands, Operation.FREE_BYTES)
        return self.smallest(free_bytes(device))
