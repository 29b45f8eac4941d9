"""Renders a chat with its model's template. If that knows no tools, they are added here in the Hermes format."""

import hashlib
import inspect
import json
import re
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from itertools import count, groupby
from typing import Any

import jinja2

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.engine.frontend.output_parser import OutputParser
from slackwater.engine.frontend.tool_formats import Thinking, ToolFormat
from slackwater.engine.frontend.typescript_tools import declare_tools, with_sorted_keys

Messages = list[dict[str, Any]]

_INSTRUCTIONS = """You can call these tools:
<tools>
{}
</tools>

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
The result comes back between <tool_response> tags."""
# How a template writes the call in `_PROBE`.
_CALL_PATTERNS = {
    ToolFormat.HERMES: r'<tool_call>\s*\{"name": "probe"',
    ToolFormat.MISTRAL_LIST: r'\[TOOL_CALLS\]\s*\[\{"name": "probe"',
    ToolFormat.MISTRAL_NAMED: r"\[TOOL_CALLS\]probe",
    ToolFormat.LLAMA: r'\{"name": "probe", "parameters": \{"x": 1',
    ToolFormat.KIMI: r'<\|tool_call_argument_begin\|>\s*\{"x": ?1',
}
_PROBE_TOOLS = Tools((Tool("probe", "What the probe does.", {"type": "object", "properties": {}}),))
_PROBE: Messages = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "name": "probe", "arguments": {"x": 1}}]},
    {"role": "tool", "content": "2", "tool_call_id": "a"},
]


class ChatTemplate:
    def __init__(self, tokenizer: Any, placeholder: str | None) -> None:
        """`tokenizer` is transformers'. `placeholder` is what a vision model's template writes for an image."""
        self._tokenizer, self._placeholder = tokenizer, placeholder
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        written = self._probe(_normalized(_PROBE, short_ids=True), _PROBE_TOOLS.nested())
        found = [
            form
            for form, pattern in _CALL_PATTERNS.items()
            if re.search(pattern, written) and "What the probe" in written
        ]
        self.knows_tools, self.format = bool(found), found[0] if found else ToolFormat.HERMES
        system = {"role": "system", "content": "Be brief."}
        self._has_system = "Be brief" in self._probe([system, _PROBE[0]], None)
        # Some of Mistral's templates write the system message only if the last message is the user's.
        after_call = _normalized([system, *_PROBE], short_ids=True)
        self._drops_system = "Be brief" not in self._probe(after_call, _PROBE_TOOLS.nested())

    def render(self, request: GenerateRequest) -> str:
        if not self._tokenizer.chat_template:
            message = "This model has no chat template: send a `prompt` with `raw: true`, or use /v1/completions."
            raise RequestError(Kind.INVALID_REQUEST, message, "messages")
        kwargs = request.template_kwargs or {}
        if reserved := sorted(kwargs.keys() & self._reserved):
            message = f"`chat_template_kwargs` cannot set `{reserved[0]}`; leave it out."
            raise RequestError(Kind.INVALID_REQUEST, message, "chat_template_kwargs")
        if "enable_thinking" in kwargs:  # Kimi's, DeepSeek's and Granite's templates call this switch `thinking`.
            kwargs = {"thinking": kwargs["enable_thinking"]} | kwargs
        messages = _normalized(request.messages or [], short_ids=self.format.name.startswith("MISTRAL"))
        if self._placeholder:
            messages = [each | {"content": self._parts(request, index)} for index, each in enumerate(messages)]
        if not self.knows_tools:
            messages = self._with_instructions(_calls_as_text(messages), request.tools)
        elif self.format is ToolFormat.LLAMA:
            messages = [each for message in messages for each in _one_call_each(message)]
        elif self.format is ToolFormat.KIMI:
            messages = _with_kimi_ids(messages)
        elif self._drops_system and messages[-1]["role"] != "user":
            messages = _system_as_user(messages)
        if self._placeholder:
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        try:
            tools = request.tools.nested() if request.tools and self.knows_tools else None
            if request.tools and self.format is ToolFormat.KIMI:  # Kimi's own tokenizer does this for its template.
                tools, kwargs = with_sorted_keys(tools), kwargs | {"tools_ts_str": declare_tools(request.tools.offered)}
            return self._apply(messages, tools, kwargs, continued=request.continue_final_message)
        except _TEMPLATE_ERRORS as error:
            # When it cannot find the message to continue, transformers quotes the whole chat.
            reason = "it does not write the last message as it is" if "continue_final_message" in str(error) else error
            message = f"The model's chat template refused `messages`: {reason}"
            raise RequestError(Kind.INVALID_REQUEST, message, "messages") from None

    def output_parser(self, request: GenerateRequest, thinking: Thinking) -> OutputParser | None:
        """None when the answer can only be plain text."""
        if not request.tools and thinking is Thinking.NO:
            return None
        return OutputParser(thinking, request.tools, self.format, structured=request.schema is not None)

    def _apply(
        self, messages: Messages, tools: list[Any] | None, kwargs: dict[str, Any], *, continued: bool = False
    ) -> str:
        ending = {"add_generation_prompt": not continued, "continue_final_message": continued}
        return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **ending, **kwargs))

    def _probe(self, messages: Messages, tools: list[Any] | None) -> str:
        if self._placeholder:
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        try:
            return self._apply(messages, tools, {})
        except _TEMPLATE_ERRORS:
            return ""

    def _parts(self, request: GenerateRequest, index: int) -> list[dict[str, str]]:
        """Text that spells the placeholder is given a space, so that it is not taken for an image."""
        sign = self._placeholder or ""
        return [
            {"type": "text", "text": part.replace(sign, f"{sign[:-1]} {sign[-1]}")}
            if isinstance(part, str)
            else {"type": "image"}
            for part in request.parts(index)
        ]

    def _with_instructions(self, messages: Messages, tools: Tools | None) -> Messages:
        if tools is None:
            return messages
        instructions = _INSTRUCTIONS.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools.nested()))
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": _joined(first["content"], f"\n\n{instructions}")}, *rest]
        if self._has_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": _joined(f"{instructions}\n\n", first["content"])}, *rest]


