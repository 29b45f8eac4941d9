"""Loads a model on the CPU and prints the time and memory that it took, as JSON. `load_memory` runs this script.

It needs Linux and glibc. It imports nothing from benchmarks/, so that it can run on an earlier commit's code.
"""

import ctypes
import gc
import json
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from slackwater import engine
from slackwater.engine.environment import ENGINE_ENV


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def resident_bytes() -> int:
    """After freed memory has gone back to the kernel, so that what loading left behind does not count as the model."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes("VmRSS")


def measure(model: str, kv_cache_mb: int, place: list[str]) -> dict[str, float]:
    """`place` is empty, or has the rank, the number of ranks, "tensor" or "expert", and the file where they meet."""
    import slackwater.kernels.cpu.backend  # noqa: F401  Numba belongs to the baseline, not to the model.

    if Path(engine.__file__).with_name("runner.py").exists():  # the layout of 73b6fa9
        from slackwater.engine.checkpoint import fetch
        from slackwater.engine.messages import Load as EngineConfig
        from slackwater.engine.runner import load_runner
    else:
        from slackwater.engine.config import EngineConfig
        from slackwater.engine.execution.loading import load_runner
        from slackwater.engine.models.checkpoint import fetch

    config = EngineConfig(fetch(model), Path(), device="cpu", kv_cache_mb=kv_cache_mb)
    if place:
        from slackwater.engine.config import ParallelConfig

        rank, ranks, way, file = place
        config = replace(config, parallel=ParallelConfig(int(ranks), int(rank), way == "expert", Path(file)))
    baseline = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, VmHWM, to the current size.
    started = time.perf_counter()
    _runner = load_runner(config)  # The name keeps the model in memory until it has been measured.
    seconds, peak = time.perf_counter() - started, status_bytes("VmHWM")
    return {"peak_mb": (peak - baseline) / 1e6, "resident_mb": (resident_bytes() - baseline) / 1e6, "seconds": seconds}


if __name__ == "__main__":
    if ENGINE_ENV.keys() - os.environ.keys():  # glibc reads the engine's malloc settings only as a process starts.
        os.execve(sys.executable, sys.orig_argv, ENGINE_ENV | dict(os.environ))
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), sys.argv[3:])))
