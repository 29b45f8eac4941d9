"""JSON in pieces, for results that hold many vectors. As floats and then as text, vectors grow thirteenfold."""

import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, TypeVar

import msgspec

from slackwater.core.results import PoolingOutput

T = TypeVar("T")

_WHOLE_BYTES = 32 << 10
_GAP = re.compile(rb"\0+")


class _WithGaps(PoolingOutput):
    """Each vector is written as one NUL for each of its numbers. JSON holds no NUL otherwise."""

    def floats(self) -> list[Any]:
        gaps = {size: msgspec.Raw(bytes(size // 4)) for size in set(map(len, self.vectors))}
        return [gaps[len(vector)] for vector in self.vectors]


def vector_bytes(outcome: object) -> int:
    return sum(map(len, outcome.vectors)) if isinstance(outcome, PoolingOutput) else 0


def json_pieces(outcome: T, encode: Callable[[T], bytes]) -> Iterator[bytes]:
    """The bytes of `encode(outcome)`, with only one vector at a time turned into text."""
    if not isinstance(outcome, PoolingOutput) or vector_bytes(outcome) <= _WHOLE_BYTES or not all(outcome.vectors):
        yield encode(outcome)
        return
    with_gaps: Any = _WithGaps(*(getattr(outcome, field.name) for field in fields(outcome)))
    first, *others = _GAP.split(encode(with_gaps))
    yield first
    # There are no gaps in the base64 form.
    for vector, after in zip(outcome.vectors, others, strict=False):
        yield msgspec.json.encode(array("f", vector).tolist()) + after
