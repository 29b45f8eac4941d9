"""Packs weights into panels, each in its checkpoint's own precision. Nothing is rounded.

A panel is the bytes of PANEL outputs: their values, then their scales and their zero points, if they have any.

    float32, float16, fp8    [inputs, PANEL]
    bfloat16                 [inputs / 2, PANEL, 2]
    int8                     [inputs / 4, PANEL, 4], each the value plus 128
    int4                     [inputs / 8, PANEL, 8 nibbles], each the value plus 8, the lowest first
    scales, zero points      [groups, PANEL]
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from slackwater.kernels.cpu.simd import LANES
from slackwater.kernels.cpu.tile import CACHE_LINE, INT8_GROUP, PANEL
from slackwater.kernels.interface import AnyWeight, QuantizedWeight, Weight
from slackwater.kernels.weights import common_dtype, parts, row_slices

DEPTH_MULTIPLE = INT8_GROUP
"""The inputs are padded to a multiple of this, so that no loop has a remainder."""


class Storage(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FP8 = 3
    INT8 = 4
    INT4 = 5


_FLOATS = {torch.float32: Storage.FLOAT32, torch.float16: Storage.FLOAT16, torch.bfloat16: Storage.BFLOAT16}
_DTYPES = {storage: dtype for dtype, storage in _FLOATS.items()} | {Storage.FP8: torch.float8_e4m3fn}
_BITS = (32, 16, 16, 8, 8, 4)  # by `Storage`
_WORDS = (Storage.BFLOAT16, Storage.INT8, Storage.INT4)  # Adjacent inputs of these share a 32-bit word.


@dataclass(frozen=True, slots=True)
class PanelFormat:
    storage: Storage
    depth: int
    """The inputs, with their padding."""
    group: int = 0
    """How many inputs share a scale, or 0 without scales."""
    scale_storage: Storage = Storage.FLOAT32
    zero_points: bool = False

    @classmethod
    def of(cls, weights: Sequence[AnyWeight]) -> "PanelFormat":
        first = weights[0]
        depth = first.shape[1] + -first.shape[1] % DEPTH_MULTIPLE
        if not isinstance(first, QuantizedWeight):
            return cls(_common_storage(parts(weights, "values")), depth)
        storage, scales = Storage[first.format.dtype.upper()], _common_storage(parts(weights, "scales"))
        return cls(storage, depth, first.format.group or depth, scales, first.format.zero_points)

    @property
    def groups(self) -> int:
        return -(-self.depth // self.group) if self.group else 0

    @property
    def is_per_channel_int8(self) -> bool:
        return self.storage is Storage.INT8 and self.groups == 1 and not self.zero_points

    @property
    def scales_at(self) -> int:
        return self.depth * PANEL * _BITS[self.storage] // 8

    @property
    def zeros_at(self) -> int:
        return self.scales_at + self.groups * PANEL * _BITS[self.scale_storage] // 8

    @property
    def size(self) -> int:
        """In bytes. Every panel starts on a cache line."""
        end = self.zeros_at + self.groups * PANEL * self.zero_points
        return end + -end % CACHE_LINE


def _common_storage(weights: Sequence[Weight]) -> Storage:
    return _FLOATS.get(common_dtype(weights), Storage.FLOAT32)


def pack(panels: Tensor, form: PanelFormat, weights: Sequence[AnyWeight], gated: bool) -> None:
    """Fill `panels`, which are [panels, bytes], with the weights stacked.

    With `gated` they are a gate and an up weight, and each panel holds LANES gate outputs and the same up outputs.
    """

    def fill(part: str, start: int, convert: Callable[[Tensor], Tensor]) -> None:
        filled = 0
        for rows in (_interleaved if gated else _stacked)(parts(weights, part)):
            packed = convert(rows)
            panels[filled : filled + len(packed), start : start + packed.shape[1]] = packed
            filled += len(packed)

    fill("values", 0, lambda rows: _to_panels(_to_elements(rows, form), by_words=form.storage in _WORDS))
    if form.group:
        fill("scales", form.scales_at, lambda rows: _to_panels(_pad(rows.to(_DTYPES[form.scale_storage]), form.groups)))
    if form.zero_points:
        fill("zeros", form.zeros_at, lambda rows: _to_panels(_pad(rows, form.groups)))


def _pad(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else F.pad(rows, (0, width - rows.shape[1]))


def _pad_rows(rows: Tensor, multiple: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, -len(rows) % multiple)) if len(rows) % multiple else rows


def _stacked(weights: Sequence[Weight]) -> Iterator[Tensor]:
    return (_pad_rows(_movable(rows), PANEL) for _, rows in row_slices(weights, PANEL))


def _interleaved(weights: Sequence[Weight]) -> Iterator[Tensor]:
    for pair in zip(*(row_slices([weight], LANES) for weight in weights), strict=True):
        halves = [_pad_rows(_movable(rows), LANES).unflatten(0, (-1, LANES)) for _, rows in pair]
        yield torch.stack(halves, dim=1).flatten(0, 2)


def _movable(rows: Tensor) -> Tensor:
    """Few of torch's operations take FP8, so it is moved as bytes."""
    return rows.view(torch.uint8) if rows.dtype == torch.float8_e4m3fn else rows


def _to_elements(rows: Tensor, form: PanelFormat) -> Tensor:
    rows = _pad(rows, form.depth)
    match form.storage:
        case Storage.INT4:
            nibbles = (rows + 8).view(torch.uint8)
            return nibbles[:, ::2] | nibbles[:, 1::2] << 4
        case Storage.INT8:
            return rows.view(torch.uint8) ^ 128
        case Storage.FP8:
            return rows
        case _:
            return rows.to(_DTYPES[form.storage])


def _to_panels(rows: Tensor, *, by_words: bool = False) -> Tensor:
    """[panels, bytes]: each PANEL rows transposed, by elements or by words."""
    rows = rows.contiguous().view(torch.int32) if by_words else rows
    return rows.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous().flatten(1).view(torch.uint8)


def unpack_rows(panels: Tensor, form: PanelFormat, rows: Tensor) -> Tensor:
    """Rows of the original weight in float32. Embeddings are read this way, so a tied output layer can share them."""

    def columns(start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return panels[:, start:stop].view(dtype).unflatten(1, (-1, PANEL))[rows // PANEL, :, rows % PANEL].contiguous()

    if form.storage in _WORDS:
        values = columns(0, form.scales_at, torch.int32).view(_DTYPES.get(form.storage, torch.uint8))
    else:
        values = columns(0, form.scales_at, _DTYPES[form.storage])
    if form.storage is Storage.INT4:
        values = torch.stack([values & 15, values >> 4], dim=2).flatten(1)
    if not form.group:
        return values.float()
    zeros: Tensor | int = {Storage.INT4: 8, Storage.INT8: 128}.get(form.storage, 0)
    group_of = torch.arange(form.depth) // form.group
    if form.zero_points:
        zeros += columns(form.zeros_at, form.zeros_at + form.groups * PANEL, torch.int8).float()[:, group_of]
    return (values.float() - zeros) * columns(form.scales_at, form.zeros_at, _DTYPES[form.scale_storage])[:, group_of]
