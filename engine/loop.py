"""The engine's loop, for decoders and encoders alike: take commands, schedule a step, execute it, send the output."""

import logging
import time
from dataclasses import dataclass
from typing import Any, Protocol

from slackwater.core.errors import Failure
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.execution.executor import Execution, Executor
from slackwater.engine.execution.request_state import RequestState
from slackwater.engine.inputs import Abort, GenerationRequest
from slackwater.engine.messages import Command
from slackwater.engine.outputs import Ending, EngineOutput, EngineStats, TokenOutput
from slackwater.engine.preparation import Preparation, Prepare
from slackwater.engine.scheduling.interface import ScheduledStep, SchedulerInterface
from slackwater.engine.scheduling.policy import StepKind, preempts_queued_work
from slackwater.engine.shared_state import SharedDeviceState

log = logging.getLogger(__name__)

_OTHER_ENGINES_POLL_S = 0.005
_PREPARATION_POLL_S = 0.001
_MEMORY_POLL_S = 0.5


class Link(Protocol):
    """The engine's end of the connection to its worker."""

    def receive(self, timeout_s: float | None) -> list[Any]:
        """What has arrived, waiting up to `timeout_s` for something. Raises EOFError once the worker is gone."""

    def send(self, message: EngineOutput) -> None: ...


@dataclass(slots=True)
class _Step:
    output: ScheduledStep
    execution: Execution[Any]
    published_s: float = 0.0
    """How much of the execution's device time the shared state has been told of."""
    timing_is_valid: bool = True
    """False if this step or the one before it was preempted: a GPU then counts the time of one toward the other."""


