"""The executor for a GPU: it launches segments without waiting for them, and times them by CUDA events."""

import math
from collections import deque
from itertools import pairwise
from typing import Any, Generic

import torch

from slackwater.engine.execution.executor import Execution, Result
from slackwater.engine.execution.forward_pass import BoundSegment, ForwardPass, fuse
from slackwater.engine.execution.uniproc_executor import Runner, UniProcExecutor
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.engine.scheduling.policy import StepKind

MAX_IN_FLIGHT = 4
"""Segments of a queued step that the device may hold at once. A sync request that arrives waits for only these."""
_HOST_S_PER_SEQUENCE = 8e-6  # to launch a step's sampler and plan the next step, and about half as much to end one


class CudaExecutor(UniProcExecutor[SchedulerOutput, Result]):
    def __init__(self, runner: Runner[SchedulerOutput, Result], cuda: Any) -> None:
        """`cuda` is `torch.cuda`, for its events."""
        super().__init__(runner)
        self._stream = _TimedStream(cuda)

    def submit(self, output: SchedulerOutput) -> Execution[Result]:
        forward = self._runner.prepare_step(output, self._states)
        return _CudaExecution(forward, self._stream, len(output.chunks), sync=output.kind is StepKind.SYNC)


class _TimedStream:
    """The launches that the device may not have finished yet, each between a pair of events."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._in_flight: deque[tuple[Any, Any, _CudaExecution[Any]]] = deque()
        self.last_step_s = math.inf

    def launch(self, segments: list[BoundSegment], execution: "_CudaExecution[Any]") -> None:
        # Waiting for a blocking event puts the thread to sleep. For any other, it would spin.
        start, end = self._cuda.Event(enable_timing=True), self._cuda.Event(enable_timing=True, blocking=True)
        start.record()
        try:
            fuse(*segments)()
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        end.record()
        self._in_flight.append((start, end, execution))

    def wait(self, leaving: int) -> None:
        """Wait until at most `leaving` launches are in flight, and give each step the time that its own took."""
        while len(self._in_flight) > leaving:
            start, end, execution = self._in_flight.popleft()
            end.synchronize()
            execution.device_s += start.elapsed_time(end) / 1000

    def wait_for(self, execution: "_CudaExecution[Any]") -> None:
        while any(each is execution for *_, each in self._in_flight):
            self.wait(leaving=len(self._in_flight) - 1)


class _CudaExecution(Generic[Result]):
    """The first call launches a few segments, which keep the device busy while the loop ends the step before.

    After that a queued step goes a segment at a time, and a sync step, which is never preempted, in one call.
    A queued step of very many sequences begins and ends with more segments, to cover the host's longer work there.
    """

    def __init__(self, forward: ForwardPass[Result], stream: _TimedStream, sequences: int, *, sync: bool) -> None:
        self.device_s = 0.0
        self._forward, self._stream, self._sync = forward, stream, sync
        self._host_s = sequences * _HOST_S_PER_SEQUENCE
        self._next = 0

    def run_segment(self) -> bool:
        segments = self._forward.segments
        start = 0 if self._forward.overwritten() else self._next
        if start == 0:  # The last segment samples, which needs the grammar masks that follow from the step before.
            self._next = max(min(self._segments_lasting(self._host_s / 2), len(segments) - 1), 1)
        elif self._sync or len(segments) - start + MAX_IN_FLIGHT - 1 <= self._segments_lasting(self._host_s):
            self._next = len(segments)
        else:
            self._next = start + 1
        cuts = (
            range(start, self._next + 1)
            if not self._sync
            else {start, max(self._next - MAX_IN_FLIGHT, start), self._next}
        )
        for first, stop in pairwise(sorted(cuts)):
            self._stream.launch(segments[first:stop], self)
        if self._next == len(segments):
            return False
        # Waiting here lets the loop look for a sync request just before the next launch, not long before it.
        self._stream.wait(leaving=max(self._next - start, MAX_IN_FLIGHT) - 1)
        return True

    def _segments_lasting(self, seconds: float) -> int:
        """Judged by the last whole step's time, and at least `MAX_IN_FLIGHT`."""
        share = min(seconds / self._stream.last_step_s, 1 / 3)
        return max(round(share * len(self._forward.segments)), MAX_IN_FLIGHT)

    def done(self) -> bool:
        return False

    def wait_until_nearly_done(self) -> None:
        """A sync step's last launch has its last few segments. A queued step has only its last few in flight."""
        if self._sync:
            self._stream.wait(leaving=1)

    def result(self) -> Result:
        self._stream.wait_for(self)
        self._stream.last_step_s = self.device_s or math.inf
        return self._forward.result()
