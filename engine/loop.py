"""The engine's loop: take commands, plan a step, run it, report."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Final, Literal, Protocol

from slackwater.core.errors import Failure
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.execution.sampler import Sample
from slackwater.engine.messages import Abort, Command, EngineOutput, EngineStats, Token
from slackwater.engine.preparation import Preparation
from slackwater.engine.scheduling.scheduler import Chunk, Scheduler, SchedulerOutput
from slackwater.engine.scheduling.sequence import Sequence
from slackwater.engine.shared_state import SharedDeviceState

log = logging.getLogger(__name__)

_BOARD_POLL_S = 0.005
_PREPARATION_POLL_S = 0.001
_MEMORY_POLL_S = 0.5


LAUNCHED: Final = "launched"
Progress = Generator[Literal["launched"] | None, None, list[Sample]]
"""A step under way. A device that works on its own yields `LAUNCHED` once it has been given all of the step. Up to its
first yield, such a step only prepares: it reads no token and does not touch the device."""


class Steps(Protocol):
    def step(self, chunks: list[Chunk]) -> Progress: ...


class Link(Protocol):
    def receive(self, timeout_s: float | None) -> list[Any]:
        """What has arrived, waiting up to `timeout_s` for something. Raises EOFError once the worker is gone."""

    def send(self, message: EngineOutput) -> None: ...


@dataclass(slots=True)
class _Step:
    plan: SchedulerOutput
    progress: Progress
    seconds: float = 0.0
    timed_truly: bool = True
    """False if it gave way or followed one that did: on a GPU, their times then run into each other."""
    sampled: list[Sequence] | None = None
    """Set once the scheduler has advanced past it."""


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Steps,
        link: Link,
        board: SharedDeviceState,
        clock: Callable[[], float] = time.monotonic,
        prepare: Callable[[Sequence], None] = lambda _: None,
    ) -> None:
        """`clock` times the device's work."""
        self._clock = clock
        self._preparation = Preparation(prepare)
        self._scheduler = scheduler
        self._runner = runner
        self._link = link
        self._board = board
        self._sequences: dict[int, Sequence] = {}
        self._inbox: list[Command] = []  # what arrives during a step waits here, so that the plan stays true
        self._left: _Step | None = None  # the step that last gave way
        self._gave_way = False
        self._ready: _Step | None = None  # the step that was prepared while the last one ran
        self._tokens: Counter[Tier] = Counter()
        self._sync_s = self._queued_s = 0.0

    def turn(self) -> None:
        """Run one step, or as much of it as runs before it gives way, or wait for a command."""
        scheduler = self._scheduler
        commands, self._inbox = self._inbox + self._link.receive(0), []
        for command in commands:
            self._apply(command)
        if self._preparation.pending:
            self._admit_prepared()
        self._board.post_sync(bool(scheduler.sync))

        started, clock_started = time.monotonic(), self._clock()
        step, self._ready = None if commands else self._ready, None
        plan = step.plan if step else self._plan()
        if plan is None:
            if any(isinstance(command, Abort) for command in commands):
                self._report([])
            yielding = bool(scheduler.queued) and not scheduler.controls.paused
            wait_s = _PREPARATION_POLL_S if self._preparation.pending else _BOARD_POLL_S if yielding else None
            self._inbox = self._link.receive(wait_s)
            scheduler.spent(None, time.monotonic() - started)
            return

        if step is None:
            step = self._left if self._left and self._left.plan is plan else _Step(plan, self._runner.step(plan.chunks))
        try:
            samples = self._run(step)
        except MemoryError:
            return self._make_do(plan)
        seconds = time.monotonic() - started
        step.seconds += self._clock() - clock_started
        scheduler.spent(plan, seconds)
        queued_s = seconds * scheduler.queued_share(plan)
        self._sync_s, self._queued_s = self._sync_s + seconds - queued_s, self._queued_s + queued_s
        step.timed_truly &= not self._gave_way and samples is not None
        self._gave_way = samples is None
        if samples is None:
            scheduler.suspended, self._left = plan, step
        else:
            self._finish(step, samples)

    def _plan(self) -> SchedulerOutput | None:
        return self._scheduler.plan(time.monotonic(), device_wanted=self._board.others_have_sync)

    def _prepare_next(self) -> None:
        """It is only prepared, never launched, so whatever arrives meanwhile waits for no more than this step."""
        if self._inbox or (plan := self._plan()) is None:
            return
        if self._left and self._left.plan is plan:
            self._scheduler.suspended = plan
        else:
            self._ready = _Step(plan, self._runner.step(plan.chunks))
            next(self._ready.progress)

    def _admit_prepared(self) -> None:
        for sequence, failure in self._preparation.take_finished():
            if failure:
                del self._sequences[sequence.id]
                self._report([], ended=((sequence.id, failure),))
            else:
                self._scheduler.add(sequence)
                self._ready = None

    def _apply(self, command: Command) -> None:
        match command:
            case Sequence():
                self._sequences[command.id] = command
                (self._preparation.start if command.grammar or command.pictures else self._scheduler.add)(command)
            case Abort(sequence_id):
                if sequence := self._sequences.pop(sequence_id, None):
                    preparing = sequence in self._preparation.pending
                    (self._preparation.cancel if preparing else self._scheduler.remove)(sequence)
            case Controls():
                self._scheduler.controls = command

    def _run(self, step: _Step) -> list[Sample] | None:
        """None if the step gave way."""
        mark, gives_way, has_sync = self._clock(), step.plan.gives_way, bool(self._scheduler.sync)
        while True:
            try:
                launched = next(step.progress) == LAUNCHED
            except StopIteration as done:
                samples: list[Sample] = done.value
                return samples
            finally:
                before, mark = mark, self._clock()
                self._board.add_busy(mark - before)
            if has_sync:
                self._board.post_sync(True)
            if launched:
                step.sampled = self._scheduler.advance(step.plan)
                if not step.plan.forced:  # What comes after that depends on how long it takes.
                    self._prepare_next()
            elif gives_way:
                arrived = self._link.receive(0)
                self._inbox += arrived
                if any(map(is_urgent, arrived)) or self._board.others_have_sync or self._preparation.has_sync_ready:
                    return None

    def _make_do(self, plan: SchedulerOutput) -> None:
        """With no room for even one row, a sync request is refused. A queued one goes to the back, and waits."""
        self._left = None
        if (sequence := self._scheduler.out_of_memory(plan)) is None:
            log.warning(
                "The device had no memory for a step of %d rows, so steps are smaller for now.", plan.shape.rows
            )
        elif sequence.sync:
            del self._sequences[sequence.id]
            self._report([], refused=(sequence.id,))
        else:
            self._scheduler.add(sequence)
            self._inbox += self._link.receive(_MEMORY_POLL_S)

    def _finish(self, step: _Step, samples: list[Sample]) -> None:
        scheduler, plan = self._scheduler, step.plan
        if step.timed_truly and not any(sequence.tiles for sequence, rows in plan.chunks if rows > 1):
            scheduler.times.observe(plan.shape, step.seconds)
        for sequence, rows in plan.chunks:
            self._tokens[sequence.tier] += rows
        sampled = scheduler.advance(plan) if step.sampled is None else step.sampled
        results = scheduler.settle(sampled, [sample.token_id for sample in samples])
        tokens, failed = [], []
        for sample, (sequence, finish_reason) in zip(samples, results, strict=True):
            if finish_reason and sequence.guide and sequence.guide.failure:
                failed.append((sequence.id, sequence.guide.failure))
            else:
                tokens.append(Token(sequence.id, sample, finish_reason, sequence.cached_tokens))
            if finish_reason:
                del self._sequences[sequence.id]
            if finish_reason == "stop":
                self._ready = None
        self._report(tokens, ended=tuple(failed))

    def _report(
        self, tokens: list[Token], refused: tuple[int, ...] = (), ended: tuple[tuple[int, Failure], ...] = ()
    ) -> None:
        cache = self._scheduler.cache
        queued_tokens = self._tokens[Tier.BATCH], self._tokens[Tier.FLEX]
        tally = EngineStats(*queued_tokens, self._sync_s, self._queued_s, len(cache.blocks) - cache.unused)
        self._link.send(EngineOutput(tokens, tally, refused, ended))


def is_urgent(command: object) -> bool:
    return getattr(command, "tier", None) is Tier.SYNC or (isinstance(command, Controls) and command.paused)
