"""A chat's messages, with their text and image parts."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from slackwater.core.requests import Image
from slackwater.protocol.common.body import Body, optional, required
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.images import MAX_IMAGES, data_of, is_data_url, size_of

_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")


class ImageUrl(Body):
    url: str = required("a data URL, or an http or https URL if the server fetches those")
    detail: str | None = optional('a string; "low" shrinks the image to one tile, which is many times cheaper')


class TextPart(Body):
    text: str = required("a string")


class Part(Body):
    type: str = required('"text", "image_url" or "thinking"')
    text: str | None = optional("a string")
    image_url: ImageUrl | str | None = optional('an object such as {"url": "data:image/png;base64,..."}')
    thinking: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = optional(
        "a string, or a list of text parts; the assistant's earlier reasoning"
    )
    reasoning: str | None = optional("a string; the same as `thinking`")
    refusal: str | None = optional("a string; it is read as text")


class Message(Body):
    """Further keys, such as `tool_calls` and `tool_call_id`, reach the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"] = required(
        'one of "system", "developer", "user", "assistant", "tool" and "function"'
    )
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = optional(
        'a string, null, or a list of parts such as {"type": "text", "text": "Hello"}; parts are joined by newlines'
    )


Messages = Annotated[list[Message], Field(fail_fast=True)]
MESSAGES = 'a list of one or more messages such as {"role": "user", "content": "Hello"}'


def read_messages(messages: list[Message], at: FieldPath) -> tuple[list[dict[str, Any]], tuple[Image, ...]]:
    """Return the messages as chat templates take them, with every `content` a string, and their images."""
    plain = []
    images: list[Image] = []
    for index, message in enumerate(messages):
        content, thoughts = message.content or "", []
        if not isinstance(content, str):
            parts, content, after_text = content, "", False
            for number, part in enumerate(parts):
                where = (*at, "messages", index, "content", number)
                if part.type in _THOUGHTS:
                    thoughts.append(_thought(part))
                    continue
                if part.type == "image_url":
                    if len(images) == MAX_IMAGES:
                        raise field_error(where, f"is one image too many; send at most {MAX_IMAGES}")
                    images.append(_image(part, index, len(content), (*where, "image_url")))
                else:
                    content += "\n" * after_text + _text(part, where)
                after_text = part.type != "image_url"
        entry = {"role": "system" if message.role == "developer" else message.role, "content": content}
        if extra := message.model_extra:
            # Templates ask whether a key is there, so a null `tool_calls` would be read as a call.
            entry.update((key, value) for key, value in extra.items() if value is not None)
            _check_calls(entry.get("tool_calls", []), (*at, "messages", index, "tool_calls"))
        if any(thoughts):
            entry.setdefault("reasoning_content", "\n".join(filter(None, thoughts)))
        plain.append(entry)
    return plain, tuple(images)


def _text(part: Part, at: FieldPath) -> str:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type not in ("text", "input_text", "output_text"):
        raise field_error(at, f"has the type `{printable(part.type)}`, which is not supported; send text or image_url")
    if part.text is None:
        raise field_error((*at, "text"), "is missing; send a string")
    return part.text


def _thought(part: Part) -> str:
    """Clients put it under the part's own type, or under `text`. A redacted thought has none."""
    if isinstance(part.thinking, list):
        return "".join(each.text for each in part.thinking)
    return part.thinking or part.reasoning or part.text or ""


def _image(part: Part, message: int, offset: int, at: FieldPath) -> Image:
    if part.image_url is None:
        raise field_error(at, 'is missing; send an object such as {"url": "data:image/png;base64,..."}')
    given = ImageUrl(url=part.image_url) if isinstance(part.image_url, str) else part.image_url
    if is_data_url(given.url):
        size_of(data_of(given.url, at), at)
    return Image(given.url, message, offset, given.detail == "low")


def _check_calls(calls: Any, at: FieldPath) -> None:
    def named(call: Any) -> bool:
        function = call.get("function", call) if isinstance(call, dict) else None
        return isinstance(function, dict) and isinstance(function.get("name"), str)

    if not isinstance(calls, list) or not all(map(named, calls)):
        raise field_error(
            at, 'must be a list of calls such as {"id": "a", "function": {"name": "f", "arguments": "{}"}}'
        )
