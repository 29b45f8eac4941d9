"""What a model runner needs from the ranks that it shares a model with."""

from slackwater.core.models import Device
from slackwater.engine.execution.devices import free_bytes


class SingleRank:
    labels: tuple[str, ...] = ()

    def free_bytes(self, device: Device) -> int:
        return free_bytes(device)
