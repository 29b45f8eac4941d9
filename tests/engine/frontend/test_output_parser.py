import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.requests import Tool, Tools
from slackwater.core.results import Delta, Generation
from slackwater.engine.frontend.output_parser import OutputParser
from slackwater.engine.frontend.tool_formats import Thinking, ToolFormat

TOOLS = Tools((Tool("f", "", {}), Tool("g", "", {})))
TRICKY = {"s": '}</tool_call>"\\', "n": {"a": [1]}}
A, B = json.dumps({"name": "f", "arguments": TRICKY}), '{"arguments": {}, "name": "g"}'
BOTH = [("f", TRICKY), ("g", {})]


def read(text, form=ToolFormat.HERMES, thinking=Thinking.NO, tools=TOOLS, cuts=None, reason="stop"):
    reader, deltas = OutputParser(thinking, tools, form), []
    edges = sorted({0, len(text), *(range(len(text)) if cuts is None else (min(cut, len(text)) for cut in cuts))})
    for delta in [*(Delta(0, text[start:stop]) for start, stop in pairwise(edges)), Delta(finish_reason=reason)]:
        deltas.append(reader.parse(delta))
        if deltas[-1].finish_reason:
            break
    (choice,) = Generation.from_deltas(deltas).choices
    return choice.reasoning, choice.text, [(call.name, call.arguments) for call in choice.calls], choice.finish_reason


@pytest.mark.parametrize(
    ("form", "answer", "text", "calls"),
    [
        (ToolFormat.HERMES, f"Sure.\n<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>\n", "Sure.", BOTH),
        (ToolFormat.HERMES, f"<tool_call>{A}", "", BOTH[:1]),
        (ToolFormat.HERMES, f"<tool_call>{A[:-1]}</tool_call><tool_call>{B}</tool_call>", "", BOTH),
        (ToolFormat.HERMES, "a < b, <tool_call> is a tag ", "a < b,<tool_call> is a tag ", []),
        (ToolFormat.HERMES, '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [("f", {})]),
        (ToolFormat.LLAMA, f"<|python_tag|>{A}; {B}".replace("arguments", "parameters"), "", BOTH),
        (ToolFormat.LLAMA, '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
        (ToolFormat.LLAMA, "[1] is a list", "[1] is a list", []),
        (ToolFormat.MISTRAL_LIST, f"[TOOL_CALLS] [{A}, {B}]", "", BOTH),
        (
            ToolFormat.MISTRAL_NAMED,
            f"[TOOL_CALLS]f[ARGS]{json.dumps(TRICKY)}[TOOL_CALLS]g[CALL_ID]x[ARGS]{{}}",
            "",
            BOTH,
        ),
    ],
)
def test_each_format_is_read(form, answer, text, calls):
    for cuts in (None, []):
        _, said, called, reason = read(answer, form, cuts=cuts)
        assert (said, [(name, json.loads(arguments)) for name, arguments in called]) == (text, calls)
        assert reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("thinking", "answer", "expected"),
    [
        (Thinking.MAYBE, "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        (Thinking.BEGUN, "Hm.</think>Yes.", ("Hm.", "Yes.")),
        (Thinking.MAYBE, " <thin air> <think>", ("", " <thin air> <think>")),
        (Thinking.BEGUN, "Hm. </thi", ("Hm. </thi", "")),
    ],
)
def test_thoughts_are_set_apart(thinking, answer, expected):
    assert read(answer, thinking=thinking, tools=None)[:2] == expected


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_call_that_is_cut_short_is_never_called_whole(reason):
    assert read('<tool_call>{"name": "f", "arguments": {"a": ', reason=reason)[2:] == ([("f", '{"a": ')], "length")


def test_without_parallel_calls_the_answer_ends_with_the_first():
    one = Tools(TOOLS.offered, parallel=False)
    assert read(f"<tool_call>{B}</tool_call><tool_call>{A}", tools=one) == ("", "", [("g", "{}")], "tool_calls")


words = [
    A,
    B,
    *[
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|python_tag|>",
        "{",
        "}",
        "[",
        "]",
        ",",
        '"',
        "f",
    ],
    " ",
]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(words), max_size=10),
    st.sampled_from(ToolFormat),
    st.sampled_from(Thinking),
    st.lists(st.integers(0, 200)),
)
def test_where_an_answer_is_cut_into_tokens_changes_nothing(parts, form, thinking, cuts):
    answer = "".join(parts)
    assert (
        read(answer, form, thinking, cuts=cuts) == read(answer, form, thinking) == read(answer, form, thinking, cuts=[])
    )


def test_a_marker_inside_a_structured_answer_is_text():
    answer = '{"s": "<tool_call>"}'
    delta = OutputParser(Thinking.NO, TOOLS, ToolFormat.HERMES, structured=True).parse(
        Delta(0, answer, finish_reason="stop")
    )
    assert (delta.text, delta.calls) == (answer, ())
