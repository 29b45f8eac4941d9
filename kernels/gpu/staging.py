"""All that a step tells the device, in one buffer, so that it costs one copy and a CUDA graph can read it in place."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slackwater.kernels.gpu.attention_plan import AttentionPlan
from slackwater.kernels.interface import Floats, Ints, Layout

_ALIGNMENT = 4  # in int32s. Triton compiles a kernel again for a pointer that is not on 16 bytes.


class DeviceInputs(NamedTuple):
    """Flat int32 views of the buffer, in its order, and then the plan. `cos` and `sin` are float32."""

    token_ids: Tensor
    sampled: Tensor
    cache_slots: Tensor
    cos: Tensor
    sin: Tensor
    short_tiles: Tensor
    tall_tiles: Tensor
    merges: Tensor
    tables: Tensor
    """Last in the buffer, because it alone differs in size between two steps of one bucket."""
    plan: AttentionPlan


@dataclass(frozen=True, slots=True)
class StagedInputs:
    """The buffer on the host. The token ids come first, so that they can be written at the last moment."""

    buffer: Tensor
    starts: list[int]
    sizes: list[int]
    plan: AttentionPlan

    def set_token_ids(self, token_ids: Ints) -> None:
        self.buffer.numpy()[: len(token_ids)] = token_ids

    def views(self, on_device: Tensor) -> DeviceInputs:
        views = [on_device[start : start + size] for start, size in zip(self.starts, self.sizes, strict=True)]
        step = DeviceInputs._make([*views[:-1], on_device[self.starts[-1] :], self.plan])
        return step._replace(cos=step.cos.view(torch.float32), sin=step.sin.view(torch.float32))


def stage(
    layout: Layout,
    turns: tuple[Floats, Floats],
    sampled: Ints,
    attention: tuple[AttentionPlan, list[tuple[Ints, int]]],
    bucket: int | None,
    pin: bool,
) -> StagedInputs:
    """`turns` are the cosines and sines, and `attention` is what `plan_attention` gave.

    With a `bucket`, every array but the block tables has the size of the largest step that fits in it.
    """
    (plan, lists), tokens = attention, bucket or len(layout.positions)
    arrays: list[tuple[NDArray[Any], int, int]] = [  # each with the rows to make room for, and what pads it
        (layout.positions[:0], tokens, 0),
        (sampled, bucket or len(sampled), 0),
        (layout.cache_slots(), tokens, -1),
        *((each.view(np.int32), tokens, 0) for each in turns),
        *((entries, room, 0) for entries, room in lists),
        (layout.block_tables, len(layout.block_tables), 0),
    ]
    sizes = [rows * math.prod(array.shape[1:]) for array, rows, _ in arrays]
    *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    buffer = torch.empty(end, dtype=torch.int32, pin_memory=pin)
    cells = buffer.numpy()
    for (array, _, filler), start, size in zip(arrays, starts, sizes, strict=True):
        own = cells[start : start + size]
        own[: array.size], own[array.size :] = array.ravel(), filler
    return StagedInputs(buffer, starts, sizes, plan)
