"""The executor for a model runner in the engine's own process."""

import time
from collections.abc import Mapping
from typing import Generic, Protocol

import torch

from slackwater.engine.execution.executor import Execution, Output, Result
from slackwater.engine.execution.forward_pass import ForwardPass
from slackwater.engine.execution.request_state import RequestState


class Runner(Protocol[Output, Result]):
    def prepare_step(self, output: Output, states: Mapping[int, RequestState]) -> ForwardPass[Result]: ...


class UniProcExecutor(Generic[Output, Result]):
    """Each segment has ended by the time that it returns, so the result is there at once."""

    def __init__(self, runner: Runner[Output, Result]) -> None:
        self._runner = runner
        self._states: dict[int, RequestState] = {}

    def add_request(self, request_id: int, state: RequestState) -> None:
        self._states[request_id] = state

    def remove_request(self, request_id: int) -> None:
        if (state := self._states.pop(request_id, None)) and state.matcher:
            state.matcher.close()

    def submit(self, output: Output) -> Execution[Result]:
        return _BlockingExecution(self._runner.prepare_step(output, self._states))


class _BlockingExecution(Generic[Result]):
    def __init__(self, forward: ForwardPass[Result]) -> None:
        self.device_s = 0.0
        self._forward = forward
        self._next = 0

    def run_segment(self) -> bool:
        started = time.perf_counter()
        try:
            self._forward.segments[self._next]()
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        finally:
            self.device_s += time.perf_counter() - started
        self._next += 1
        return self._next < len(self._forward.segments)

    def done(self) -> bool:
        return True

    def wait_until_nearly_done(self) -> None:
        pass

    def result(self) -> Result:
        return self._forward.result()
