"""Translates requests to OpenAI's Responses API into chat requests."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from slackwater.core.requests import Forwarded, GenerateRequest
from slackwater.protocol.common.body import Body, optional, required, validate
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.forwarding import forwarded_fields
from slackwater.protocol.common.generation import ChatFields
from slackwater.protocol.common.limits import MAX_INT32
from slackwater.protocol.common.messages import ImageUrl, Message, Part
from slackwater.protocol.common.options import RequestOptions, ServingFields
from slackwater.protocol.common.tools import MAX_TOOLS, TOOL_CHOICE, TOOLS, ResponseFormat, ToolChoice, ToolDefinitions
from slackwater.protocol.openai.models import MODEL

# Unsupported fields. Each lists its no-op values, which are accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "context_management": ([],),
    "conversation": (),
    "include": ([], ["reasoning.encrypted_content"]),
    "max_tool_calls": (),
    "moderation": (),
    "previous_response_id": (),
    "prompt": (),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
_WINDOWS_S = {"soonest": None, "2h": 2 * 3600, "8h": 8 * 3600}
_FAIL_FAST = Field(fail_fast=True)

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]
METADATA = "an object of at most 16 strings, with keys of at most 64 characters and values of at most 512"


class InputPart(Body):
    type: str = required('one of "input_text", "output_text" and "input_image"')
    text: str | None = optional("a string")
    image_url: str | None = optional("a data URL, or an http or https URL if the server fetches those")
    detail: str | None = optional("a string")


_Content = str | Annotated[list[InputPart], _FAIL_FAST]


class InputItem(Body):
    type: str | None = optional('one of "message", "function_call", "function_call_output" and "reasoning"')
    role: Literal["system", "developer", "user", "assistant"] | None = optional(
        'one of "system", "developer", "user" and "assistant"'
    )
    content: _Content | None = optional("a string or a list of parts")
    call_id: str | None = optional("a string")
    name: str | None = optional("a string")
    arguments: str | None = optional("a string of JSON")
    output: _Content | None = optional("a string or a list of parts")


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = required('one of "text", "json_object" and "json_schema"')
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema", description="a JSON schema")


class TextOptions(Body):
    format: TextFormat | None = optional('an object such as {"type": "json_object"}')


class Reasoning(Body):
    effort: str | None = optional("a string")


class BackgroundOptions(Body):
    completion_window: Literal["soonest", "2h", "8h"] | None = optional('one of "soonest", "2h" and "8h"')
    continuation_id: None = optional("left out, because it is not supported")


class ResponseRequest(ServingFields):
    model: str = required(MODEL)
    input: str | Annotated[list[InputItem], Field(min_length=1, fail_fast=True)] = required(
        "a string, or a list of one or more items"
    )
    instructions: str | None = optional("a string; it becomes a system message")
    max_output_tokens: int | None = optional("a whole number from 1 to 2,147,483,647", ge=1, le=MAX_INT32)
    temperature: float | None = optional("a number from 0 to 2", ge=0, le=2)
    top_p: float | None = optional("a number from 0 to 1", ge=0, le=1)
    seed: int | None = optional("a whole number that fits in 64 bits")
    ignore_eos: bool | None = optional("true or false")
    tools: ToolDefinitions | None = optional(TOOLS, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = optional(TOOL_CHOICE)
    parallel_tool_calls: bool | None = optional("true or false")
    text: TextOptions | None = optional('an object such as {"format": {"type": "json_object"}}')
    reasoning: Reasoning | None = optional('an object such as {"effort": "none"}')
    chat_template_kwargs: dict[str, Any] | None = optional("an object")
    metadata: Metadata | None = optional(METADATA)
    stream: bool | None = optional("true or false; true answers with server-sent events")
    background: bool | None = optional("true or false; true queues it and answers at once")
    background_options: BackgroundOptions | None = optional('an object such as {"completion_window": "2h"}')


class ParsedResponse(NamedTuple):
    model: str
    request: GenerateRequest
    request_options: RequestOptions
    background: bool
    window_s: int | None
    echo: dict[str, Any]
    """The request's fields that the response object repeats."""


_SHARED = (
    "temperature",
    "top_p",
    "seed",
    "ignore_eos",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
)
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "background",
)


