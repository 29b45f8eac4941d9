"""Workers AI's `ai/run`: one route whose body is a sync request, a submit or a poll."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from slackwater.core.requests import EncodeRequest, Forwarded, GenerateRequest, Image, Request
from slackwater.core.results import Choice, PoolingOutput, RequestOutput
from slackwater.core.schedule import Schedule
from slackwater.core.settings import Settings
from slackwater.protocol.common.body import Body, optional, required, validate
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.generation import ChatFields, first_unsupported, read_forwarded, unsupported_error
from slackwater.protocol.common.images import data_of, data_url, is_data_url, size_of
from slackwater.protocol.common.json_reader import read_object
from slackwater.protocol.common.messages import MESSAGES, Message, Messages
from slackwater.protocol.common.options import CallOptions, RequestOptions
from slackwater.protocol.common.schedule import ScheduleFields
from slackwater.protocol.common.tools import read_schema
from slackwater.protocol.openai.completion_objects import ChatCompletion, ResponseMeta, TokenUsage, chat_choices
from slackwater.protocol.openai.extra_fields import with_extra_fields
from slackwater.protocol.workers_ai.embeddings import EncodeInput, encode_output, is_encode_input

T = TypeVar("T")

_DEFAULT_TEMPERATURE = 0.6
_ONLY_FOR_BATCHES = ("not_before", "completion_window")
"""Clients of vLLM also send a `priority` with single requests, where it is ignored."""


class RunInput(ChatFields):
    """One request, with either `prompt` or `messages`."""

    prompt: str | None = optional("a string that is not empty; it becomes one user message", min_length=1)
    messages: Messages | None = optional(MESSAGES, min_length=1)
    raw: bool | None = optional("true or false; true sends `prompt` to the model without the chat template")
    temperature: float | None = optional(f"a number from 0 to 5; the default is {_DEFAULT_TEMPERATURE}", ge=0, le=5)
    external_reference: str | None = optional("a string; a queued request's result carries it back")
    image: str | Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(fail_fast=True)] | None = optional(
        "an image file in base64, as a data URL or as a list of bytes; it goes before the last message's text"
    )


class _Flags(Body):
    queueRequest: bool | None = optional("true or false; the same as the query parameter")
    options: CallOptions | None = optional('an object such as {"queueRequest": true}')
    webhook_url: str | None = optional("an http or https URL; it is told when the batch is queued and when it ends")
    webhook_secret: str | None = optional("a string that starts with whsec_; without it, the account's secret signs")


class SubmitBody(_Flags, ScheduleFields):
    """A batch to queue. It needs `queueRequest=true`."""

    requests: list[RunInput | EncodeInput] = required('a list of one or more requests such as {"prompt": "Hello"}')


class PollBody(Body):
    """Asks for a batch's status, or for its results once it has ended."""

    request_id: str = required("a string, as the submit returned it")


class BindingBody(Body):
    inputs: RunInput | EncodeInput | SubmitBody | PollBody = required("what the REST route takes as its body")
    options: CallOptions | None = optional('an object such as {"queueRequest": true}')


_PER_ITEM = {*RunInput.model_fields, *EncodeInput.model_fields} - {
    "prompt_cache_key",
    "options",
    "rejectIfBusy",
    "service_tier",
    "stream",
    "stream_options",
}


class SubmittedItems:
    """A submit's valid requests, kept as bytes: as objects, 100,000 of them would cause long GC pauses."""

    _decode: Callable[[bytes], Any] = msgspec.msgpack.Decoder(
        tuple[GenerateRequest | None, EncodeRequest | None, str | None]
    ).decode

    def __init__(self) -> None:
        self._encoded: list[bytes] = []

    def add(self, value: Any, at: FieldPath) -> None:
        body, request = read_request(value, at)
        either = (None, request) if isinstance(request, EncodeRequest) else (request, None)
        self._encoded.append(msgspec.msgpack.encode((*either, body.external_reference)))

    def __len__(self) -> int:
        return len(self._encoded)

    def __iter__(self) -> Iterator[tuple[Request, str | None]]:
        """Each request with its external reference."""
        for generate, encode, reference in map(self._decode, self._encoded):
            yield generate or encode, reference


@dataclass(frozen=True, slots=True)
class ParsedSync:
    request: Request
    request_options: RequestOptions


@dataclass(frozen=True, slots=True)
class ParsedSubmit:
    items: SubmittedItems
    webhook_url: str | None = field(repr=False)
    webhook_secret: str | None = field(repr=False)
    schedule: Schedule


@dataclass(frozen=True, slots=True)
class ParsedPoll:
    request_id: str


