"""The lines of a batch's input file, and of its result files."""

import hashlib
import io
import json
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import Request
from slackwater.core.results import PoolingOutput, RequestOutput
from slackwater.core.settings import Settings
from slackwater.protocol.common.errors import openai_error
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.json_reader import read_line
from slackwater.protocol.common.limits import MB
from slackwater.protocol.common.sse import json_line
from slackwater.protocol.openai.batch_objects import MAX_LINES, Endpoint, LineError
from slackwater.protocol.openai.completion_objects import ResponseMeta, chat_completion, text_completion
from slackwater.protocol.openai.completions import parse_chat, parse_completion
from slackwater.protocol.openai.embeddings import embedding_list, parse_embedding
from slackwater.protocol.openai.ids import openai_id
from slackwater.protocol.openai.response_objects import response_object
from slackwater.protocol.openai.responses import parse_response

MAX_ERRORS = 100
_ENVELOPE = frozenset(("custom_id", "method", "url", "body", "model", "stream"))
# Joining files on Windows leaves byte-order marks inside, and an end-of-file mark after the last line.
_AROUND_A_LINE = " \t\r\n\ufeff\x1a"


class InvalidFile(Exception):
    def __init__(self, *errors: LineError) -> None:
        self.errors = errors


class Line(NamedTuple):
    number: int
    custom_id: str
    model: str
    body: dict[str, Any] | Failure
    """A `Failure` if the body holds a value that no request may have."""


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def read_lines(
    chunks: Iterator[bytes],
    endpoint: Endpoint,
    settings: Settings,
    pause: Callable[[], None],
    aliases: Mapping[str, str],
) -> Iterator[Line]:
    """Yield the lines up to the first invalid one.

    After that, only collect errors, and raise `InvalidFile` with them. `aliases` has the model that each alias names.
    """
    errors: list[LineError] = []
    digests, numbers, model = bytearray(), array("I"), None
    try:
        for number, text in _texts(chunks, settings.max_request_mb):
            pause()
            if not text:
                continue
            line = _line(number, text, endpoint, settings)
            if isinstance(line, Line) and model and aliases.get(model, model) != aliases.get(line.model, line.model):
                message = f"A file has one model, and the first is `{printable(model)}`."
                line = LineError("mismatched_model", message, "body.model", number)
            if isinstance(line, LineError):
                errors.append(line)
            else:
                model = model or line.model
                digests += hashlib.blake2b(line.custom_id.encode(), digest_size=8).digest()
                numbers.append(number)
            if len(numbers) > MAX_LINES:
                errors.append(
                    LineError("too_many_tasks", f"The file has over {MAX_LINES:,} requests; split it.", None, number)
                )
            if len(errors) >= MAX_ERRORS or len(numbers) > MAX_LINES:
                break
            if not errors and isinstance(line, Line):
                yield line
    except InvalidFile as invalid:
        errors += invalid.errors
    if errors := sorted([*errors, *_duplicate_ids(digests, numbers)], key=lambda error: error.line or 0)[:MAX_ERRORS]:
        raise InvalidFile(*errors)
    if not numbers:
        raise InvalidFile(LineError("empty_file", "The file has no requests; put one on each line.", None, None))


def _texts(chunks: Iterator[bytes], limit_mb: int) -> Iterator[tuple[int, str]]:
    """Yield each line with its number.

    Only LF ends a line. Undecodable bytes become lone surrogates, which `read_line` rejects with the name of their
    field.
    """
    file = io.BufferedReader(_ChunkReader(chunks))
    text, number = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape", "\n"), 0
    try:
        while line := text.readline(limit_mb * MB + 1):
            number += 1
            if len(line) > limit_mb * MB:
                raise InvalidFile(
                    LineError("request_too_large", f"The line is past the limit of {limit_mb} MB.", None, number)
                )
            yield number, line.strip(_AROUND_A_LINE)
    except UnicodeError:
        raise InvalidFile(
            LineError("invalid_json_line", "The file is not text; save it as UTF-8.", None, number + 1)
        ) from None