_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError)


def _as_parts(content: str | list[Any]) -> list[Any]:
    return content if content and isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _joined(*contents: Any) -> Any:
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    return [part for content in contents for part in _as_parts(content)]


def _normalized(messages: Messages, *, short_ids: bool) -> Messages:
    """Put tool calls in the form that templates take. `short_ids` gives the nine-character ids that Mistral's need."""

    def id_of(given: object) -> object:
        return hashlib.sha256(str(given).encode()).hexdigest()[:9] if short_ids else given

    def nested(call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        with suppress(ValueError, RecursionError):  # Arguments that are not JSON go back as they came.
            parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
            json.dumps(parsed, ensure_ascii=False).encode()  # An escape may spell half a character.
            arguments = parsed
        function = {"name": function["name"], "arguments": arguments}
        return {"id": id_of(call.get("id")), "type": "function", "function": function}

    normalized = []
    for given in messages:
        message = dict(given)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [nested(call) for call in calls]
        if "tool_call_id" in message or (short_ids and message["role"] == "tool"):
            message["tool_call_id"] = id_of(message.get("tool_call_id"))
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        normalized.append(message)
    return normalized


def _with_kimi_ids(messages: Messages) -> Messages:
    """Give calls and results ids of the form `functions.NAME:INDEX`: Kimi's template writes no name but the id.

    Clients may repeat an id or leave it out, so a result whose id no open call has answers the oldest open call.
    """
    indices = count()
    unanswered: dict[str, None] = {}  # the new ids of the latest calls, in their order
    by_given_id: dict[str, deque[str]] = {}
    for message in messages:
        if "tool_calls" in message:
            unanswered, by_given_id = OrderedDict(), defaultdict(deque)
            for call in message["tool_calls"]:
                given, call["id"] = str(call["id"]), f"functions.{call['function']['name']}:{next(indices)}"
                unanswered[call["id"]] = None
                by_given_id[given].append(call["id"])
        elif message["role"] == "tool" and unanswered:
            same = by_given_id[str(message.get("tool_call_id"))]
            while same and same[0] not in unanswered:
                same.popleft()
            message["tool_call_id"] = same[0] if same else next(iter(unanswered))
            del unanswered[message["tool_call_id"]]
    return messages


def _system_as_user(messages: Messages) -> Messages:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *rest = messages
    return [user | {"content": _joined(system["content"], "\n\n", user["content"])}, *rest]


def _one_call_each(message: dict[str, Any]) -> Messages:
    return (
        [message | {"tool_calls": [call]} for call in message["tool_calls"]] if "tool_calls" in message else [message]
    )


def _calls_as_text(messages: Messages) -> Messages:
    """Write tool calls and results as plain text. Results that follow one another become one user message."""
    plain: Messages = []
    for are_results, group in groupby(messages, lambda message: message["role"] in ("tool", "function")):
        if are_results:
            parts = [
                part for each in group for part in ("\n", "<tool_response>\n", each["content"], "\n</tool_response>")
            ]
            plain.append({"role": "user", "content": _joined(*parts[1:])})
            continue
        for message in group:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ()))
            if text := "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls):
                message["content"] = _joined(message["content"], "\n" * bool(message["content"]) + text)
            plain.append(message)
    return plain
