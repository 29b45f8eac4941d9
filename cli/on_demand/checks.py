"""Downloads an on-demand model, and refuses now what would otherwise fail at its first load, perhaps days later."""

import shutil
from dataclasses import replace

from slackwater.core.errors import StartupError
from slackwater.core.models import ModelInfo
from slackwater.core.settings import Settings
from slackwater.engine.models.checkpoint import Checkpoint, fetch_any, read_config
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.models.fit import require_fit
from slackwater.engine.models.parallel import Parallelism

_MAKE_ROOM = "restart with a lower --memory-share for the models that are always on"


def fetch_on_demand(settings: Settings, name: str, memory_share: float | None) -> Checkpoint | EncoderCheckpoint:
    """`memory_share` is what the models that are always on leave of a device. None if they leave nothing."""
    device, parallelism = "cuda" if settings.devices else settings.device, Parallelism.of(settings)
    config = read_config(name, settings.quantize)
    # On a CPU, a share is only of the KV cache's budget.
    if device.startswith("cuda") or (device == "auto" and shutil.which("nvidia-smi")):
        if memory_share is None:
            raise StartupError(f"There is no GPU memory left for {name}; {_MAKE_ROOM}.")
        weight_bytes, available = require_fit(name, config, device, parallelism) if config else (0, None)
        if available is not None and weight_bytes >= available * memory_share:
            raise StartupError(
                f"The model {name} needs {weight_bytes / 1e9:,.1f} GB for its weights, but on-demand models have "
                f"{available * memory_share / 1e9:,.1f} GB of the GPU; {_MAKE_ROOM}."
            )
    return fetch_any(name, device=device, quantize=settings.quantize, parallelism=parallelism)


def served_info(checkpoint: Checkpoint | EncoderCheckpoint, settings: Settings) -> ModelInfo:
    longest = checkpoint.info.context_length
    return replace(checkpoint.info, context_length=min(longest, settings.context_length or longest))
