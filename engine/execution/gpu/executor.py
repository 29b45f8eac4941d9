"""The executor for a GPU: it launches segments without waiting for them, and times them by CUDA events."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic

import torch

from slackwater.engine.execution.executor import Execution, Result
from slackwater.engine.execution.forward_pass import ForwardPass
from slackwater.engine.execution.uniproc_executor import Runner, UniProcExecutor
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.engine.scheduling.policy import StepKind

MAX_IN_FLIGHT = 4
"""Segments of a queued step that the device may hold at once. A sync request that arrives waits for only these."""


class CudaExecutor(UniProcExecutor[SchedulerOutput, Result]):
    def __init__(self, runner: Runner[SchedulerOutput, Result], cuda: Any) -> None:
        """`cuda` is `torch.cuda`, for its events."""
        super().__init__(runner)
        self._stream = _TimedStream(cuda)

    def submit(self, output: SchedulerOutput) -> Execution[Result]:
        forward = self._runner.prepare_step(output, self._states)
        return _CudaExecution(forward, self._stream, at_once=output.kind is StepKind.SYNC)


class _TimedStream:
    """The launches that the device may not have finished yet, each between a pair of events."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._in_flight: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def timed(self) -> Iterator[None]:
        start, end = self._cuda.Event(enable_timing=True), self._cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._in_flight.append((start, end))

    def wait(self, leaving: int = 0) -> float:
        """Wait until at most `leaving` launches are in flight. Returns the seconds that those before them took."""
        seconds = 0.0
        while len(self._in_flight) > leaving:
            start, end = self._in_flight.popleft()
            end.synchronize()
            seconds += start.elapsed_time(end) / 1000
        return seconds


class _CudaExecution(Generic[Result]):
    def __init__(self, forward: ForwardPass[Result], stream: _TimedStream, *, at_once: bool) -> None:
        """`at_once` launches all of the segments in the first call, for a step that is never preempted."""
        self.device_s = 0.0
        self._forward, self._stream, self._at_once = forward, stream, at_once
        self._next = 0

    def run_segment(self) -> bool:
        segments = self._forward.segments
        start = 0 if self._forward.overwritten() else self._next
        self._next = len(segments) if self._at_once else start + 1
        try:
            with self._stream.timed():
                for segment in segments[start : self._next]:
                    segment()
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        if self._next == len(segments):
            return False
        # Waiting here lets the loop look for a sync request just before the next launch, not long before it.
        self.device_s += self._stream.wait(leaving=MAX_IN_FLIGHT - 1)
        return True

    def done(self) -> bool:
        return False

    def result(self) -> Result:
        self.device_s += self._stream.wait()
        return self._forward.result()
