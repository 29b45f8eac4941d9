"""The gateway, on a socket that is already listening."""

import ctypes
import gc
import math
import platform
import socket
import sys
import threading
import time

import psutil
import uvicorn

from slackwater.app.connection import Connection
from slackwater.app.main import create_app
from slackwater.cli.child import SendToParent
from slackwater.core.settings import Settings
from slackwater.store import Store

_KEEP_ALIVE_S = 75
"""Longer than the 60 s for which common proxies keep a connection."""
_SWITCH_INTERVAL_S = 0.001
"""The event loop may wait this long for the GIL after each system call, while a thread parses or renders."""
_TRIM_EVERY_S = 2.0
_COLLECT_PAST_BYTES = 48 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, report: SendToParent) -> None:
        super().__init__(config)
        self._report = report

    async def main_loop(self) -> None:
        # A full collection holds the GIL for as long as it takes to walk everything that was imported.
        gc.freeze()
        self._report("ready")
        await super().main_loop()


def _keep_heap_small() -> None:
    """glibc keeps freed memory in a heap for each thread, so a burst of large bodies would stay resident for good."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)

    def trim() -> None:
        process = psutil.Process()
        lowest = process.memory_info().rss
        while True:
            cpu_s = time.process_time()
            time.sleep(_TRIM_EVERY_S)
            idle, resident = time.process_time() - cpu_s < _TRIM_EVERY_S / 10, process.memory_info().rss
            # A request that ends in an exception leaves its buffers in reference cycles, and an idle process never
            # collects those.
            if idle and resident > lowest + _COLLECT_PAST_BYTES:
                gc.collect()
            lowest = min(lowest, resident)
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="heap-trimmer", daemon=True).start()


def run(report: SendToParent, settings: Settings, listener_fd: int) -> None:
    _keep_heap_small()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    with Store(settings.store_url, settings.redis_url) as store:
        config = uvicorn.Config(
            create_app(settings, store),
            lifespan="on",
            http=Connection.with_timeout(settings.client_timeout_s),
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(settings.drain_s),
        )
        _Server(config, report).run([socket.socket(fileno=listener_fd)])
