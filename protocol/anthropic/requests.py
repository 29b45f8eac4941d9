"""The body of Anthropic's `/v1/messages` and of its `count_tokens`, and their translation to `core` types."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from slackwater.core.errors import RequestError
from slackwater.core.models import Capabilities
from slackwater.core.requests import Forwarded, GenerateRequest, Tool, Tools
from slackwater.protocol.anthropic.conversation import CONTENT, Content, Conversation, InputMessage
from slackwater.protocol.common.body import Body, optional, required, validate
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.generation import GenerationBody, continued, first_unsupported, unsupported_error
from slackwater.protocol.common.limits import MAX_INT32
from slackwater.protocol.common.options import RequestOptions, ServingFields
from slackwater.protocol.common.tools import MAX_TOOLS
from slackwater.protocol.openai.models import MODEL

_MAX_STOPS = 16
_SAMPLING = (
    *("temperature", "top_p", "top_k"),
    *("seed", "min_p", "min_tokens", "ignore_eos", "presence_penalty", "frequency_penalty", "repetition_penalty"),
)
"""They have the same names on OpenAI's routes. Anthropic's own API has only the first three."""
_REFUSED = {
    **dict.fromkeys(("mcp_servers", "container"), "offer your own tools in `tools`"),
    **dict.fromkeys(("compaction", "thread"), "keep the history in the client"),
    "stop": "send `stop_sequences`",
    "response_format": "send `output_config.format`",
}
"""Ignoring one of these would change the answer. Other unknown fields are ignored, since agents keep adding them."""
_EFFORTS = {"xhigh": "high", "max": "high"}
"""Chat templates know only low, medium and high."""
_MESSAGE_INDEX = re.compile(r"(?<=^`messages\[)[0-9]+")

_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class MessageTool(Body):
    type: str | None = optional('"custom", the only kind of tool that is supported')
    name: str | None = optional("a string of 1 to 256 characters", min_length=1, max_length=256)
    description: str | None = optional("a string")
    input_schema: dict[str, Any] | None = optional("a JSON schema of an object")
    strict: bool | None = optional("true or false; true holds the input to `input_schema`")


class MessageToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = required('one of "auto", "any", "tool" and "none"')
    name: str | None = optional("the name of one of `tools`")
    disable_parallel_tool_use: bool | None = optional("true or false; true allows one call in an answer")


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = required(
        'one of "enabled", "adaptive", "disabled" and "between_tools"; the first two turn thinking on'
    )


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = optional(
        'one of "low", "medium", "high", "xhigh" and "max"; a thinking model\'s chat template gets it'
    )
    format: dict[str, Any] | None = optional('an object such as {"type": "json_schema", "schema": {"type": "object"}}')


class CountTokensRequest(ServingFields):
    model: str = required(MODEL)
    messages: Annotated[list[InputMessage], Field(fail_fast=True)] = required(
        'a list of one or more messages such as {"role": "user", "content": "Hello"}; a last one of the assistant is '
        "continued",
        min_length=1,
    )
    system: Content | None = optional(CONTENT)
    tools: Annotated[list[MessageTool], Field(fail_fast=True)] | None = optional(
        f'a list of at most {MAX_TOOLS} tools such as {{"name": "f", "input_schema": {{"type": "object"}}}}',
        max_length=MAX_TOOLS,
    )
    tool_choice: MessageToolChoice | None = optional('an object such as {"type": "auto"}')
    thinking: ThinkingConfig | None = optional('an object such as {"type": "adaptive"}')
    output_config: OutputConfig | None = optional('an object such as {"effort": "low"}')
    output_format: dict[str, Any] | None = optional("an object; the older place of `output_config.format`")


class MessageRequest(CountTokensRequest):
    max_tokens: int = required(
        "a whole number from 0 to 2,147,483,647; 0 only fills the prefix cache", ge=0, le=MAX_INT32
    )
    stop_sequences: Annotated[list[_Stop], Field(fail_fast=True)] | None = optional(
        f"a list of at most {_MAX_STOPS} strings of 1 to 256 characters", max_length=_MAX_STOPS
    )
    temperature: float | None = optional("a number from 0 to 2", ge=0, le=2)
    top_p: float | None = optional("a number from 0 to 1", ge=0, le=1)
    top_k: int | None = optional("a whole number from 0 to 2,147,483,647", ge=0, le=MAX_INT32)
    stream: bool | None = optional("true or false; true answers with server-sent events")


@dataclass(frozen=True, slots=True)
class ParsedMessage:
    model: str
    request: GenerateRequest
    request_options: RequestOptions
    origins: list[int]
    """For each of the request's messages, the index of the client's message in which it began."""
    thinking: bool | None
    effort: str | None
    cache_only: bool
    """`max_tokens` was 0. The request makes one token, which is not shown."""

    def request_for(self, capabilities: Capabilities, context_length: int) -> GenerateRequest:
        """The request, with the fields that depend on its model."""
        request, given = self.request, self.request.forwarded or Forwarded()
        if (request.sampling.max_tokens or 0) >= context_length:  # Agents ask for 32,000, and vLLM would refuse that.
            request = replace(request, sampling=replace(request.sampling, max_tokens=None))
        # vLLM refuses any template variable for a Mistral model, so none is sent without a reason.
        if self.thinking is None and not capabilities.reasoning:
            return request
        kwargs: dict[str, Any] = dict.fromkeys(("enable_thinking", "thinking"), bool(self.thinking))
        if self.thinking and self.effort and capabilities.reasoning:
            kwargs["reasoning_effort"] = _EFFORTS.get(self.effort, self.effort)
        fields = given.fields | {"chat_template_kwargs": kwargs}
        return replace(request, template_kwargs=kwargs, forwarded=replace(given, fields=fields))

    def reworded(self, error: RequestError) -> RequestError:
        return _reworded(error, self.origins)


def parse_message(value: Any) -> ParsedMessage:
    body = validate(MessageRequest, value)
    if body.stream and not body.max_tokens:
        raise field_error(("max_tokens",), "is 0, which leaves nothing to stream; leave out `stream`")
    fields = {name: value[name] for name in _SAMPLING if value.get(name) is not None}
    if body.stop_sequences:
        fields["stop"] = body.stop_sequences
    parsed = _parse(body, value, fields, body.max_tokens)
    return replace(parsed, request_options=body.request_options._replace(stream=bool(body.stream)))


def parse_count(value: Any) -> ParsedMessage:
    return _parse(validate(CountTokensRequest, value), value, {}, 0)


def _parse(body: CountTokensRequest, value: dict[str, Any], fields: dict[str, Any], max_tokens: int) -> ParsedMessage:
    """`fields` are the client's sampling fields, under OpenAI's names."""
    for name, fix in _REFUSED.items():
        if value.get(name):
            raise field_error((name,), f"is not supported; {fix}")
    if unsupported := first_unsupported(value):
        raise unsupported_error(unsupported)
    sampling = validate(GenerationBody, fields).sampling((), logprobs=None, max_tokens=max(max_tokens, 1))
    conversation, tools, schema = Conversation(body.system, body.messages), _tools(body), _schema(body)
    if tools:
        fields = fields | _tool_fields(tools, body.tool_choice)
    if schema is not None:
        fields = fields | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    request = GenerateRequest(
        messages=conversation.messages,
        sampling=sampling,
        tools=None if body.tool_choice and body.tool_choice.type == "none" else tools,
        schema=schema,
        images=tuple(conversation.images),
        forwarded=Forwarded(fields),
    )
    if conversation.messages[-1]["role"] == "assistant":
        try:
            request = continued(request, ())
        except RequestError as error:
            raise _reworded(error, conversation.origins) from None
    thinking = body.thinking.type in ("enabled", "adaptive") if body.thinking else None
    effort = body.output_config.effort if body.output_config else None
    options, origins = body.request_options, conversation.origins
    return ParsedMessage(body.model, request, options, origins, thinking, effort, cache_only=not max_tokens)


def _tools(body: CountTokensRequest) -> Tools | None:
    offered: dict[str, Tool] = {}
    for index, tool in enumerate(body.tools or ()):
        if tool.type not in (None, "custom"):
            problem = f"has the type `{printable(tool.type or '')}`, which is not supported; define it by a schema"
            raise field_error(("tools", index), problem)
        if tool.name is None or tool.name in offered:
            raise field_error(("tools", index), "needs a `name` of its own; give each tool a different one")
        if tool.input_schema is None:
            raise field_error(("tools", index, "input_schema"), "is missing; send a JSON schema of an object")
        parameters = tool.input_schema or {"type": "object", "properties": {}}
        offered[tool.name] = Tool(tool.name, tool.description or "", parameters, bool(tool.strict))
    choice = body.tool_choice or MessageToolChoice(type="auto")
    named, forced = choice.name or "" if choice.type == "tool" else None, choice.type in ("any", "tool")
    if named is not None and named not in offered:
        raise field_error(("tool_choice",), f"names `{printable(named)}`, which is not in `tools`; add it there")
    if forced and not offered:
        raise field_error(("tool_choice",), "needs `tools`; send some, or leave it out")
    return Tools(tuple(offered.values()), forced, named, not choice.disable_parallel_tool_use) if offered else None


def _tool_fields(tools: Tools, choice: MessageToolChoice | None) -> dict[str, Any]:
    """The tools and the choice, as a client of OpenAI's API would have written them."""
    nested = tools.nested()
    for tool, definition in zip(tools.offered, nested, strict=True):
        if tool.strict:
            definition["function"]["strict"] = True
    fields: dict[str, Any] = {"tools": nested}
    if tools.named is not None:
        fields["tool_choice"] = {"type": "function", "function": {"name": tools.named}}
    elif choice:
        fields["tool_choice"] = "required" if tools.required else choice.type
    if choice and choice.disable_parallel_tool_use is not None:
        fields["parallel_tool_calls"] = tools.parallel
    return fields


def _schema(body: CountTokensRequest) -> dict[str, Any] | None:
    given = body.output_config.format if body.output_config else None
    at = ("output_format",) if given is None else ("output_config", "format")
    if (given := body.output_format if given is None else given) is None:
        return None
    if given.get("type") != "json_schema" or not isinstance(schema := given.get("schema"), dict):
        raise field_error(at, 'must be an object such as {"type": "json_schema", "schema": {"type": "object"}}')
    return schema


def _reworded(error: RequestError, origins: list[int]) -> RequestError:
    """An error about the translated request, with the names and indexes of the body that the client sent."""
    message = _MESSAGE_INDEX.sub(lambda index: str(origins[int(index[0])]), error.failure.message)
    message = message.replace("`response_format", "`output_config.format").replace("an image_url", "an image")
    return RequestError(error.failure.kind, message.replace("send a data URL", "send it in base64"))
