"""Anthropic's system prompt, messages and content blocks, as the messages that chat templates take."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from slackwater.core.errors import RequestError
from slackwater.core.requests import Image
from slackwater.protocol.common.body import Body, optional, required, validate
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.images import MAX_IMAGES, data_of, is_data_url, size_of

Content = str | Annotated[list[dict[str, Any]], Field(fail_fast=True)]
CONTENT = 'a string, or a list of blocks such as {"type": "text", "text": "Hello"}'

_SEPARATOR = "\n\n"
# Claude Code starts its system prompt with this line. It differs in every request, so no prefix would be cached.
_BILLING_LINE = "x-anthropic-billing-header:"


class InputMessage(Body):
    role: Literal["user", "assistant", "system"] = required('one of "user", "assistant" and "system"')
    content: Content = required(CONTENT)
    clear_at: str | None = optional('a string; "next_user_message" hides a system message once a user has spoken again')


class _Text(Body):
    text: str = required("a string")


class _Thinking(Body):
    thinking: str = required("a string")


class _Source(Body):
    type: str = required('a string such as "base64"')
    media_type: str | None = optional('a string such as "image/png"', pattern=r"^[\w.+-]{1,40}/[\w.+-]{1,40}$")
    data: str | None = optional("a string")
    url: str | None = optional("an http or https URL")
    content: Content | None = optional(CONTENT)


class _Image(Body):
    source: _Source = required('an object such as {"type": "base64", "media_type": "image/png", "data": "iVBOR..."}')


class _Document(Body):
    source: _Source = required('an object such as {"type": "text", "media_type": "text/plain", "data": "Hello"}')
    title: str | None = optional("a string")
    context: str | None = optional("a string")


class _SearchResult(Body):
    source: str = required("a string")
    title: str = required("a string")
    content: Content = required(CONTENT)


class _ToolReference(Body):
    tool_name: str = required("a string")


class _ToolUse(Body):
    id: str = required("a string")
    name: str = required("a string of at most 256 characters", max_length=256)
    input: dict[str, Any] = required("an object")


class _ToolResult(Body):
    tool_use_id: str = required("the `id` of a tool_use block")
    content: Content | None = optional(CONTENT)
    is_error: bool | None = optional("true or false")


class Conversation:
    """Consecutive turns of one role become one message, as on Anthropic's API."""

    def __init__(self, system: Content | None, turns: list[InputMessage]) -> None:
        self.messages: list[dict[str, Any]] = []
        self.images: list[Image] = []
        self.origins: list[int] = []
        """For each of `messages`, the index of the client's message in which it began."""
        self._turn = 0
        self._tool_names: dict[str, str] = {}
        self._add_system(system or "", ("system",))
        last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
        for index, turn in enumerate(turns):
            self._turn, at = index, ("messages", index, "content")
            if turn.role == "user":
                self._add_user(turn.content, at)
            elif turn.role == "assistant":
                self._add_assistant(turn.content, at)
            elif turn.clear_at != "next_user_message" or index > last_user:
                self._add_system(turn.content, at)
        if not self.messages:
            raise field_error(("messages",), "has no content; send a user's message")

    def _begin(self, role: str, **fields: str) -> dict[str, Any]:
        self.messages.append({"role": role, "content": "", **fields})
        self.origins.append(self._turn)
        return self.messages[-1]

    def _last_or_new(self, role: str) -> dict[str, Any]:
        return self.messages[-1] if self.messages and self.messages[-1]["role"] == role else self._begin(role)

    def _add_system(self, content: Content, at: FieldPath) -> None:
        """A later system message joins the message before it. Many templates refuse one, and moving it to the top
        would change the prompt's prefix with every turn.
        """
        texts = []
        for kind, block, where in _blocks(content, at):
            if kind != "text":
                raise _unsupported(kind, where, "text")
            text = validate(_Text, block, where).text
            texts.append(text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text)
        if any(texts):
            role = self.messages[-1]["role"] if self.messages else "system"
            _append(self._last_or_new("user" if role == "assistant" else role), texts)

    def _add_user(self, content: Content, at: FieldPath) -> None:
        """Tool results come first. Their images follow in a user's message, the one place that every template has."""
        parts: list[str | _Url] = []
        has_results = False
        for kind, block, where in _blocks(content, at):
            if kind != "tool_result":
                parts += _parts(kind, block, where)
                continue
            result, has_results = validate(_ToolResult, block, where), True
            if (name := self._tool_names.get(result.tool_use_id)) is None:
                raise field_error((*where, "tool_use_id"), "is not the `id` of an earlier tool_use block; correct it")
            inner = list(_all_parts(result.content or "", (*where, "content")))
            message = self._begin("tool", tool_call_id=result.tool_use_id, name=name)
            _append(message, [part for part in inner if isinstance(part, str)])
            if result.is_error:
                message["content"] = f"Error: {message['content']}"
            parts += [part for part in inner if isinstance(part, _Url)]
        if has_results and not any(parts):
            return
        message, texts = self._last_or_new("user"), []
        for part in parts:
            if isinstance(part, str):
                texts.append(part)
                continue
            if len(self.images) == MAX_IMAGES:
                raise field_error(part.at, f"is one image too many; send at most {MAX_IMAGES}")
            _append(message, texts)
            texts = []
            self.images.append(Image(part.checked(), len(self.messages) - 1, len(message["content"])))
        _append(message, texts)

    def _add_assistant(self, content: Content, at: FieldPath) -> None:
        message = self._last_or_new("assistant")
        texts, thoughts = [], []
        for kind, block, where in _blocks(content, at):
            if kind == "text":
                texts.append(validate(_Text, block, where).text)
            elif kind == "thinking":
                thoughts.append(validate(_Thinking, block, where).thinking)
            elif kind == "tool_use":
                use = validate(_ToolUse, block, where)
                self._tool_names[use.id] = use.name
                function = {"name": use.name, "arguments": json.dumps(use.input, ensure_ascii=False)}
                message.setdefault("tool_calls", []).append({"id": use.id, "type": "function", "function": function})
            elif kind != "redacted_thinking":
                raise _unsupported(kind, where, "text, thinking or tool_use")
        # Citations cut an answer into blocks in the middle of its sentences, so nothing goes between them.
        _append(message, ["".join(texts)])
        if any(thoughts):
            _append(message, thoughts, "reasoning_content")


