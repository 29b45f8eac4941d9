"""The wire between a worker and its engine process: pickles, over a socket pair that only those two hold.

The worker first sends the engine's config, which is answered by `EngineReady` or a `StartupError`. After that it sends
`Command`s, and the engine sends `EngineOutput`s.
"""

import pickle
import struct
from dataclasses import dataclass

from slackwater.core.models import Controls, Device
from slackwater.engine.inputs import Abort, GenerationRequest, PoolingRequest

HEADER = struct.Struct("<I")  # the length of the pickle that follows

Command = GenerationRequest | PoolingRequest | Abort | Controls


@dataclass(frozen=True, slots=True)
class EngineReady:
    device: Device
    context_length: int
    kv_tokens: int
    engine_index: int
    """Which entry of the `SharedDeviceState` this engine writes."""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class FrameDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[object]:
        """The messages that `data` completes."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[HEADER.size : end]))
            del self._buffer[:end]
        return messages
