"""What rank 0 tells the other ranks: an operation, with arrays of integers."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike

from slackwater.engine.execution.distributed.group import GlooGroup
from slackwater.engine.execution.step_input import ModelInput
from slackwater.kernels.interface import Ints, Layout

_FIRST_VALUES = 1024  # A receiver must know a message's size. Most commands fit in this, and the rest send a second.


class Operation(IntEnum):
    RUN_STEP = 0
    """Run every segment of a sync step."""
    START_STEP = 1
    """Run the first segment of a step that may be preempted, and forget the last such step."""
    NEXT_SEGMENT = 2
    READ_BLOCKS = 3
    WRITE_BLOCKS = 4
    FREE_BYTES = 5


def send_command(group: GlooGroup, operation: Operation, *arrays: ArrayLike) -> None:
    sizes = [np.size(array) for array in arrays]
    length = 3 + len(sizes) + sum(sizes)
    padding = np.zeros(max(_FIRST_VALUES - length, 0), np.int32)
    values = np.concatenate([[operation, length, len(sizes), *sizes], *arrays, padding], axis=None, dtype=np.int32)
    group.send(torch.from_numpy(values[:_FIRST_VALUES]), *group.others)
    if length > _FIRST_VALUES:
        group.send(torch.from_numpy(values[_FIRST_VALUES:]), *group.others)


class CommandReceiver:
    """It is always ready for the next command, so rank 0 can send one without waiting for this rank."""

    def __init__(self, group: GlooGroup) -> None:
        self._group = group
        self._expect()

    def receive(self) -> tuple[Operation, list[Ints]]:
        self._group.wait(self._arriving, 0)
        values = self._first.numpy()
        operation, length, count = values[:3].tolist()
        if length > _FIRST_VALUES:
            rest = self._group.receive(torch.empty(length - _FIRST_VALUES, dtype=torch.int32), 0)
            values = np.concatenate([values, rest.numpy()])
        self._expect()
        arrays = np.split(values[3 + count : length].astype(np.int64), values[3 : 3 + count].cumsum())[:-1]
        return Operation(operation), arrays

    def _expect(self) -> None:
        self._first = torch.empty(_FIRST_VALUES, dtype=torch.int32)
        self._arriving = self._group.start_receive(self._first, 0)


def step_to_arrays(inputs: ModelInput, token_ids: Ints) -> list[ArrayLike]:
    layout = inputs.layout
    return [token_ids, layout.positions, layout.starts, layout.block_tables, inputs.sampled, [inputs.has_images]]


def step_from_arrays(arrays: Sequence[Ints]) -> ModelInput:
    token_ids, positions, starts, tables, sampled, (has_images,) = arrays
    layout = Layout(positions, starts, tables.reshape(len(starts) - 1, -1))
    return ModelInput(layout, sampled, lambda: token_ids, bool(has_images), preemptible=False)