class _Url:
    """An image's URL, and where its block lies in the body."""

    def __init__(self, source: _Source, at: FieldPath) -> None:
        self.at = at
        if source.type == "base64" and source.data:
            self._url = f"data:{source.media_type or 'image/png'};base64,{source.data}"
        elif source.type == "url" and source.url:
            self._url = source.url
        else:
            raise field_error((*at, "source"), 'must have the type "base64" with `data`, or "url" with `url`')

    def checked(self) -> str:
        if is_data_url(self._url):
            size_of(data_of(self._url, (*self.at, "source")), (*self.at, "source"))
        return self._url


def _append(message: dict[str, Any], texts: list[str], key: str = "content") -> None:
    # Taken out of the message, the text has one reference, and so Python extends it without a copy.
    text = message.pop(key, "")
    if more := _SEPARATOR.join(filter(None, texts)):
        text += _SEPARATOR + more if text else more
    message[key] = text


def _blocks(content: Content, at: FieldPath) -> Iterator[tuple[str, dict[str, Any], FieldPath]]:
    """Each block with its type and its place in the body."""
    if isinstance(content, str):
        yield "text", {"text": content}, at
        return
    for index, block in enumerate(content):
        if not isinstance(kind := block.get("type"), str):
            raise field_error((*at, index, "type"), 'must be a string such as "text"')
        yield kind, block, (*at, index)


def _all_parts(content: Content, at: FieldPath) -> Iterator[str | _Url]:
    for block in _blocks(content, at):
        yield from _parts(*block)


def _parts(kind: str, block: dict[str, Any], at: FieldPath) -> Iterator[str | _Url]:
    """The texts and images in a block of a user's message or of a tool's result."""
    match kind:
        case "text":
            yield validate(_Text, block, at).text
        case "image":
            yield _Url(validate(_Image, block, at).source, at)
        case "document":
            document = validate(_Document, block, at)
            text = document.source.data if document.source.type == "text" else document.source.content
            if text is None:
                problem = "is not supported, unless it is text; send a PDF's text, or its pages as images"
                raise field_error((*at, "source"), problem)
            yield from (document.title or "", document.context or "")
            yield from _all_parts(text, (*at, "source", "content"))
        case "search_result":
            result = validate(_SearchResult, block, at)
            yield f"{result.title} ({result.source})"
            yield from _all_parts(result.content, (*at, "content"))
        case "tool_reference":
            yield f"The tool {validate(_ToolReference, block, at).tool_name} is available."
        case _:
            raise _unsupported(kind, at, "text, image, document, search_result or tool_result")


def _unsupported(kind: str, at: FieldPath, supported: str) -> RequestError:
    return field_error(at, f"has the type `{printable(kind)}`, which is not supported here; send {supported}")