def _line(number: int, text: str, endpoint: Endpoint, settings: Settings) -> Line | LineError:
    def fault(code: str, param: str | None, message: str) -> LineError:
        return LineError(code, message, param, number)

    refusal = None
    try:
        fields = read_line(text, settings)
    except RequestError as error:
        if (fields := _envelope(text, refusal := error.failure, settings)) is None:
            return fault("invalid_json_line", None, refusal.message)
    if not isinstance(fields, dict):
        return fault("invalid_json_line", None, "The line is not a JSON object; put one request on each line.")
    for name, kind, wanted in (("custom_id", str, "a string"), ("body", dict, "an object")):
        if not isinstance(fields.get(name), kind):
            return fault("missing_required_parameter", name, f"`{name}` must be {wanted}.")
    if str(fields.get("method", "POST")).upper() != "POST":
        return fault("invalid_method", "method", "`method` must be POST.")
    if fields.get("url", endpoint) != endpoint:
        return fault("invalid_url", "url", f"`url` must be the batch's endpoint, {endpoint}.")
    body = fields["body"]
    if not isinstance(named := body.get("model"), str):
        return fault("invalid_request", "body.model", "`body.model` must be the name of a model.")
    if body.get("stream"):
        return fault("streaming_unsupported", "body.stream", "A batch cannot stream; leave `stream` out.")
    return Line(number, fields["custom_id"], named, refusal or body)


def _envelope(text: str, refusal: Failure, settings: Settings) -> dict[str, Any] | None:
    """The line's own fields and its model, if it is well-formed JSON and only a value in its body was refused.

    A line with bytes that are not UTF-8 has none, because then the whole file is in another encoding.
    """
    if refusal.kind is not Kind.INVALID_REQUEST or not (refusal.param or "").startswith("body."):
        return None
    if text.count("[") + text.count("{") > settings.max_json_values:  # This parse has no limits of its own.
        return None
    try:
        text.encode()
        fields = json.loads(
            text, object_pairs_hook=lambda pairs: {key: value for key, value in pairs if key in _ENVELOPE}
        )
        json.dumps(fields, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def _duplicate_ids(digests: bytearray, numbers: "array[int]") -> Iterator[LineError]:
    """Find repeated `custom_id`s by their digests: a set of a million ids would take too much memory."""
    values = np.frombuffer(digests, np.uint64)
    order = values.argsort(kind="stable")
    later = np.flatnonzero(values[order[1:]] == values[order[:-1]])
    for at in later[order[later + 1].argsort()][:MAX_ERRORS]:
        message = f"`custom_id` repeats that of line {numbers[order[at]]}; give each line its own."
        yield LineError("duplicate_custom_id", message, "custom_id", numbers[order[at + 1]])


def request_of(endpoint: Endpoint, body: dict[str, Any] | Failure) -> Request:
    if isinstance(body, Failure):
        raise RequestError.of(body)
    if endpoint == "/v1/embeddings":
        return parse_embedding(body)[1]
    if endpoint == "/v1/responses":
        return parse_response(body).request
    first, *others = (parse_chat if endpoint == "/v1/chat/completions" else parse_completion)(body).requests
    if others:
        raise field_error(("prompt",), "holds several prompts; in a batch, give each a line of its own")
    return first


def result_line(
    endpoint: Endpoint, batch: ResponseMeta, index: int, custom_id: str | None, outcome: RequestOutput | Failure
) -> bytes:
    meta = ResponseMeta(f"{batch.id.replace('-', '')}{index:06x}", batch.created, batch.model)
    line: dict[str, object] = {
        "id": openai_id("batch_req", meta.id),
        "custom_id": custom_id,
        "response": None,
        "error": None,
    }
    if isinstance(outcome, Failure) and outcome.kind in (Kind.CANCELLED, Kind.EXPIRED):
        line["error"] = {"code": f"batch_{outcome.kind}", "message": outcome.message}
    else:
        status, body = openai_error(outcome) if isinstance(outcome, Failure) else (200, _body(endpoint, meta, outcome))
        line["response"] = {"status_code": status, "request_id": meta.id, "body": body}
    return json_line(line) + b"\n"


def _body(endpoint: Endpoint, meta: ResponseMeta, answer: RequestOutput) -> object:
    if isinstance(answer, PoolingOutput):
        return embedding_list(meta.model, answer)
    if endpoint == "/v1/responses":
        return response_object(meta, {}, answer)
    return (chat_completion if endpoint == "/v1/chat/completions" else text_completion)(meta, answer)
