"""The resident memory of a gateway and its sandboxes. It needs Linux."""

import asyncio
import re
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_S = 0.1


class GatewayMemory:
    def __init__(self, serve: psutil.Process) -> None:
        (self._gateway,) = (child for child in serve.children() if child.cmdline()[-1:] == ["gateway"])
        self._folder = Path(f"/proc/{self._gateway.pid}")
        (self._folder / "clear_refs").write_text("5")  # Starts the kernel's record of the peak again.
        self.before_mb = self.peak_mb = self.now_mb()

    def now_mb(self) -> float:
        total = self._gateway.memory_info().rss
        for child in self._gateway.children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_info().rss
        return total / 1e6

    async def watch(self) -> None:
        """The kernel's record catches a spike of the gateway itself that falls between two samples."""
        while True:
            own_peak_kb = int(re.search(r"VmHWM:\s*(\d+)", (self._folder / "status").read_text())[1])
            self.peak_mb = max(self.peak_mb, await asyncio.to_thread(self.now_mb), own_peak_kb * 1024 / 1e6)
            await asyncio.sleep(_SAMPLE_S)
