"""Workers AI's older stream format, which has the text in `response` instead of `choices`."""

from msgspec import UNSET, Struct, UnsetType

from slackwater.core.errors import Failure
from slackwater.core.extra_fields import ExtraFields
from slackwater.core.results import Delta
from slackwater.protocol.common.errors import WorkersAIError
from slackwater.protocol.common.sse import DONE, sse_event
from slackwater.protocol.openai.completion_objects import ChunkChoice, MessageDelta, TokenUsage
from slackwater.protocol.openai.extra_fields import with_extra_fields


class ResponseChunk(Struct, gc=False):
    """Workers AI's older chunk. Only the last has `choices`, with the finish reason and never any text."""

    response: str
    choices: list[ChunkChoice] | UnsetType = UNSET
    usage: TokenUsage | UnsetType = UNSET
    error: WorkersAIError | UnsetType = UNSET


class LegacyWriter:
    """Writes the older format, which carries only the text of one choice. Extra fields come in its last chunk."""

    def __init__(self) -> None:
        self._extra = ExtraFields()

    def write(self, delta: Delta) -> bytes:
        if delta.extra:
            self._extra.extend(delta.extra)
        events = sse_event(ResponseChunk(delta.text)) if delta.text else b""
        if delta.usage is None:
            return events
        ending = ChunkChoice(0, MessageDelta(), None, delta.finish_reason)
        last = ResponseChunk("", [ending], TokenUsage.of(delta.usage))
        return events + sse_event(with_extra_fields(last, [self._extra])) + DONE

    def fail(self, failure: Failure) -> bytes:
        ending = ChunkChoice(0, MessageDelta(), None, "error")
        return sse_event(ResponseChunk("", [ending], error=WorkersAIError.of(failure))) + DONE
