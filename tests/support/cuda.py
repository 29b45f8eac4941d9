"""A stand-in for `torch.cuda` on the CPU, where Triton's interpreter runs the kernels.

Its graphs are as unforgiving as real ones. A replay repeats the captured operations on the very same tensors with the
very same arguments and runs no Python of the model's, and memory that an operation left empty is filled with NaN
or -1.
"""

import time
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from slackwater.engine.execution.gpu import sampler_check
from slackwater.kernels.gpu import attention_plan, backend, check


class Graph(TorchDispatchMode):
    capturing = None

    def capture_begin(self, pool, error_mode="global"):
        self.calls, self._launch, backend.launch = [], backend.launch, self._record_launch
        Graph.capturing = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        backend.launch, Graph.capturing = self._launch, None

    def _record_launch(self, *arguments, **constants):
        self.calls.append(lambda: self._launch(*arguments, **constants))

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for the device"
        result = operation(*arguments, **(options or {}))
        if "empty" in operation.__name__:
            self.calls.append(lambda: result.fill_(torch.nan if result.is_floating_point() else -1))
        elif not operation.is_view:
            self.calls.append(lambda: tree_map(torch.Tensor.copy_, result, operation(*arguments, **(options or {}))))
        return result

    def replay(self):
        with _disable_current_modes():
            for call in self.calls:
                call()


class CapturableGroup:
    """Gloo in the place of NCCL. A collective inside a capture sends nothing until the graph is replayed."""

    def __init__(self, gloo):
        self.all_reduce, self.gather = (partial(self._launch, each) for each in (gloo.all_reduce, gloo.gather))

    def _launch(self, collective, x):
        if Graph.capturing:
            Graph.capturing.calls.append(partial(collective, x))
        else:
            collective(x)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.at, self.awaited = None, False

    def record(self):
        self.at = time.perf_counter()

    def synchronize(self):
        self.awaited = True

    def query(self):
        return True

    def elapsed_time(self, end):
        assert end.awaited, "the device may not have reached this event"
        return 1000 * (end.at - self.at)


class CudaOnCpu:
    CUDAGraph, Event, Stream, stream = Graph, Event, object, nullcontext

    def __init__(self, free_bytes=4 << 20, peak_bytes=0):
        self.mem_get_info = lambda: (free_bytes, 2 * free_bytes)
        self.memory_allocated, self.max_memory_allocated = lambda: 0, lambda: peak_bytes

    def synchronize(self):
        pass

    empty_cache = reset_peak_memory_stats = graph_pool_handle = synchronize


def spare_the_interpreter(setattr=setattr):
    """Shrink the start-up check and the splits, which tests/kernels covers."""
    setattr(check.disagreements, "__defaults__", ([(3, 1)],))
    setattr(attention_plan, "MOST_SPLITS", 1)
    setattr(sampler_check.disagreements, "__defaults__", (1,))
    setattr(sampler_check, "_STEPS", sampler_check._STEPS[:1])


ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
CUDA = torch.cuda if ON_GPU else CudaOnCpu()