def parse_run(
    chunks: Iterable[bytes],
    query: Mapping[str, str],
    settings: Settings,
    pause: Callable[[], None] = lambda: None,
    within: str | None = None,
) -> ParsedSync | ParsedSubmit | ParsedPoll:
    """Parse the body of an `ai/run` request.

    `pause` is called after each item of a batch. `within` names the field that holds the input, for Workers AI's
    binding, which nests it.
    """
    items = SubmittedItems()

    def add(index: int, value: Any) -> None:
        items.add(value, ("requests", index))
        for name in _ONLY_FOR_BATCHES:
            if value.get(name) is not None:
                raise field_error(("requests", index, name), "is for the whole batch; move it beside `requests`")
        pause()

    fields = read_object(chunks, settings, add, within)
    if fields.get("request_id") is not None:
        return ParsedPoll(validate(PollBody, fields).request_id)

    flags = validate(_Flags, fields)
    if not (query_flag(query, "queueRequest") or flags.queueRequest or (flags.options and flags.options.queueRequest)):
        for name in ("requests", "webhook_url", "webhook_secret", *_ONLY_FOR_BATCHES):
            if fields.get(name) is not None:
                raise field_error((name,), "is only for queued work; add ?queueRequest=true to the URL")
        body, request = read_request(fields, ())
        return ParsedSync(request, body.request_options)

    schedule = validate(ScheduleFields, fields).schedule()
    if fields.get("requests") is None:
        items.add({name: value for name, value in fields.items() if name not in ScheduleFields.model_fields}, ())
    else:
        validate(SubmitBody, fields)
        if unsupported := first_unsupported(fields):
            raise unsupported_error(unsupported)
        if misplaced := [name for name, value in fields.items() if name in _PER_ITEM and value is not None]:
            raise field_error((misplaced[0],), "has no effect beside `requests`; move it into each item")
        if not items:
            raise field_error(("requests",), 'is empty; send at least one request, such as {"prompt": "Hello"}')
    if flags.webhook_secret is not None and flags.webhook_url is None:
        raise field_error(("webhook_secret",), "needs `webhook_url`; send both or neither")
    return ParsedSubmit(items, flags.webhook_url, flags.webhook_secret, schedule)


def query_flag(query: Mapping[str, str], name: str) -> bool:
    value = query.get(name, "false")
    if value.lower() not in ("true", "1", "false", "0"):
        raise field_error((name,), f'in the URL must be true or false, but it is "{printable(value, 40)}"')
    return value.lower() in ("true", "1")


def read_request(value: Any, at: FieldPath) -> tuple[RunInput | EncodeInput, Request]:
    if is_encode_input(value):
        to_encode = validate(EncodeInput, value, at)
        return to_encode, to_encode.request(at, to_encode.forwarded(value))
    body = validate(RunInput, value, at)
    return body, _request(body, at, read_forwarded(value))


def _request(body: RunInput, at: FieldPath, forwarded: Forwarded) -> GenerateRequest:
    if body.messages is not None and body.prompt is not None:
        raise field_error(at, "has both `prompt` and `messages`; send only one of them")
    if body.messages is None and body.prompt is None:
        raise field_error(at, "has neither `prompt` nor `messages`; send one of them")
    if body.raw:
        if body.messages or body.tools or body.image or body.continue_final_message:
            raise field_error((*at, "raw"), "works only with `prompt`, and without tools or an image; leave it out")
        sampling, schema = body.chat_sampling(at, _DEFAULT_TEMPERATURE), read_schema(body.response_format, at)
        return GenerateRequest(text=body.prompt, sampling=sampling, schema=schema, forwarded=forwarded)
    messages = body.messages or [Message(role="user", content=body.prompt)]
    request = body.chat(messages, at, forwarded, _DEFAULT_TEMPERATURE)
    if body.image is None:
        return request
    image = Image(_image_url(body.image, (*at, "image")), len(messages) - 1, 0)
    return replace(request, images=tuple(sorted((image, *request.images), key=lambda each: each.message)))


def _image_url(image: str | list[int], at: FieldPath) -> str:
    if isinstance(image, str):
        data = data_of(image if is_data_url(image) else f"data:;base64,{image}", at)
    else:
        data = bytes(image)
    size_of(data, at)
    return data_url(data)


class Envelope(Struct, Generic[T]):
    result: T
    success: bool = True
    errors: list[str] = []
    messages: list[str] = []


class FlatCall(Struct):
    id: str
    name: str
    arguments: Any


class RunOutput(ChatCompletion, tag="chat.completion", kw_only=True):
    """A chat completion that also has its first choice in the older fields, so both kinds of client can read it."""

    response: Any
    """The text. With a `response_format` it is the parsed value, or null if the answer was cut short."""
    tool_calls: list[FlatCall] | UnsetType = UNSET


def run_output(meta: ResponseMeta, generation: RequestOutput) -> object:
    """A `RunOutput` or an `EncodeOutput`."""
    if isinstance(generation, PoolingOutput):
        return encode_output(generation)
    head, first = (f"chatcmpl-{meta.id}", meta.created, meta.model), generation.choices[0]
    response: Any = first.text
    if first.structured and not first.calls:
        response = _verbatim(first.text) if first.finish_reason == "stop" else None
    output = RunOutput(
        *head,
        chat_choices(generation),
        TokenUsage.of(generation.usage),
        response=response,
        tool_calls=_flat_calls(first),
    )
    return with_extra_fields(output, [choice.extra for choice in generation.choices])


def _verbatim(text: str) -> Any:
    """JSON as it was written, so that no long number loses digits. None if it is not JSON."""
    try:
        return msgspec.json.decode(text.replace("\n", " ").replace("\r", " "), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return None


def _flat_calls(choice: Choice) -> list[FlatCall] | UnsetType:
    """The top-level `tool_calls`.

    Some clients read it in place of the list in `choices`, so it is left out unless every call is complete.
    """
    calls = [FlatCall(call.id, call.name, _verbatim(call.arguments)) for call in choice.calls]
    return calls if choice.finish_reason == "tool_calls" and all(call.arguments for call in calls) else UNSET
