"""An executor takes a scheduler's output and returns the result and the device's time, at once or later.

The engine's loop knows only the two protocols here: not the device, nor how many processes run the model.
"""

from typing import Protocol, TypeVar

from slackwater.engine.execution.request_state import RequestState

Output = TypeVar("Output", contravariant=True)
Result = TypeVar("Result", covariant=True)


class Execution(Protocol[Result]):
    """One step in an executor. Between two segments it may be left, and then resumed or dropped."""

    @property
    def device_s(self) -> float:
        """How long the device is known to have worked on the step so far."""

    def run_segment(self) -> bool:
        """Run or launch the next part of the step. Returns False if that was the last.

        The first part may be launched before the result of the step before has been read, and no later part may.

        Raises `MemoryError` if the device has no room, which leaves the KV of all computed tokens as it was.
        """

    def done(self) -> bool:
        """After the last segment: whether `result` would return without waiting."""

    def wait_until_nearly_done(self) -> None:
        """After the last segment: wait until the device has just enough left to do to cover the next launch."""

    def result(self) -> Result:
        """After the last segment: wait for the device, and return what the step produced."""


class Executor(Protocol[Output, Result]):
    def add_request(self, request_id: int, state: RequestState) -> None:
        """Called only for a request that has a grammar or images, before its first step."""

    def remove_request(self, request_id: int) -> None: ...

    def submit(self, output: Output) -> Execution[Result]:
        """Prepare a step without touching the device, so that this may be called while the step before still runs."""


def run_to_end(execution: Execution[Result]) -> Result:
    while execution.run_segment():
        pass
    return execution.result()
