"""Server-sent events, and JSON that stays on one line."""

from typing import Protocol

import msgspec

from slackwater.core.errors import Failure
from slackwater.core.results import Delta

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
# JSON allows these raw, but clients that read with `str.splitlines` would cut an event at them.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]
_encode = msgspec.json.Encoder().encode


def json_line(value: object) -> bytes:
    return escape_line_breaks(_encode(value))


def escape_line_breaks(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def sse_event(chunk: object) -> bytes:
    return b"data: %b\n\n" % json_line(chunk)


class EventWriter(Protocol):
    def write(self, delta: Delta) -> bytes:
        """The events for one delta. The delta that carries the usage ends the stream."""

    def fail(self, failure: Failure) -> bytes:
        """End the stream early. Some clients look only at `error` and others only at the finish reason."""
