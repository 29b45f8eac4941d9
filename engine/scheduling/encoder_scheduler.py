"""An encoder's work, and which of it goes into a step."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from slackwater.core.requests import Pooling, Tier
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint

_PADDING, _FREE_PADDING = 0.06, 32  # of a step's tokens, and in tokens


@dataclass(frozen=True, slots=True)
class EncoderLoad:
    checkpoint: EncoderCheckpoint
    board_dir: Path
    device: str
    threads: int | None
    context_length: int


class Text(NamedTuple):
    token_ids: list[int]
    type_ids: list[int]


@dataclass(eq=False, slots=True)
class Job:
    id: int
    tier: Tier
    texts: list[Text]
    pooling: Pooling
    outputs: dict[int, Any] = field(default_factory=dict)


class Row(NamedTuple):
    length: int
    job: int
    number: int


class Line:
    """One tier's texts. A step takes the one whose turn it is, and those nearest to it in length."""

    def __init__(self, take_turns: bool) -> None:
        """With `take_turns`, a large job holds up no small one. Without, jobs finish in their order."""
        self._take_turns = take_turns
        self._by_length: list[Row] = []
        self._by_job: dict[int, deque[Row]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_length)

    def add(self, job: Job) -> None:
        rows = [Row(len(text.token_ids), job.id, number) for number, text in enumerate(job.texts)]
        self._by_job[job.id] = deque(sorted(rows))
        for row in rows:
            insort(self._by_length, row)

    def remove(self, job_id: int) -> None:
        self.finish(list(self._by_job.pop(job_id, ())))

    def finish(self, rows: list[Row]) -> None:
        for row in rows:
            if (at := self._find(row)) is not None:
                del self._by_length[at]

    def next_step(self, most_tokens: int) -> list[Row]:
        """The rows stay in line until they are finished, so a step can be dropped."""
        while True:
            job_id, own = next(iter(self._by_job.items()))
            while own and self._find(own[0]) is None:
                own.popleft()
            if own:
                break
            del self._by_job[job_id]
        if self._take_turns:
            self._by_job[job_id] = self._by_job.pop(job_id)
        rows, low = self._by_length, bisect_left(self._by_length, own[0])
        high, tokens = low + 1, own[0].length
        while True:
            wider = [
                (start, stop) for start, stop in ((low - 1, high), (low, high + 1)) if start >= 0 and stop <= len(rows)
            ]
            options = []
            for start, stop in wider:
                real = tokens + rows[start if start < low else high].length
                padded = rows[stop - 1].length * (stop - start)
                if padded <= min(most_tokens, real * (1 + _PADDING) + _FREE_PADDING):
                    options.append((padded - real, start, stop, real))
            if not options:
                return rows[low:high]
            _, low, high, tokens = min(options)

    def _find(self, row: Row) -> int | None:
        at = bisect_left(self._by_length, row)
        return at if self._by_length[at : at + 1] == [row] else None
