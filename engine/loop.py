"""The engine's loop, for decoders and encoders alike: take commands, schedule a step, execute it, send the output."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from slackwater.core.activity import TargetEstimate
from slackwater.core.errors import Failure, Kind
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.execution.executor import Execution, Executor
from slackwater.engine.execution.grammar import GrammarPool
from slackwater.engine.execution.request_state import RequestState, TileState
from slackwater.engine.inputs import Abort, GenerationRequest
from slackwater.engine.kv_connector import KVConnector
from slackwater.engine.messages import Aborted, Command, LiveWork, TransferCommand
from slackwater.engine.outputs import DecoderOutput, Ending, EngineOutput, EngineStats
from slackwater.engine.preparation import Preparation, Prepare
from slackwater.engine.scheduling.interface import ScheduledStep, SchedulerInterface
from slackwater.engine.scheduling.policy import StepKind, preempts_queued_work
from slackwater.engine.shared_state import SharedDeviceState

log = logging.getLogger(__name__)

_OTHER_ENGINES_POLL_S = 0.005
_PREPARATION_POLL_S = 0.001
_MEMORY_POLL_S = 0.5
_OOM_ATTEMPTS = 3
_ESTIMATE_EVERY_S = 1.0

_NEVER_FITS = Failure(
    Kind.TOO_LARGE, "This request ran out of device memory each time, although others fit; make it smaller."
)


class Link(Protocol):
    """The engine's end of the connection to its worker."""

    def receive(self, timeout_s: float | None) -> list[Any]:
        """What has arrived, waiting up to `timeout_s` for something. Raises EOFError once the worker is gone."""

    def send(self, message: EngineOutput | LiveWork | Aborted) -> None: ...


@dataclass(slots=True)
class _Step:
    output: ScheduledStep
    execution: Execution[Any]
    published_s: float = 0.0
    """How much of the execution's device time the shared state has been told of."""
    was_preempted: bool = False
    """Then its time says little of its cost, since a step in CUDA graphs may start again."""
    live: bool = False
    """Whether it has anything of a sync or flex request."""
    had_queued: bool = False


