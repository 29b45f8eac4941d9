"""Opens the device that `--device` names."""

import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import Device
from slackwater.engine.models.fit import free_host_bytes


def open_device(name: str) -> Device:
    """If the device is a GPU, this also makes it torch's current device. `auto:N` is GPU N, or else the CPU."""
    if name == "cpu" or (name.startswith("auto") and not torch.cuda.is_available()):
        return Device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartupError(f"torch finds no device cuda:{index}: check the driver, or start with --device cpu.")
    torch.cuda.set_device(index)
    gpu = torch.cuda.get_device_properties(index)
    return Device("cuda", f"GPU-{gpu.uuid}", f"GPU {index}", gpu.name)


def free_bytes(device: Device) -> int:
    """Counting what torch has cached and is not using."""
    if device.kind == "cpu":
        return free_host_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]