def parse_response(value: Any) -> ParsedResponse:
    for name, no_op_values in _UNSUPPORTED.items() if isinstance(value, dict) else ():
        if value.get(name) is not None and value[name] not in no_op_values:
            raise field_error((name,), "is not supported; leave it out, and send the whole conversation in `input`")
    body = validate(ResponseRequest, value)
    if body.background and body.stream:
        raise field_error(
            ("stream",), "is not supported with `background`; poll the response, or use `service_tier` flex"
        )
    form = body.text.format if body.text else None
    if form and form.type == "json_schema" and form.json_schema is None:
        raise field_error(("text", "format", "schema"), "is missing; send a JSON schema")
    chat = ChatFields.model_construct(
        **{name: getattr(body, name) for name in _SHARED},
        max_tokens=body.max_output_tokens,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        response_format=ResponseFormat(type=form.type, json_schema={"schema": form.json_schema}) if form else None,
    )
    messages = [Message(role="system", content=body.instructions)] if body.instructions else []
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        _append_item(messages, item, ("input", index))
    window_s = _WINDOWS_S[(body.background_options and body.background_options.completion_window) or "soonest"]
    echo = {name: value[name] for name in _ECHOED if value.get(name) is not None}
    options = body.request_options._replace(stream=bool(body.stream))
    request = chat.chat(messages, (), _forwarded(value, body))
    return ParsedResponse(body.model, request, options, bool(body.background), window_s, echo)


def _forwarded(value: dict[str, Any], body: ResponseRequest) -> Forwarded:
    """The fields as a chat completion names them, and those that this route does not know."""
    fields = forwarded_fields(value, *ResponseRequest.model_fields, *_UNSUPPORTED, "store", "response_format")
    fields |= {name: value[name] for name in _SHARED if value.get(name) is not None}
    if body.reasoning and body.reasoning.effort:
        fields["reasoning_effort"] = body.reasoning.effort
    if body.text and body.text.format:
        form = dict(value["text"]["format"])
        kind = form.pop("type")
        fields["response_format"] = {"type": kind} | ({"json_schema": form} if kind == "json_schema" else {})
    return Forwarded(fields)


def _append_item(messages: list[Message], item: InputItem, at: FieldPath) -> None:
    """The reasoning, text and tool calls of one turn are separate input items, but one message in a chat."""

    def assistant_turn() -> Any:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message(role="assistant"))
        return messages[-1]

    match item.type or "message":
        case "message" if item.role == "assistant" and not (messages and messages[-1].content):
            assistant_turn().content = _parts(item.content, (*at, "content"))
        case "message" if item.role:
            messages.append(Message(role=item.role, content=_parts(item.content, (*at, "content"))))
        case "function_call" if item.name:
            call = {
                "id": item.call_id,
                "type": "function",
                "function": {"name": item.name, "arguments": item.arguments},
            }
            assistant_turn().model_extra.setdefault("tool_calls", []).append(call)
        case "function_call_output":
            result = {"role": "tool", "content": _parts(item.output, (*at, "output")), "tool_call_id": item.call_id}
            messages.append(Message.model_validate(result))
        case "reasoning":
            parts = item.content if isinstance(item.content, list) else []
            assistant_turn().reasoning_content = "".join(part.text or "" for part in parts)
        case "message" | "function_call":
            raise field_error((*at, "name" if item.type == "function_call" else "role"), "is missing; send one")
        case other:
            raise field_error(
                at, f"has the type `{printable(other)}`, which is not supported; send messages and function calls"
            )


def _parts(content: _Content | None, at: FieldPath) -> str | list[Part] | None:
    if not isinstance(content, list):
        return content
    parts = []
    for index, part in enumerate(content):
        if part.type in ("input_text", "output_text", "text"):
            parts.append(Part(type="text", text=part.text or ""))
        elif part.type == "input_image" and part.image_url:
            parts.append(Part(type="image_url", image_url=ImageUrl(url=part.image_url, detail=part.detail)))
        else:
            raise field_error(
                (*at, index),
                f"has the type `{printable(part.type)}`, which is not supported; send text or an image_url",
            )
    return parts
