"""An encoder's loop. Sync work goes first, and a queued step gives way to it and goes on later."""

import time
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slackwater.core.models import Controls
from slackwater.core.requests import Pooling, Tier
from slackwater.engine.execution.sampler import Floats
from slackwater.engine.loop import Link, is_urgent
from slackwater.engine.messages import Abort, EngineOutput, EngineStats
from slackwater.engine.scheduling.encoder_scheduler import Job, Line, Row, Text
from slackwater.engine.scheduling.min_share import MinShare
from slackwater.engine.shared_state import SharedDeviceState

Encode = Callable[[list[Text], list[Pooling]], Generator[None, None, Floats]]

_POLL_S = 0.005
_REGROW = 1.01  # how much the cap on a step recovers after each step that did not run out of memory


@dataclass(slots=True)
class _Step:
    tier: Tier
    rows: list[Row]
    progress: Generator[None, None, Floats]


class EncoderEngine:
    def __init__(self, encode: Encode, step_tokens: int, link: Link, board: SharedDeviceState) -> None:
        self._encode, self._link, self._board = encode, link, board
        self._step_tokens = step_tokens
        self._most_tokens = float(step_tokens)
        self._lines = {tier: Line(take_turns=tier is Tier.SYNC) for tier in Tier}
        self._jobs: dict[int, Job] = {}
        self._inbox: list[Any] = []
        self._left: _Step | None = None
        self._controls, self._share = Controls(), MinShare()
        self._tokens: Counter[Tier] = Counter()
        self._sync_s = self._queued_s = 0.0

    def turn(self) -> None:
        commands, self._inbox = self._inbox + self._link.receive(0), []
        for command in commands:
            self._apply(command)
        lines, started = self._lines, time.monotonic()
        self._board.post_sync(bool(lines[Tier.SYNC]))
        queued = [] if self._controls.paused else [tier for tier in (Tier.FLEX, Tier.BATCH) if lines[tier]]
        forced = bool(queued) and self._share.due
        step = None
        if lines[Tier.SYNC] and not forced:
            step = self._step(Tier.SYNC)
        elif forced or (queued and not self._board.others_have_sync):
            step, self._left = self._left or self._step(queued[-1 if forced else 0]), None
        if step:
            self._run(step, one_piece=forced)
        else:
            self._inbox = self._link.receive(_POLL_S if queued else None)
        seconds = time.monotonic() - started
        queued_s = seconds if step and step.tier is not Tier.SYNC else 0.0
        self._sync_s, self._queued_s = self._sync_s + (seconds - queued_s) * bool(step), self._queued_s + queued_s
        if queued:
            self._share.record(self._controls, seconds, queued_s, forced)

    def _apply(self, command: Job | Abort | Controls) -> None:
        match command:
            case Job():
                self._jobs[command.id] = command
                self._lines[command.tier].add(command)
            case Abort(job_id):
                if job := self._jobs.pop(job_id, None):
                    self._lines[job.tier].remove(job_id)
            case Controls():
                self._controls = command

    def _step(self, tier: Tier) -> _Step:
        rows = self._lines[tier].next_step(int(self._most_tokens))
        texts = [self._jobs[row.job].texts[row.number] for row in rows]
        return _Step(tier, rows, self._encode(texts, [self._jobs[row.job].pooling for row in rows]))

    def _run(self, step: _Step, one_piece: bool) -> None:
        while True:
            mark = time.monotonic()
            try:
                next(step.progress)
            except StopIteration as done:
                return self._finish(step, done.value)
            except MemoryError:
                return self._make_do(step)
            finally:
                self._board.add_busy(time.monotonic() - mark)
            if step.tier is Tier.SYNC:
                self._board.post_sync(True)
                continue
            self._inbox += (arrived := self._link.receive(0))
            if one_piece or any(map(is_urgent, arrived)) or self._board.others_have_sync:
                self._left = step
                return None

    def _make_do(self, step: _Step) -> None:
        """With no room for even one text, a sync request is refused, and a queued one waits."""
        self._most_tokens = sum(row.length for row in step.rows) / 2
        if len(step.rows) == 1 and step.tier is Tier.SYNC:
            self._apply(Abort(step.rows[0].job))
            self._report(refused=(step.rows[0].job,))
        elif len(step.rows) == 1:
            self._inbox += self._link.receive(100 * _POLL_S)

    def _finish(self, step: _Step, outputs: Floats) -> None:
        self._most_tokens = min(self._most_tokens * _REGROW + 1, self._step_tokens)
        self._lines[step.tier].finish(step.rows)
        ended = []
        for row, output in zip(step.rows, outputs, strict=True):
            self._tokens[step.tier] += row.length
            if job := self._jobs.get(row.job):
                job.outputs[row.number] = output
                if len(job.outputs) == len(job.texts):
                    ended.append((job.id, np.stack([job.outputs[number] for number in range(len(job.texts))])))
                    self._apply(Abort(job.id))
        self._report(ended=tuple(ended))

    def _report(self, refused: tuple[int, ...] = (), ended: tuple[tuple[int, Any], ...] = ()) -> None:
        tally = EngineStats(self._tokens[Tier.BATCH], self._tokens[Tier.FLEX], self._sync_s, self._queued_s)
        self._link.send(EngineOutput([], tally, refused, ended))
