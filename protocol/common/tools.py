"""Tool definitions and response formats, in each of the spellings that clients send."""

from typing import Annotated, Any, Literal

from pydantic import Field

from slackwater.core.requests import Tool, Tools
from slackwater.protocol.common.body import Body, optional, required
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable

MAX_TOOLS = 512
_NAME = "a string of 1 to 256 characters"


class Function(Body):
    name: str | None = optional(_NAME, min_length=1, max_length=256)
    description: str | None = optional("a string")
    parameters: dict[str, Any] | None = optional("a JSON schema of an object")
    strict: bool | None = optional("true or false; true holds every call's arguments to `parameters`")


class ToolDefinition(Function):
    """A tool, with its fields either under `function` or at the top level."""

    type: Literal["function"] | None = optional('"function", the only kind of tool that is supported')
    function: Function | None = optional('an object such as {"name": "f", "parameters": {"type": "object"}}')


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = required('one of "text", "json_object" and "json_schema"')
    json_schema: dict[str, Any] | None = optional("a JSON schema, bare or under `schema`")


ToolDefinitions = Annotated[list[ToolDefinition], Field(fail_fast=True)]


class AllowedTools(Body):
    mode: Literal["auto", "required"] | None = optional('one of "auto" and "required"')
    tools: ToolDefinitions | None = optional("a list of the tools that may be called", max_length=MAX_TOOLS)


class ChosenTools(ToolDefinition, AllowedTools):
    """One tool to call, or the tools that may be called. Chat completions put the latter under `allowed_tools`."""

    type: Literal["function", "allowed_tools"] | None = optional('one of "function" and "allowed_tools"')  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = optional('an object such as {"mode": "auto", "tools": [{"name": "f"}]}')


ToolChoice = Literal["none", "auto", "required", "any"] | ChosenTools
TOOLS = f'a list of at most {MAX_TOOLS} tools such as {{"type": "function", "function": {{"name": "f"}}}}'
TOOL_CHOICE = 'one of "none", "auto" and "required", or a tool such as {"type": "function", "function": {"name": "f"}}'


def read_tools(
    definitions: list[ToolDefinition] | None, choice: ToolChoice | None, parallel: bool | None, at: FieldPath
) -> Tools | None:
    offered: dict[str, Tool] = {}
    for index, definition in enumerate(definitions or ()):
        function = definition.function or definition
        if function.name is None or function.name in offered:
            raise field_error((*at, "tools", index), "needs a `name` of its own; give each tool a different one")
        parameters = function.parameters or {"type": "object", "properties": {}}
        strict = bool(function.strict or definition.strict)
        offered[function.name] = Tool(function.name, function.description or "", parameters, strict)

    def name_of(chosen: ToolDefinition) -> str:
        if (name := (chosen.function or chosen).name or "") not in offered:
            raise field_error((*at, "tool_choice"), f"names `{printable(name)}`, which is not in `tools`; add it there")
        return name

    named, only, forced = None, None, choice not in (None, "none", "auto")
    if isinstance(choice, ChosenTools) and choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        if not allowed.tools:
            raise field_error((*at, "tool_choice"), 'allows no tool; list one or more, or send "none"')
        only, forced = tuple(dict.fromkeys(map(name_of, allowed.tools))), allowed.mode == "required"
    elif isinstance(choice, ToolDefinition):
        named = name_of(choice)
    if forced and not offered:
        raise field_error((*at, "tool_choice"), "needs `tools`; send some, or leave it out")
    if not offered or choice == "none":
        return None
    return Tools(tuple(offered.values()), forced, named, parallel is not False, only)


def read_schema(given: ResponseFormat | None, at: FieldPath) -> dict[str, Any] | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return {"type": "object"}
    # `schema` and `name` are no keywords of JSON Schema, so either marks OpenAI's wrapper.
    schema = given.json_schema
    if schema is not None and ("schema" in schema or schema.keys() <= {"name", "strict", "description"}):
        schema = schema.get("schema") if schema else schema
    if not isinstance(schema, dict):
        raise field_error((*at, "response_format", "json_schema"), "holds no schema; send one, bare or under `schema`")
    return schema
