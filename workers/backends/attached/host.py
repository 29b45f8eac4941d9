"""The device under an attached server, where that is on this machine, so that the gate can watch it."""

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pynvml

from slackwater.core.attachments import Attachment
from slackwater.core.errors import StartupError
from slackwater.core.models import Device
from slackwater.core.settings import Settings
from slackwater.workers.gate.cpu import CpuProbe
from slackwater.workers.gate.nvml import NvmlProbe
from slackwater.workers.gate.policy import Probe, Reading
from slackwater.workers.gate.processes import THIS_MACHINE, OwnProcesses, service_names

_ENGINES = ("vllm", "sglang", "llama")
_CUDA_DEVICE_FILE = "/dev/nvidia-uvm"
"""A process that has a CUDA context has this file mapped."""


class HostProbe:
    def __init__(
        self, attachment: Attachment, settings: Settings, supervisor_pid: int, busy_s: Callable[[], float]
    ) -> None:
        self._attachment, self._settings, self._supervisor_pid, self._busy_s = (
            attachment,
            settings,
            supervisor_pid,
            busy_s,
        )
        self._server = _listener(attachment)
        self.device = _device(attachment, settings.device, self._server)
        self._probe = self._open()

    def sample(self) -> Reading | None:
        if self._server and not self._server.is_running():
            if (restarted := _listener(self._attachment)) is None:
                return None
            self._server = restarted
            self._probe = self._open()
        return self._probe.sample() if self._probe else None

    def memory(self) -> tuple[int, int] | None:
        return self._probe.memory() if self._probe else None

    def _open(self) -> Probe | None:
        if self.device.kind == "remote":
            return None
        own = OwnProcesses(
            self._supervisor_pid, service_names(self._settings), self._server.pid if self._server else None
        )
        return CpuProbe(own) if self.device.kind == "cpu" else NvmlProbe(self.device.uuid, self._busy_s, own)


def _listener(attachment: Attachment) -> psutil.Process | None:
    """The attached server's process, if it is local. None behind a proxy or a tunnel, which hides the real one."""
    parts = urlsplit(attachment.root)
    with suppress(psutil.Error):
        for each in psutil.net_connections("tcp") if parts.hostname in THIS_MACHINE else ():
            if each.pid and each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == parts.port:
                process = psutil.Process(each.pid)
                return process if any(name in " ".join(process.cmdline()[:3]).lower() for name in _ENGINES) else None
    return None


def _device(attachment: Attachment, asked: str, server: psutil.Process | None) -> Device:
    if asked.startswith("cuda"):
        try:
            pynvml.nvmlInit()
            return _gpu(int(asked.partition(":")[2] or 0))
        except pynvml.NVMLError as error:
            raise StartupError(f"NVML finds no device {asked} ({error}); leave --device out.") from None
    unseen = Device("remote", attachment.root, attachment.root)
    if server is None:
        return unseen
    with suppress(pynvml.NVMLError, psutil.Error):
        pynvml.nvmlInit()
        processes = [server, *server.children(recursive=True)]
        count = pynvml.nvmlDeviceGetCount() if asked == "auto" else 0
        for index in range(count):
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index))
            if {process.pid for process in processes} & {process.pid for process in users}:
                return _gpu(index)
        # In a container NVML may give the host's process ids, and so cannot tell which of several GPUs the server has.
        if count and any(map(_uses_cuda, processes)):
            return _gpu(0) if count == 1 else unseen
    return Device("cpu")


def _uses_cuda(process: psutil.Process) -> bool:
    return any(mapping.path == _CUDA_DEVICE_FILE for mapping in process.memory_maps())


def _gpu(index: int) -> Device:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    return Device("cuda", pynvml.nvmlDeviceGetUUID(handle), f"GPU {index}", pynvml.nvmlDeviceGetName(handle))
