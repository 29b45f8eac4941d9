"""Runs at the start of every Python process that a test starts, because conftest.py puts this folder on PYTHONPATH.

With its default settings, the garbage collector takes up to a third of the time of a process that imports the service's
libraries and exits. The tests start hundreds of those.
"""

import atexit
import gc
import sys

gc.set_threshold(50_000)


@atexit.register
def _skip_the_last_collection() -> None:
    if "triton" not in sys.modules:  # Triton reports every object that is left uncollected as a leak.
        gc.freeze()
