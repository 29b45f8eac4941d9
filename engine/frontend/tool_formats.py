"""The ways in which models write a tool call, and the grammar that holds an answer to one or to a schema."""

import json
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto

from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.engine.frontend.schemas import arguments_schema, json_rule

THINK, END_THINK = "<think>", "</think>"
END_CALL, ARGUMENTS, CALL_ID = "</tool_call>", "[ARGS]", "[CALL_ID]"
KIMI_CALL, KIMI_ARGUMENTS, KIMI_END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
KIMI_END_SECTION = "<|tool_calls_section_end|>"
_MOST_CALLS = 16
_ANY_TEXT = r"/(.|\n)*/"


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


def is_structured(request: GenerateRequest) -> bool:
    """Whether the whole answer is JSON or tool calls. Any other is free text, at least until a call begins."""
    return request.schema is not None or bool(request.tools and request.tools.required)


def constrained_tools(request: GenerateRequest) -> dict[int, Tool]:
    """The tools whose arguments the request's grammar holds to their schemas, by their places among those offered."""
    if (tools := request.tools) is None:
        return {}
    names = {tool.name for tool in tools.allowed if tool.strict or is_structured(request)}
    return {index: tool for index, tool in enumerate(tools.offered) if tool.name in names}


def grammar_for(
    request: GenerateRequest, form: ToolFormat, thinking: Thinking, marker_ids: Mapping[str, int]
) -> str | None:
    """The request's grammar in llguidance's Lark, or None if its output is free.

    `marker_ids` has the markers that are tokens of their own, which a grammar must name by id.
    """
    tools, structured = request.tools, is_structured(request)
    constrained = {tool.name for tool in constrained_tools(request).values()}
    if not (structured or constrained or (tools and tools.only is not None)):
        return None

    def marker(text: str) -> str:
        return f"<[{marker_ids[text]}]>" if text in marker_ids else json.dumps(text)

    rules, answers = {}, []
    if request.schema is not None and not (tools and tools.required):
        rules["value"] = json_rule(request.schema)
        answers.append('" "? value')  # SentencePiece models begin with a space.
    if tools:
        calls = []
        for index, tool in enumerate(tools.allowed):
            arguments = f"arguments_{index}" if tool.name in constrained else "any_arguments"
            rules[arguments] = json_rule(arguments_schema(tool) if tool.name in constrained else {"type": "object"})
            calls.append(_call(form, tool, arguments, marker, loose=not structured))
        rules["call"] = " | ".join(calls)
        if structured:
            answers.append(_calls(form, tools, marker))
        else:
            rules |= _text_and_calls(form, tools, thinking, marker, opener_is_token=form.opener in marker_ids)
            answers.append("text_and_calls")
    rules["answer"] = " | ".join(answers)

    rules["thought" if END_THINK in marker_ids else "thought[lazy]"] = f"{_ANY_TEXT} {marker(END_THINK)}"
    thought = r"thought /\n{1,2}/?" if structured else "thought"
    first = {Thinking.NO: "", Thinking.BEGUN: thought, Thinking.MAYBE: f"({marker(THINK)} {thought})?"}[thinking]
    return "\n".join([f"start: {first} answer", *(f"{name}: {rule}" for name, rule in rules.items())])


def _call(form: ToolFormat, tool: Tool, arguments: str, marker: Callable[[str], str], *, loose: bool) -> str:
    """`loose` is for a call that the model begins by itself, with white space of its own choice."""
    if form is ToolFormat.KIMI:
        return f"{json.dumps(f'functions.{tool.name}:')} /[0-9]{{1,6}}/ {marker(KIMI_ARGUMENTS)} {arguments}"
    if form is ToolFormat.MISTRAL_NAMED:
        return f"{json.dumps(tool.name)} {marker(ARGUMENTS)} {arguments}"
    if form is ToolFormat.LLAMA and loose:
        return f'/{_llama_head([tool])}/ ", \\"parameters\\": " {arguments} "}}"'
    head = f'{{"name": {json.dumps(tool.name)}, "{"parameters" if form is ToolFormat.LLAMA else "arguments"}": '
    return f'{json.dumps(head)} {arguments} "}}"'


def _llama_head(tools: Iterable[Tool]) -> str:
    """A pattern for the start of a call of any of the tools, up to the end of its name."""
    names = ("".join(each if each.isalnum() else rf"\x{ord(each):02x}" for each in json.dumps(t.name)) for t in tools)
    return rf'[ \n]*\{{[ \n]*"name" *: *({"|".join(names)})'


def _several(one: str, separator: str, tools: Tools) -> str:
    return f"{one} ({separator} {one}){{0,{_MOST_CALLS - 1}}}" if tools.parallel and not tools.named else one


def _after_opener(form: ToolFormat, tools: Tools, marker: Callable[[str], str]) -> str:
    match form:
        case ToolFormat.HERMES:
            return rf'"\n" call "\n" {marker(END_CALL)}'
        case ToolFormat.LLAMA | ToolFormat.MISTRAL_NAMED:
            return "call"
        case ToolFormat.MISTRAL_LIST:
            items = _several("call", '", "', tools)
            return f'" "? "[" {items} "]"'
        case ToolFormat.KIMI:
            items = _several(f"{marker(KIMI_CALL)} call {marker(KIMI_END_CALL)}", "", tools)
            return f"{items} {marker(KIMI_END_SECTION)}"


def _calls(form: ToolFormat, tools: Tools, marker: Callable[[str], str]) -> str:
    if form is ToolFormat.LLAMA:
        return "call"
    opened = f"{marker(form.opener)} {_after_opener(form, tools, marker)}"
    if form in (ToolFormat.HERMES, ToolFormat.MISTRAL_NAMED):
        return _several(opened, r'"\n"' if form is ToolFormat.HERMES else "", tools)
    return opened


def _text_and_calls(
    form: ToolFormat, tools: Tools, thinking: Thinking, marker: Callable[[str], str], *, opener_is_token: bool
) -> dict[str, str]:
    """The rules of an answer that is free text, except from where a call begins to where it ends."""
    opener = marker(form.opener)
    if form is ToolFormat.LLAMA:  # A call is the whole answer, and may have no marker.
        other_starts = _llama_head(tools.offered) + f"|{THINK}" * (thinking is Thinking.MAYBE)
        text = rf"{_ANY_TEXT} & ~/({other_starts})(.|\n)*/"
        return {"text_and_calls": f"{opener}? call | TEXT?" if opener_is_token else "call | TEXT?", "TEXT": text}
    return {
        "text_and_calls": f"(opening {_after_opener(form, tools, marker)})* TEXT?",
        "opening" if opener_is_token else "opening[lazy]": f"TEXT{'?' * opener_is_token} {opener}",
        "TEXT": _ANY_TEXT,
    }
