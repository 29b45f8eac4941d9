"""The ways in which models write a tool call, and the grammar that holds an answer to one or to a schema."""

import json
from collections.abc import Callable, Mapping
from enum import Enum, auto

from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.engine.frontend.schemas import json_rule

THINK, END_THINK = "<think>", "</think>"
END_CALL, ARGUMENTS, CALL_ID = "</tool_call>", "[ARGS]", "[CALL_ID]"
KIMI_CALL, KIMI_ARGUMENTS, KIMI_END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
KIMI_END_SECTION = "<|tool_calls_section_end|>"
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
    KIMI = auto()
    """A section of calls, each <|tool_call_begin|>functions.name:0<|tool_call_argument_begin|>{…}<|tool_call_end|>"""

    @property
    def opener(self) -> str:
        return {
            ToolFormat.HERMES: "<tool_call>",
            ToolFormat.LLAMA: "<|python_tag|>",
            ToolFormat.KIMI: "<|tool_calls_section_begin|>",
        }.get(self, "[TOOL_CALLS]")


MARKERS = frozenset(
    {THINK, END_THINK, END_CALL, ARGUMENTS, CALL_ID, KIMI_CALL, KIMI_ARGUMENTS, KIMI_END_CALL, KIMI_END_SECTION}
    | {each.opener for each in ToolFormat}
)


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
        calls = (_call(form, tool, f"arguments_{index}", marker) for index, tool in enumerate(tools.allowed))
        rules["call"] = " | ".join(calls)
        answers.append(_calls(form, tools, marker))
    rules["answer"] = " | ".join(answers)

    if END_THINK in marker_ids:
        rules["thought"] = rf"/(.|\n)*/ {marker(END_THINK)}"
    else:
        rules["thought[lazy]"] = rf"/(.|\n)*/ {marker(END_THINK)}"
    thought = r"thought /\n{1,2}/?"
    first = {Thinking.NO: "", Thinking.BEGUN: thought, Thinking.MAYBE: f"({marker(THINK)} {thought})?"}[thinking]
    return "\n".join([f"start: {first} answer", *(f"{name}: {rule}" for name, rule in rules.items())])


def _call(form: ToolFormat, tool: Tool, arguments: str, marker: Callable[[str], str]) -> str:
    if form is ToolFormat.KIMI:
        return f"{json.dumps(f'functions.{tool.name}:')} /[0-9]{{1,6}}/ {marker(KIMI_ARGUMENTS)} {arguments}"
    if form is ToolFormat.MISTRAL_NAMED:
        return f"{json.dumps(tool.name)} {marker(ARGUMENTS)} {arguments}"
    head = f'{{"name": {json.dumps(tool.name)}, "{"parameters" if form is ToolFormat.LLAMA else "arguments"}": '
    return f'{json.dumps(head)} {arguments} "}}"'


def _calls(form: ToolFormat, tools: Tools, marker: Callable[[str], str]) -> str:
    def several(one: str, separator: str) -> str:
        return f"{one} ({separator} {one}){{0,{_MOST_CALLS - 1}}}" if tools.parallel and not tools.named else one

    opener = marker(form.opener)
    match form:
        case ToolFormat.HERMES:
            return several(rf'{opener} "\n" call "\n" {marker(END_CALL)}', r'"\n"')
        case ToolFormat.LLAMA:
            return "call"
        case ToolFormat.MISTRAL_LIST:
            items = several("call", '", "')
            return f'{opener} " "? "[" {items} "]"'
        case ToolFormat.MISTRAL_NAMED:
            return several(f"{opener} call", "")
        case ToolFormat.KIMI:
            items = several(f"{marker(KIMI_CALL)} call {marker(KIMI_END_CALL)}", "")
            return f"{opener} {items} {marker(KIMI_END_SECTION)}"
