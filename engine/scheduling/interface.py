"""What the engine's loop needs from a scheduler, whether it serves a decoder or an encoder."""

from collections import Counter
from typing import Protocol, TypeVar

from slackwater.core.activity import TargetEstimate
from slackwater.core.requests import Tier
from slackwater.engine.outputs import DecoderOutput, Ending
from slackwater.engine.scheduling.policy import Policy, StepKind


class ScheduledStep(Protocol):
    """The part of a scheduler's output that the loop reads. The rest is for the executor."""

    @property
    def step_id(self) -> int:
        """A step that was suspended has the same id when it is scheduled again."""

    @property
    def kind(self) -> StepKind: ...

    @property
    def num_tokens(self) -> int: ...

    @property
    def one_segment(self) -> bool:
        """Whether the step is to be suspended after each segment, so that the scheduler chooses again."""

    @property
    def may_overlap(self) -> bool:
        """Whether the device may hold this step together with the one before it or the one after it."""


Request = TypeVar("Request", contravariant=True)
Output = TypeVar("Output", bound=ScheduledStep)
Result = TypeVar("Result", contravariant=True)


class SchedulerInterface(Protocol[Request, Output, Result]):
    """A step that is scheduled is then suspended, dropped, or advanced and updated from its result.

    Requests are added and aborted only between launches. A step that has not begun to run may simply be dropped.
    While a step is being launched, the one before it may be updated from its result, which can end its requests.
    """

    policy: Policy
    computed_tokens: Counter[Tier]
    recomputed_tokens: int
    """The part of the queued tiers' `computed_tokens` that was computed again after a preemption."""

    @property
    def has_sync(self) -> bool: ...

    @property
    def has_queued(self) -> bool: ...

    @property
    def blocks_in_use(self) -> int: ...

    def add_request(self, request: Request) -> None: ...

    def abort_request(self, request_id: int) -> None:
        """Does nothing for a request that is not here, such as one that has just finished."""

    def prompt_progress(self, request_id: int) -> tuple[int, int]:
        """How many of the request's prompt tokens are done, and how many of those were cached. 0 if it is not here."""

    def schedule(self, now: float, *, others_have_sync: bool = False) -> Output | None:
        """The next step, or None when nothing may run. `others_have_sync`: another engine here has sync work."""

    def suspend(self, output: Output) -> None:
        """The step was preempted. `schedule` returns it again when queued work may run, if it is still valid."""

    def advance(self, output: Output) -> None:
        """The whole step has been launched. The next one can be scheduled from here on, before this one's result."""

    def update_from_output(
        self, output: Output, result: Result, device_s: float | None
    ) -> tuple[list[DecoderOutput], list[Ending]]:
        """Apply the result of an advanced step. `device_s` is how long it took, if that could be measured."""

    def handle_oom(self, output: Output) -> int | None:
        """Drop a step that the device had no memory for, and make the next ones smaller.

        If the step was already as small as a step can be, returns the id of its one request.
        """

    def only_batch_items(self, output: Output) -> bool:
        """Whether the step has nothing of a sync or flex request."""

    def queued_share(self, output: Output) -> float:
        """The part of the step's time that is spent on queued work."""

    def record_time(self, output: Output, seconds: float) -> None:
        """How long the step took by the clock, with the host's part."""

    def target_estimates(self) -> tuple[TargetEstimate, ...]: ...
