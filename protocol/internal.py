"""The gateway-to-worker wire.

The gateway POSTs one `Call` to its `path` with `Authorization: Bearer <internal token>`. The worker answers 200
with frames: deltas up to the one that carries the usage, or a `Failure` at any point, which ends the stream. A refusal
(no capacity, a prompt past the context limit) is a `Failure` as the first frame. Any other status, or a stream that
ends early, means the worker is broken. Closing the connection cancels the call, and a gateway that stops reading for
too long finds a `Failure` after the frames that were on their way.

To stop a call and learn what it used, the gateway POSTs the response's `CALL_ID_HEADER` to `ABORT_PATH` and reads on.
Unless the call had already finished, its response ends with a `Failure` whose frame also has the partial usage, as does
that of a call that was not being read. Release 73b6fa9 sends no such header, and ignores that part of a frame.

A frame is a 4-byte length and that many bytes of MessagePack, which unlike JSON carries a log probability of -inf.
While it has nothing to say the worker sends empty frames, so silence means that it is frozen or its host is gone.

During a rolling upgrade the two ends are different releases, so the fields are spelled out here and in `core.records`.
"""

import struct
from typing import Any, Generic, Literal, TypeVar

import msgspec

from slackwater.core.errors import Failure
from slackwater.core.records import (
    DeltaRecord,
    EncodeRequestRecord,
    FailureRecord,
    GenerateRequestRecord,
    TokenUsageRecord,
    request_record,
)
from slackwater.core.requests import EncodeRequest, GenerateRequest, Request, Tier
from slackwater.core.results import Delta, Usage, invalid_result, invalid_value
from slackwater.core.versions import unknown_field

GENERATE_PATH, ENCODE_PATH = "/generate", "/encode"
TOKENIZER_PATH = "/tokenizer"
"""A worker of release 73b6fa9 answers it with 404."""
PATHS = frozenset({GENERATE_PATH, ENCODE_PATH, TOKENIZER_PATH})
ABORT_PATH = "/abort"
CALL_ID_HEADER = "slackwater-call-id"
CONTENT_TYPE = "application/vnd.msgpack"
LOAD_HEADER = "slackwater-load"
"""A response header: how many requests of this one's tier the worker held when it arrived, from all gateways."""
DRAINING = 503
EMPTY_FRAME = bytes(4)
KEEP_ALIVE_S = 2.0

TokenizerRoute = Literal["/tokenize", "/detokenize", "count"]


class TokenizerRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A request for a model's tokenizer. The answer is one delta, whose text is JSON: an attached server's own, or for
    `count` the number of tokens in a chat's prompt.
    """

    route: TokenizerRoute
    body: bytes
    """A JSON object, without `model`."""
    headers: dict[str, str]
    """The client's trace context."""

    @classmethod
    def count(cls, chat: Request) -> "TokenizerRequest":
        return cls("count", msgspec.json.encode(request_record(chat)), {})

    def chat(self) -> GenerateRequest:
        """What a `count` is about."""
        return msgspec.json.decode(self.body, type=GenerateRequestRecord).load()

    @property
    def choices(self) -> int:
        return 1

    @property
    def characters(self) -> int:
        return len(self.body)


LiveRequest = Request | TokenizerRequest
R = TypeVar("R", bound=LiveRequest, covariant=True)


class Call(msgspec.Struct, Generic[R], frozen=True):
    request: R
    tier: Tier
    account: str
    reject_if_busy: bool = False
    """Fail with `Kind.NO_CAPACITY` instead of waiting for a slot."""
    stream: bool = True
    """False when the client does not stream: the worker may then send all its frames in one write, at the end."""
    model: str | None = None
    """A worker rejects a call for another model, which was meant for an earlier worker at the same address."""
    request_id: str | None = None
    prefill_url: str | None = None
    """The prefill replica that a decode replica may ask to compute the prompt. Older workers ignore it."""

    @property
    def path(self) -> str:
        if isinstance(self.request, TokenizerRequest):
            return TOKENIZER_PATH
        return ENCODE_PATH if isinstance(self.request, EncodeRequest) else GENERATE_PATH


