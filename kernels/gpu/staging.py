"""All that a step tells the device, in one buffer, so that it costs one copy and a CUDA graph can read it in place."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slackwater.kernels.interface import Floats, Ints, Layout

_SHORT_UP_TO = 32  # A sequence with at most this many tokens in the step gets short attention tiles.
_ALIGNMENT = 4  # in int32s. Triton compiles a kernel again for a pointer that is not on 16 bytes.


class DeviceInputs(NamedTuple):
    """Flat int32 views of the buffer, in its order. `cos` and `sin` are float32."""

    token_ids: Tensor
    sampled: Tensor
    positions: Tensor
    cache_slots: Tensor
    cos: Tensor
    sin: Tensor
    short_tiles: Tensor
    """Four numbers a tile: its first token, how many it has, where its block table starts, and its first part."""
    tall_tiles: Tensor
    part_rows: Tensor
    """The indices of the tokens that lie in short tiles."""
    tables: Tensor
    """Last, because it alone differs in size between two steps of one bucket."""


@dataclass(frozen=True, slots=True)
class StagedInputs:
    """The buffer on the host. The token ids come first, so that they can be written at the last moment."""

    buffer: Tensor
    starts: list[int]
    sizes: list[int]

    def set_token_ids(self, token_ids: Ints) -> None:
        self.buffer.numpy()[: len(token_ids)] = token_ids

    def views(self, on_device: Tensor) -> DeviceInputs:
        views = [on_device[start : start + size] for start, size in zip(self.starts, self.sizes, strict=True)]
        step = DeviceInputs(*views[:-1], on_device[self.starts[-1] :])  # type: ignore[call-arg]
        return step._replace(cos=step.cos.view(torch.float32), sin=step.sin.view(torch.float32))


def stage(
    layout: Layout, cos: Floats, sin: Floats, sampled: Ints, heights: tuple[int, int], bucket: int | None, pin: bool
) -> StagedInputs:
    """`heights` are the most tokens in a short and a tall tile.

    With a `bucket`, every array is padded to that many tokens and every tile is short. So one graph serves any step
    that fits, whether its tokens are decodes, prefill chunks or both.
    """
    counts = np.diff(layout.starts)
    short = counts <= (bucket or _SHORT_UP_TO)
    short_tiles, tall_tiles = _tiles(layout, short, heights[0]), _tiles(layout, ~short, heights[1])

    def padded(array: NDArray[Any], filler: int = 0) -> NDArray[Any]:
        if bucket is None:
            return array
        whole = np.full((bucket, *array.shape[1:]), filler, array.dtype)
        whole[: len(array)] = array
        return whole

    arrays = [
        padded(np.zeros_like(layout.positions)),
        padded(sampled),
        padded(layout.positions),
        padded(layout.cache_slots(), -1),
        padded(cos).view(np.int32),
        padded(sin).view(np.int32),
        padded(short_tiles),
        tall_tiles[::-1],  # A sequence's last tile has the most to read, so it starts first.
        padded(np.flatnonzero(np.repeat(short, counts)), -1),
        layout.block_tables,
    ]
    sizes = [array.size for array in arrays]
    *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    buffer = torch.empty(end, dtype=torch.int32, pin_memory=pin)
    cells = buffer.numpy()
    for array, start in zip(arrays, starts, strict=True):
        cells[start : start + array.size] = array.ravel()
    return StagedInputs(buffer, starts, sizes)


def _tiles(layout: Layout, chosen: NDArray[np.bool_], height: int) -> Ints:
    each = -(-np.diff(layout.starts) // height) * chosen
    sequence = np.repeat(np.arange(len(each)), each)
    first_row = layout.starts[sequence] + height * (np.arange(len(sequence)) - (each.cumsum() - each)[sequence])
    rows = np.minimum(height, layout.starts[sequence + 1] - first_row)
    return np.stack([first_row, rows, sequence * layout.block_tables.shape[1], rows.cumsum() - rows], axis=1)
