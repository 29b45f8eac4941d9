"""The ways in which models write a tool call, and the grammar that holds an answer to one or to a schema."""

import json
from collections.abc import Mapping
from enum import Enum, auto

from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.engine.frontend.schemas import json_rule

THINK, END_THINK = "<think>", "</think>"
END_CALL, ARGUMENTS, CALL_ID = "</tool_call>", "[ARGS]", "[CALL_ID]"
_MOST_CALLS = 16


class ToolFormat(Enum):
    HERMES = auto()
    """<tool_call>{"name": …, "arguments": …}</tool_call>, also Qwen's."""
    LLAMA = auto()
    """The whole answer is {"name": …, "parameters": …}, perhaps after <|python_tag|>."""
    MISTRAL_LIST = auto()
    """[TOOL_CALLS][{"name": …, "arguments": …}, …]"""
    MISTRAL_NAMED = auto()
    """[TOOL_CALLS]name[ARGS]{…}"""

    @property
    def opener(self) -> str:
        return {ToolFormat.HERMES: "<tool_call>", ToolFormat.LLAMA: "<|python_tag|>"}.get(self, "[TOOL_CALLS]")


MARKERS = frozenset({THINK, END_THINK, END_CALL, ARGUMENTS, CALL_ID, *(each.opener for each in ToolFormat)})


class Thinking(Enum):
    """Whether the output may begin with a thought."""

    NO = auto()
    MAYBE = auto()
    BEGUN = auto()
    """The prompt itself ends in the opening tag."""


def grammar_for(
    request: GenerateRequest, form: ToolFormat, thinking: Thinking, marker_ids: Mapping[str, int]
) -> str | None:
    """The request's grammar in llguidance's Lark, or None if its output is free.

    `marker_ids` has the markers that are tokens of their own, which a grammar must name by id.
    """
    tools = request.tools
    if request.schema is None and not (tools and tools.required):
        return None

    def marker(text: str) -> str:
        return f"<[{marker_ids[text]}]>" if text in marker_ids else json.dumps(text)

    rules, answers = {}, []
    if request.schema is not None and not (tools and tools.required):
        rules["value"] = json_rule(request.schema)
        answers.append('" "? value')  # SentencePiece models begin with a space.
    if tools:
        for index, tool in enumerate(tools.allowed):
            rules[f"arguments_{index}"] = json_rule({"type": "object", **tool.parameters})
        calls = (_call(form, tool, f"arguments_{index}", marker(ARGUMENTS)) for index, tool in enumerate(tools.allowed))
        rules["call"] = " | ".join(calls)
        answers.append(_calls(form, tools, marker(form.opener), marker(END_CALL)))
    rules["answer"] = " | ".join(answers)

    if END_THINK in marker_ids:
        rules["thought"] = rf"/(.|\n)*/ {marker(END_THINK)}"
    else:
        rules["thought[lazy]"] = rf"/(.|\n)*/ {marker(END_THINK)}"
    thought = r"thought /\n{1,2}/?"
    first = {Thinking.NO: "", Thinking.BEGUN: thought, Thinking.MAYBE: f"({marker(THINK)} {thought})?"}[thinking]
    return "\n".join([f"start: {first} answer", *(f"{name}: {rule}" for name, rule in rules.items())])


def _call(form: ToolFormat, tool: Tool, arguments: str, before_arguments: str) -> str:
    if form is ToolFormat.MISTRAL_NAMED:
        return f"{json.dumps(tool.name)} {before_arguments} {arguments}"
    head = f'{{"name": {json.dumps(tool.name)}, "{"parameters" if form is ToolFormat.LLAMA else "arguments"}": '
    return f'{json.dumps(head)} {arguments} "}}"'


def _calls(form: ToolFormat, tools: Tools, opener: str, closer: str) -> str:
    def several(one: str, separator: str) -> str:
        return f"{one} ({separator} {one}){{0,{_MOST_CALLS - 1}}}" if tools.parallel and not tools.named else one

    match form:
        case ToolFormat.HERMES:
            return several(rf'{opener} "\n" call "\n" {closer}', r'"\n"')
        case ToolFormat.LLAMA:
            return "call"
        case ToolFormat.MISTRAL_LIST:
            items = several("call", '", "')
            return f'{opener} " "? "[" {items} "]"'
        case ToolFormat.MISTRAL_NAMED:
            return several(f"{opener} call", "")