class _CallRecord(msgspec.Struct):
    request: Any
    tier: Tier
    account: str
    reject_if_busy: bool = False
    stream: bool = True
    model: str | None = None
    request_id: str | None = None
    prefill_url: str | msgspec.UnsetType = msgspec.UNSET


class _Frame(msgspec.Struct, array_like=True, gc=False):
    delta: DeltaRecord | None
    failure: FailureRecord | None
    partial_usage: TokenUsageRecord | None = None


_LENGTH = struct.Struct(">I")
_encode = msgspec.msgpack.Encoder().encode
_requests: dict[str, type[Any]] = {GENERATE_PATH: GenerateRequestRecord, ENCODE_PATH: EncodeRequestRecord}
_decode_call = msgspec.msgpack.Decoder(_CallRecord).decode
_decode_frame = msgspec.msgpack.Decoder(_Frame).decode


def encode_call(call: Call[LiveRequest]) -> bytes:
    request = call.request if isinstance(call.request, TokenizerRequest) else request_record(call.request)
    options = call.reject_if_busy, call.stream, call.model, call.request_id, call.prefill_url or msgspec.UNSET
    return _encode(_CallRecord(request, call.tier, call.account, *options))


def decode_call(body: bytes, path: str = GENERATE_PATH) -> Call[LiveRequest]:
    """Raises `msgspec.DecodeError` for anything that this release's `encode_call` did not write.

    That includes a request with a field from a newer release, which the gateway then takes to another worker.
    """
    try:
        sent = _decode_call(body)
    except (UnicodeDecodeError, RecursionError) as error:
        raise msgspec.DecodeError("The call is not valid MessagePack.") from error
    return Call(
        request=_read_request(sent.request, path),
        tier=sent.tier,
        account=sent.account,
        reject_if_busy=sent.reject_if_busy,
        stream=sent.stream,
        model=sent.model,
        request_id=sent.request_id,
        prefill_url=sent.prefill_url or None,
    )


def _read_request(sent: Any, path: str) -> LiveRequest:
    if path == TOKENIZER_PATH:
        return msgspec.convert(sent, TokenizerRequest)
    if (field := unknown_field(_requests[path], sent)) is not None:
        raise msgspec.ValidationError(f"The request has the unknown field {field[:100]!r}.")
    request: Request = msgspec.convert(sent, _requests[path]).load()
    return request


def encode_frame(event: Delta | Failure, partial_usage: Usage | None = None) -> bytes:
    frame = (DeltaRecord.of(event), None) if isinstance(event, Delta) else (None, FailureRecord.of(event))
    body = _encode((*frame, TokenUsageRecord.of(partial_usage)) if partial_usage else frame)
    return _LENGTH.pack(len(body)) + body


class FrameReader:
    """Turns a byte stream, cut anywhere, back into events."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.partial_usage: Usage | None = None
        """What the call had used, if it was aborted and its `Failure` has been read."""

    def feed(self, data: bytes) -> list[Delta | Failure]:
        """Return the events that `data` completes. A frame that is not valid becomes a `Failure`, which is the last."""
        buffer = self._buffer
        buffer += data
        events: list[Delta | Failure] = []
        offset = 0
        while (start := offset + _LENGTH.size) <= len(buffer):
            end = start + _LENGTH.unpack_from(buffer, offset)[0]
            if end > len(buffer):
                break
            if end > start:
                events.append(self._read_frame(buffer[start:end]))
                if isinstance(events[-1], Failure):
                    buffer.clear()
                    return events
            offset = end
        del buffer[:offset]
        return events

    def _read_frame(self, body: bytearray) -> Delta | Failure:
        """A worker may pass on whatever an attached server sent, and its usage goes into the ledger and rate limits."""
        try:
            frame = _decode_frame(body)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            return invalid_result(error)
        if frame.delta is not None:
            delta = frame.delta.load()
            return invalid_result(cause) if (cause := invalid_value(delta)) else delta
        if frame.partial_usage and not invalid_value(Delta(usage=(usage := frame.partial_usage.load()))):
            self.partial_usage = usage
        return frame.failure.load() if frame.failure else invalid_result("an empty frame")