class EngineCore:
    def __init__(
        self,
        scheduler: SchedulerInterface[Any, Any, Any],
        executor: Executor[Any, Any],
        link: Link,
        shared_state: SharedDeviceState,
        prepare: Prepare = lambda _: RequestState(),
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._link = link
        self._shared_state = shared_state
        self._preparation = Preparation(prepare)
        self._inbox: list[Command] = []  # Commands wait here during a step, since they could invalidate it.
        self._suspended: _Step | None = None  # the step that was preempted last, which the scheduler may resume
        self._next: _Step | None = None  # the step that was scheduled while the device ran the one before
        self._last_was_preempted = False
        self._sync_s = self._queued_s = 0.0

    def step(self) -> None:
        """Run one step until it ends or is preempted. With nothing to run, wait for a command."""
        scheduler = self._scheduler
        commands, self._inbox = self._inbox + self._link.receive(0), []
        for command in commands:
            self._apply(command)
        if self._preparation.pending:
            self._admit_prepared()
        self._shared_state.publish_sync(scheduler.has_sync)

        started, had_queued = time.monotonic(), scheduler.has_queued
        step, self._next = self._next or self._schedule(), None
        if step is None:
            if any(isinstance(command, Abort) for command in commands):
                self._send([])
            self._wait_for_work()
            scheduler.policy.record(None, time.monotonic() - started, 0.0, had_queued=had_queued)
            return

        try:
            launched = self._launch(step)
        except MemoryError:
            return self._handle_oom(step.output)
        result = self._await_result(step) if launched else None
        self._record_time(step.output, time.monotonic() - started, had_queued)
        step.timing_is_valid &= launched and not self._last_was_preempted
        self._last_was_preempted = not launched
        if launched:
            self._finish(step, result)
        else:
            scheduler.suspend(step.output)
            self._suspended = step

    def _apply(self, command: Command) -> None:
        self._next = None
        match command:
            case Controls():
                self._scheduler.policy.controls = command
            case Abort(request_id):
                self._preparation.cancel(request_id)
                self._abort(request_id)
            case GenerationRequest() if command.grammar or command.images:
                self._preparation.start(command)
            case _:
                self._scheduler.add_request(command)

    def _abort(self, request_id: int) -> None:
        self._scheduler.abort_request(request_id)
        self._executor.remove_request(request_id)

    def _admit_prepared(self) -> None:
        for request, prepared in self._preparation.take_finished():
            if isinstance(prepared, Failure):
                self._send([], ended=((request.id, prepared),))
            else:
                self._executor.add_request(request.id, prepared)
                self._scheduler.add_request(request)
                self._next = None

    def _wait_for_work(self) -> None:
        """Neither a preparation that ends nor another engine that goes idle sends a command, so both are polled."""
        timeout_s = None
        if self._preparation.pending:
            timeout_s = _PREPARATION_POLL_S
        elif self._scheduler.has_queued and not self._scheduler.policy.controls.paused:
            timeout_s = _OTHER_ENGINES_POLL_S
        self._inbox = self._link.receive(timeout_s)

    def _schedule(self) -> _Step | None:
        output = self._scheduler.schedule(time.monotonic(), others_have_sync=self._shared_state.others_have_sync)
        if output and self._suspended and self._suspended.output.step_id == output.step_id:
            self._suspended.output = output
            return self._suspended
        if not self._scheduler.has_queued or (output and output.kind is not StepKind.SYNC):
            self._suspended = None  # It will not be resumed, and it holds activations and image embeddings.
        return _Step(output, self._executor.submit(output)) if output else None

    def _launch(self, step: _Step) -> bool:
        """Hand the step to the device a segment at a time. Returns False if it was preempted before the last."""
        output, has_sync = step.output, self._scheduler.has_sync
        while True:
            try:
                if not step.execution.run_segment():
                    return True
            finally:
                self._publish_device_time(step)
                if has_sync:  # Other engines ignore a publication that is old, and a segment can take long.
                    self._shared_state.publish_sync(True)
            if output.one_segment or (output.kind is StepKind.QUEUED and self._must_preempt()):
                return False

    def _must_preempt(self) -> bool:
        self._inbox += (arrived := self._link.receive(0))
        return (
            any(map(preempts_queued_work, arrived))
            or self._shared_state.others_have_sync
            or self._preparation.has_sync_ready
        )

    def _await_result(self, step: _Step) -> Any:
        """While an executor that answers late is still at work, schedule the next step.

        That step is not launched yet, so a sync request that arrives meanwhile waits for the current one alone. After
        a step under `min_share`, nothing is scheduled early: its duration decides whether the queue is still owed time.
        """
        self._scheduler.advance(step.output)
        if not (step.execution.done() or self._inbox or step.output.kind is StepKind.MIN_SHARE):
            # A suspended step needs no preparing, so the choice to resume it waits until this step's time is recorded.
            following = self._schedule()
            self._next = None if following is self._suspended else following
        result = step.execution.result()
        self._publish_device_time(step)
        return result

    def _publish_device_time(self, step: _Step) -> None:
        device_s = step.execution.device_s
        self._shared_state.add_busy(device_s - step.published_s)
        step.published_s = device_s

    def _record_time(self, output: ScheduledStep, seconds: float, had_queued: bool) -> None:
        queued_s = seconds * self._scheduler.queued_share(output)
        self._scheduler.policy.record(output.kind, seconds, queued_s, had_queued=had_queued)
        self._sync_s, self._queued_s = self._sync_s + seconds - queued_s, self._queued_s + queued_s

    def _finish(self, step: _Step, result: Any) -> None:
        if step is self._suspended:
            self._suspended = None
        device_s = step.execution.device_s if step.timing_is_valid else None
        tokens, ended = self._scheduler.update_from_output(step.output, result, device_s)
        for request_id in [each for each, _ in ended] + [token.request_id for token in tokens if token.finish_reason]:
            self._executor.remove_request(request_id)
        if ended or any(token.finish_reason == "stop" for token in tokens):
            self._next = None  # It was scheduled before this end was known, and may hold the request that ended.
        self._send(tokens, ended=tuple(ended))

    def _handle_oom(self, output: ScheduledStep) -> None:
        """Later steps are smaller. If nothing smaller exists, a sync request is refused and a queued one waits."""
        self._suspended = None
        if (request_id := self._scheduler.handle_oom(output)) is None:
            message = "The device had no memory for a step of %d tokens, so steps are smaller for now."
            log.warning(message, output.num_tokens)
        elif output.kind is StepKind.SYNC:
            self._abort(request_id)
            self._send([], refused=(request_id,))
        else:
            self._inbox += self._link.receive(_MEMORY_POLL_S)

    def _send(self, tokens: list[TokenOutput], refused: tuple[int, ...] = (), ended: tuple[Ending, ...] = ()) -> None:
        computed, blocks = self._scheduler.computed_tokens, self._scheduler.blocks_in_use
        stats = EngineStats(computed[Tier.BATCH], computed[Tier.FLEX], self._sync_s, self._queued_s, blocks)
        self._link.send(EngineOutput(tokens, stats, refused, ended))
