"""Workers AI's `ai/run`: one route whose body is a sync request, a submit or a poll."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from slackwater.core.requests import GenerateRequest
from slackwater.core.results import Generation
from slackwater.core.settings import Settings
from slackwater.protocol.answers import ChatCompletion, Stamp, TokenUsage, chat_choices
from slackwater.protocol.generation import (
    MESSAGES,
    CallOptions,
    ChatFields,
    Manner,
    Messages,
    refuse_unsupported,
    template_messages,
    validate_generation,
)
from slackwater.protocol.reading import Path, printable, read_object, refusal
from slackwater.protocol.schema import Body, optional, required, validate

T = TypeVar("T")

_DEFAULT_TEMPERATURE = 0.6


class RunInput(ChatFields):
    """One request, with either `prompt` or `messages`."""

    prompt: str | None = optional("a string that is not empty; it becomes one user message", min_length=1)
    messages: Messages | None = optional(MESSAGES, min_length=1)
    raw: bool | None = optional("true or false; true sends `prompt` to the model without the chat template")
    temperature: float | None = optional(f"a number from 0 to 5; the default is {_DEFAULT_TEMPERATURE}", ge=0, le=5)
    external_reference: str | None = optional("a string; a queued request's result carries it back")


class _Flags(Body):
    queueRequest: bool | None = optional("true or false; the same as the query parameter")
    options: CallOptions | None = optional('an object such as {"queueRequest": true}')
    webhook_url: str | None = optional("an http or https URL; it is told when the batch is queued and when it ends")
    webhook_secret: str | None = optional("a string that starts with whsec_; without it, the account's secret signs")


class SubmitBody(_Flags):
    """A batch to queue. It needs `queueRequest=true`."""

    requests: list[RunInput] = required('a list of one or more requests such as {"prompt": "Hello"}')


class PollBody(Body):
    """Asks for a batch's status, or for its results once it has ended."""

    request_id: str = required("a string, as the submit returned it")


_PER_ITEM = RunInput.model_fields.keys() - {"options", "rejectIfBusy", "service_tier", "stream", "stream_options"}


class Items:
    """A submit's valid requests, kept as bytes: as objects, 100,000 of them would cause long collector pauses."""

    _decode = msgspec.msgpack.Decoder(tuple[GenerateRequest, str | None]).decode

    def __init__(self) -> None:
        self._encoded: list[bytes] = []

    def add(self, value: Any, at: Path) -> None:
        body = validate_generation(RunInput, value, at)
        self._encoded.append(msgspec.msgpack.encode((_request(body, at), body.external_reference)))

    def __len__(self) -> int:
        return len(self._encoded)

    def __iter__(self) -> Iterator[tuple[GenerateRequest, str | None]]:
        """Each request with its external reference."""
        return map(self._decode, self._encoded)


@dataclass(frozen=True, slots=True)
class Sync:
    request: GenerateRequest
    manner: Manner


@dataclass(frozen=True, slots=True)
class Submit:
    items: Items
    webhook_url: str | None = field(repr=False)
    webhook_secret: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Poll:
    request_id: str


def parse_run(
    chunks: Iterable[bytes], query: Mapping[str, str], settings: Settings, pause: Callable[[], None] = lambda: None
) -> Sync | Submit | Poll:
    """`pause` runs after each item of a batch."""
    items = Items()

    def add(index: int, value: Any) -> None:
        items.add(value, ("requests", index))
        pause()

    fields = read_object(chunks, settings, add)
    if fields.get("request_id") is not None:
        return Poll(validate(PollBody, fields).request_id)

    flags = validate(_Flags, fields)
    if not (query_flag(query, "queueRequest") or flags.queueRequest or (flags.options and flags.options.queueRequest)):
        for name in ("requests", "webhook_url", "webhook_secret"):
            if fields.get(name) is not None:
                raise refusal((name,), "is only for queued work; add ?queueRequest=true to the URL")
        body = validate_generation(RunInput, fields)
        return Sync(_request(body, ()), body.manner)

    if fields.get("requests") is None:
        items.add(fields, ())
    else:
        validate(SubmitBody, fields)
        refuse_unsupported(fields, ())
        if misplaced := [name for name, value in fields.items() if name in _PER_ITEM and value is not None]:
            raise refusal((misplaced[0],), "has no effect beside `requests`; move it into each item")
        if not items:
            raise refusal(("requests",), 'is empty; send at least one request, such as {"prompt": "Hello"}')
    if flags.webhook_secret is not None and flags.webhook_url is None:
        raise refusal(("webhook_secret",), "needs `webhook_url`; send both or neither")
    return Submit(items, flags.webhook_url, flags.webhook_secret)


def query_flag(query: Mapping[str, str], name: str) -> bool:
    value = query.get(name, "false")
    if value.lower() not in ("true", "1", "false", "0"):
        raise refusal((name,), f'in the URL must be true or false, but it is "{printable(value, 40)}"')
    return value.lower() in ("true", "1")


def _request(body: RunInput, at: Path) -> GenerateRequest:
    sampling = body.chat_sampling(at, _DEFAULT_TEMPERATURE)
    if body.messages is not None:
        if body.prompt is not None:
            raise refusal(at, "has both `prompt` and `messages`; send only one of them")
        if body.raw:
            raise refusal((*at, "raw"), "works only with `prompt`; leave it out, or send a `prompt`")
        return GenerateRequest(messages=template_messages(body.messages, at), sampling=sampling)
    if body.prompt is None:
        raise refusal(at, "has neither `prompt` nor `messages`; send one of them")
    if body.raw:
        return GenerateRequest(text=body.prompt, sampling=sampling)
    return GenerateRequest(messages=[{"role": "user", "content": body.prompt}], sampling=sampling)


class Envelope(Struct, Generic[T]):
    result: T
    success: bool = True
    errors: list[str] = []
    messages: list[str] = []


class RunOutput(ChatCompletion, tag="chat.completion"):
    """A chat completion that also has the first choice's text in `response`, so both kinds of client can read it."""

    response: str


def run_output(stamp: Stamp, generation: Generation) -> RunOutput:
    choices, usage = chat_choices(generation), TokenUsage.of(generation.usage)
    return RunOutput(f"chatcmpl-{stamp.id}", stamp.created, stamp.model, choices, usage, generation.choices[0].text)