class EngineCore:
    def __init__(
        self,
        scheduler: SchedulerInterface[Any, Any, Any],
        executor: Executor[Any, Any],
        link: Link,
        shared_state: SharedDeviceState,
        prepare: Prepare = lambda _: [],
        grammars: GrammarPool | None = None,
        memory_is_free: Callable[[], bool] = lambda: False,
        kv_connector: KVConnector | None = None,
    ) -> None:
        """`memory_is_free` says whether the device has the memory that was set aside for steps."""
        self._scheduler = scheduler
        self._executor = executor
        self._link = link
        self._shared_state = shared_state
        self._preparation = Preparation(prepare)
        self._grammars = grammars
        self._memory_is_free = memory_is_free
        self._kv_connector = kv_connector
        self._last_step_s = 0.0
        self._ooms: Counter[int] = Counter()  # by request id: how often it alone did not fit in free memory
        self._live_work = False
        self._inbox: list[Command] = []  # Commands wait here during a step, since they could invalidate it.
        self._suspended: _Step | None = None  # the step that was preempted last, which the scheduler may resume
        self._next: _Step | None = None  # the step that was scheduled while the device ran the one before
        self._in_flight: _Step | None = None  # the step that has been launched whole, and has not been finished
        self._recorded_at = time.monotonic()
        self._estimates: tuple[TargetEstimate, ...] = ()
        self._estimated_at = 0.0
        self._sync_s = self._queued_s = 0.0

    def step(self) -> None:
        """Run or launch one step, unless it is preempted. With nothing to run, wait for a command.

        An executor that answers late gets the start of each step before the last one's result is read, so that the
        device has work while the host does its part.
        """
        scheduler = self._scheduler
        commands, self._inbox = self._inbox + self._link.receive(0), []
        for command in commands:
            self._apply(command)
        if self._preparation.pending:
            self._admit_prepared()
        if self._grammars:
            self._grammars.poll()
        self._shared_state.publish_sync(has_sync := scheduler.has_sync)
        if has_sync and self._next and self._next.output.kind is StepKind.QUEUED and self._next.output.num_tokens:
            self._next = None  # A sync request's grammar mask has arrived since it was scheduled.
        if self._kv_connector and self._kv_connector.has_copies and self._copy_blocks(self._kv_connector):
            return

        had_queued = scheduler.has_queued
        step, self._next = self._next or self._schedule(), None
        if self._in_flight and (step is None or step is self._suspended or not step.output.may_overlap):
            return self._finish_in_flight()  # Its result may change what is to run, so that is scheduled again.
        if step is None:
            if any(isinstance(command, Abort) for command in commands):
                self._send([])
            self._wait_for_work()
            scheduler.policy.record(None, self._unrecorded_s(), 0.0, had_queued=had_queued)
            return

        step.live, step.had_queued = not scheduler.only_batch_items(step.output), had_queued
        self._report_live_work(
            step.live or self._preparation.has_live or bool(self._in_flight and self._in_flight.live)
        )
        try:
            launched = self._launch(step)
        except MemoryError:
            self._finish_in_flight()
            self._handle_oom(step.output)
            self._unrecorded_s()
            return
        if launched:
            self._after_launch(step)
        else:
            self._record_time(step)
            scheduler.suspend(step.output)
            self._suspended, step.was_preempted = step, True

    def _apply(self, command: Command) -> None:
        if getattr(command, "tier", None) is not Tier.BATCH:  # A batch item can wait for the step after.
            self._next = None
        if getattr(command, "tier", Tier.BATCH) is not Tier.BATCH:
            self._report_live_work(True)
        if self._kv_connector and isinstance(command, TransferCommand):
            return self._kv_connector.apply(command)
        match command:
            case Controls():
                self._scheduler.policy.controls = command
            case Abort(request_id, report):
                if report:
                    self._link.send(Aborted(request_id, *self._scheduler.prompt_progress(request_id)))
                self._preparation.cancel(request_id)
                self._abort(request_id)
            case GenerationRequest() if command.images:
                self._preparation.start(command)
            case GenerationRequest() if command.grammar:
                self._admit(command, [])
            case _:
                self._scheduler.add_request(command)

    def _copy_blocks(self, connector: KVConnector) -> bool:
        """Returns True if the next step should wait for more copies."""
        self._next = None  # An import may take the blocks of a queued sequence that is in it.
        self._finish_in_flight()
        self._report_live_work(True)
        started = time.monotonic()
        more = connector.copy(self._last_step_s)
        self._shared_state.add_busy(seconds := time.monotonic() - started)
        self._sync_s, self._recorded_at = self._sync_s + seconds, self._recorded_at + seconds
        return more

    def _abort(self, request_id: int) -> None:
        self._scheduler.abort_request(request_id)
        self._executor.remove_request(request_id)
        del self._ooms[request_id]

    def _report_live_work(self, running: bool) -> None:
        if running != self._live_work:
            self._live_work = running
            self._link.send(LiveWork(running))

    def _admit(self, request: GenerationRequest, tiles: list[TileState]) -> None:
        matcher = self._grammars.matcher(request) if self._grammars and request.grammar else None
        self._executor.add_request(request.id, RequestState(matcher, tiles))
        self._scheduler.add_request(request)

    def _admit_prepared(self) -> None:
        for request, prepared in self._preparation.take_finished():
            if isinstance(prepared, Failure):
                self._send([], ended=((request.id, prepared),))
            else:
                self._admit(request, prepared)
                self._next = None

    def _wait_for_work(self) -> None:
        """No command announces a mask, a preprocessed image or another engine that goes idle, so those are polled."""
        timeout_s = None
        if self._kv_connector and self._kv_connector.holds_blocks:
            self._shared_state.mark_alive()  # Queued work may be waiting for those blocks.
        if self._kv_connector and self._kv_connector.has_copies:
            timeout_s = 0.0
        elif self._grammars and self._grammars.pending:
            timeout_s = _PREPARATION_POLL_S
            self._shared_state.mark_alive()
        elif self._preparation.pending:
            timeout_s = _PREPARATION_POLL_S
        elif self._scheduler.has_queued and not self._scheduler.policy.controls.paused:
            timeout_s = _OTHER_ENGINES_POLL_S
        self._inbox = self._link.receive(timeout_s)

    def _schedule(self) -> _Step | None:
        output = self._scheduler.schedule(time.monotonic(), others_have_sync=self._shared_state.others_have_sync)
        if output and self._suspended and self._suspended.output.step_id == output.step_id:
            self._suspended.output = output
            return self._suspended
        if not self._scheduler.has_queued or (output and output.num_tokens and output.kind is not StepKind.SYNC):
            self._suspended = None  # It will not be resumed, and it holds activations and image embeddings.
        return _Step(output, self._executor.submit(output)) if output else None

    def _launch(self, step: _Step) -> bool:
        """Hand the step to the device a segment at a time. Returns False if it was preempted before the last."""
        output, has_sync = step.output, self._scheduler.has_sync
        while True:
            try:
                more = step.execution.run_segment()
            finally:
                self._publish_device_time(step)
                if has_sync:  # Other engines ignore a publication that is old, and a segment can take long.
                    self._shared_state.publish_sync(True)
            self._finish_in_flight()
            if not more:
                return True
            if output.one_segment or (output.kind is StepKind.QUEUED and self._must_preempt(has_sync)):
                return False

    def _must_preempt(self, had_sync: bool) -> bool:
        self._inbox += (arrived := self._link.receive(0))
        if self._grammars:
            self._grammars.poll()
        return (
            any(map(preempts_queued_work, arrived))
            or self._shared_state.others_have_sync
            or self._preparation.has_sync_ready
            or (self._scheduler.has_sync and not had_sync)
        )

    def _after_launch(self, step: _Step) -> None:
        """The next step is scheduled now and launched as late as possible, so that a new request can still join it."""
        self._scheduler.advance(step.output)
        self._in_flight = step
        if step is self._suspended:
            self._suspended = None
        if step.execution.done() or not step.output.may_overlap:
            return self._finish_in_flight()
        if not self._inbox:
            self._next = self._schedule()
        step.execution.wait_until_nearly_done()

    def _publish_device_time(self, step: _Step) -> None:
        device_s = step.execution.device_s
        self._shared_state.add_busy(device_s - step.published_s)
        step.published_s = device_s

    def _unrecorded_s(self) -> float:
        """The time since this was last called."""
        before, self._recorded_at = self._recorded_at, time.monotonic()
        return max(self._recorded_at - before, 0.0)

    def _record_time(self, step: _Step) -> None:
        output, seconds = step.output, self._unrecorded_s()
        self._last_step_s = seconds if output.kind is StepKind.SYNC else 0.0
        queued_s = seconds * self._scheduler.queued_share(output)
        self._scheduler.record_time(output, seconds)
        self._scheduler.policy.record(output.kind, seconds, queued_s, had_queued=step.had_queued)
        self._sync_s, self._queued_s = self._sync_s + seconds - queued_s, self._queued_s + queued_s

    def _finish_in_flight(self) -> None:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        result = step.execution.result()
        for each in filter(None, (step, self._suspended)):  # A suspended step's last launches have ended by now too.
            self._publish_device_time(each)
        self._record_time(step)
        device_s = None if step.was_preempted else step.execution.device_s
        tokens, ended = self._scheduler.update_from_output(step.output, result, device_s)
        for request_id in [each for each, _ in ended] + [token.request_id for token in tokens if token.finish_reason]:
            self._abort(request_id)
        self._send(tokens, ended=tuple(ended))
        if self._kv_connector:
            self._kv_connector.report_progress()

    def _handle_oom(self, output: ScheduledStep) -> None:
        """Later steps are smaller. If nothing smaller exists, a sync request is refused.

        A queued one waits while another program holds the memory, and fails if the memory is there.
        """
        self._suspended = None
        if (request_id := self._scheduler.handle_oom(output)) is None:
            message = "The device had no memory for a step of %d tokens, so steps are smaller for now."
            log.warning(message, output.num_tokens)
        elif output.kind is StepKind.SYNC:
            self._abort(request_id)
            self._send([], refused=(request_id,))
        elif not self._memory_is_free():
            self._inbox += self._link.receive(_MEMORY_POLL_S)
        else:
            self._ooms[request_id] += 1
            if self._ooms[request_id] == _OOM_ATTEMPTS:
                self._abort(request_id)
                self._send([], ended=((request_id, _NEVER_FITS),))

    def _send(self, tokens: list[DecoderOutput], refused: tuple[int, ...] = (), ended: tuple[Ending, ...] = ()) -> None:
        computed, blocks = self._scheduler.computed_tokens, self._scheduler.blocks_in_use
        if self._recorded_at - self._estimated_at >= _ESTIMATE_EVERY_S or not self._estimates:
            self._estimates, self._estimated_at = self._scheduler.target_estimates(), self._recorded_at
        totals = computed[Tier.BATCH], computed[Tier.FLEX], self._sync_s, self._queued_s
        stats = EngineStats(*totals, blocks, self._estimates, self._scheduler.recomputed_tokens)
        self._link.send(EngineOutput(tokens, stats, refused, ended))
