"""Opens the device that `--device` names."""

import logging
import re

import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import Device
from slackwater.engine.execution.driver import explain_unused_gpu
from slackwater.engine.models.fit import free_host_bytes

log = logging.getLogger(__name__)


def open_device(name: str) -> Device:
    """If the device is a GPU, this also makes it torch's current device. `auto:N` is GPU N, or else the CPU."""
    if name == "cpu":
        return Device("cpu")
    if not torch.cuda.is_available():
        cause = explain_unused_gpu()
        if name.startswith("auto"):
            if cause:
                log.warning("This model runs on the CPU, because %s", cause)
            return Device("cpu")
        if cause:
            raise StartupError(cause)
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartupError(f"torch finds no device cuda:{index}: check the driver, or start with --device cpu.")
    gpu = torch.cuda.get_device_properties(index)
    oldest = min(map(int, re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * gpu.major + gpu.minor < oldest:
        raise StartupError(
            f"torch cannot use this machine's {gpu.name}: its kernels need compute capability {oldest / 10}, and this "
            f"GPU has {gpu.major}.{gpu.minor}. Install a build of torch for an older CUDA, or start with --device cpu."
        )
    torch.cuda.set_device(index)
    return Device("cuda", f"GPU-{gpu.uuid}", f"GPU {index}", gpu.name)


def free_bytes(device: Device) -> int:
    """Counting what torch has cached and is not using."""
    if device.kind == "cpu":
        return free_host_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]
