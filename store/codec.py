"""Payloads and results as bytes. The first byte names the format, so that a later one can live beside it."""

import msgspec

from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import GenerateRequest
from slackwater.core.results import Generation
from slackwater.store.types import Outcome

# Requests are JSON, which carries a client's integers at any size. Results are MessagePack, which carries -inf.
_REQUEST = b"\x01"
_GENERATION = b"\x02"
_FAILURE = b"\x03"

_request = msgspec.json.Decoder(GenerateRequest)
_generation = msgspec.msgpack.Decoder(Generation)
_failure = msgspec.msgpack.Decoder(Failure)


def encode_request(request: GenerateRequest) -> bytes:
    """The prompt comes first, so requests that share a prefix share their first bytes."""
    return _REQUEST + msgspec.json.encode(request)


def decode_request(body: bytes) -> GenerateRequest | Failure:
    """A payload that cannot be read gives its item's failure, so that it cannot block the items behind it."""
    unreadable = Failure(Kind.INTERNAL, "This version of Slackwater cannot read the stored request; submit it again.")
    try:
        return _request.decode(body[1:]) if body[:1] == _REQUEST else unreadable
    except (msgspec.DecodeError, UnicodeDecodeError):
        return unreadable


def encode_outcome(outcome: Outcome) -> tuple[Outcome, bytes]:
    """The outcome as it will be read back, and its bytes. One that cannot be kept must not fail a whole flush."""
    try:
        return outcome, (_FAILURE if isinstance(outcome, Failure) else _GENERATION) + msgspec.msgpack.encode(outcome)
    except UnicodeEncodeError:
        return encode_outcome(Failure(Kind.INTERNAL, "The result was not valid Unicode and could not be stored."))


def decode_outcome(body: bytes) -> Outcome:
    return _generation.decode(body[1:]) if body[:1] == _GENERATION else decode_failure(body)


def decode_failure(body: bytes) -> Failure:
    assert body[:1] == _FAILURE, "the schema's version rules out formats that this code does not know"
    return _failure.decode(body[1:])


def encode_text(text: str) -> bytes:
    """Any string at all, even one with NUL or half of a surrogate pair."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
