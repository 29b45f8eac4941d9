"""The wire between a worker and its engine process: pickles, over a socket pair that only those two hold.

The worker first sends the engine's config, which is answered by `EngineReady` or a `StartupError`. After that it sends
`Command`s, and the engine sends `EngineOutput`s and `LiveWork`.
"""

from dataclasses import dataclass

from slackwater.core.models import Controls, Device
from slackwater.engine.inputs import Abort, GenerationRequest, PoolingRequest

Command = GenerationRequest | PoolingRequest | Abort | Controls


@dataclass(frozen=True, slots=True)
class EngineReady:
    device: Device
    context_length: int
    kv_tokens: int
    engine_index: int
    """Which entry of the `SharedDeviceState` this engine writes."""
    ranks: tuple[str, ...] = ()
    """The label of each rank's device, if the model is divided among several. `device` is rank 0's."""


@dataclass(frozen=True, slots=True)
class LiveWork:
    """Whether the engine is working on a sync or flex request. If it dies then, no batch item is to blame."""

    running: bool
