"""Makes a request's seed crash the process that runs it, or run it out of memory. No known input does either.

Python loads this in each process that has it on its path.
"""

import os
import sys

KILLS_ENGINE, OUT_OF_MEMORY, KILLS_WORKER = 6_660_001, 6_660_002, 6_660_003


def _break_engine() -> None:
    from slackwater.engine.execution.uniproc_executor import UniProcExecutor

    submit = UniProcExecutor.submit

    def no_memory() -> bool:
        raise MemoryError

    def faulty_submit(self, output):
        seeds = {chunk.sampling.params.seed for chunk in output.chunks if chunk.sampling}
        if KILLS_ENGINE in seeds:
            os._exit(1)
        execution = submit(self, output)
        if OUT_OF_MEMORY in seeds:
            execution.run_segment = no_memory
        return execution

    UniProcExecutor.submit = faulty_submit


def _break_worker() -> None:
    from slackwater.workers.backends.attached.backend import AttachedBackend

    generate = AttachedBackend.generate

    def faulty_generate(self, request, *arguments, **options):
        if request.sampling.seed == KILLS_WORKER:
            os._exit(1)
        return generate(self, request, *arguments, **options)

    AttachedBackend.generate = faulty_generate


if sys.orig_argv[-2:] == ["slackwater.cli.child", "engine"]:
    _break_engine()
elif sys.orig_argv[-2:] == ["slackwater.cli.child", "attached"]:
    _break_worker()
