"""What the grammar of a request with tools allows, in each format."""

import json
import re

import pytest

from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.engine.frontend.tool_formats import Thinking, ToolFormat, grammar_for
from tests.support.byte_grammars import MARKER_IDS, allows

COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}, "required": ["colour"]}
PAINT, WIPE = Tool("paint/wall", "", COLOUR, strict=True), Tool("wipe", "", COLOUR)
NOW = Tool("now", "", {"type": "object", "properties": {}})
CALLS = {
    ToolFormat.HERMES: '<tool_call>\n{"name": "NAME", "arguments": VALUE}\n</tool_call>',
    ToolFormat.LLAMA: '{"name": "NAME", "parameters": VALUE}',
    ToolFormat.MISTRAL_LIST: '[TOOL_CALLS][{"name": "NAME", "arguments": VALUE}]',
    ToolFormat.MISTRAL_NAMED: "[TOOL_CALLS]NAME[ARGS]VALUE",
    ToolFormat.KIMI: "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>VALUE"
    "<|tool_call_end|><|tool_calls_section_end|>",
}
RED, PURPLE = {"colour": "red"}, {"colour": "purple"}


class Model:
    def __init__(self, form, markers_are_tokens):
        self.form, self.marker_ids = form, MARKER_IDS if markers_are_tokens else {}

    def call(self, tool, arguments):
        return CALLS[self.form].replace("NAME", tool.name).replace("VALUE", json.dumps(arguments))

    def may_write(self, tools, text, thinking=Thinking.NO):
        grammar = grammar_for(GenerateRequest(messages=[], tools=tools), self.form, thinking, self.marker_ids)
        parts = re.split(f"({'|'.join(map(re.escape, MARKER_IDS))})", text)
        return allows(grammar, *(self.marker_ids.get(part, part) for part in parts))


@pytest.fixture(params=[(form, tokens) for form in ToolFormat for tokens in (True, False)], ids=str)
def model(request):
    return Model(*request.param)


@pytest.mark.parametrize(
    ("thinking", "thought"),
    [
        (Thinking.NO, ""),
        (Thinking.MAYBE, ""),
        (Thinking.MAYBE, "<think>Hm.</think>\n\n"),
        (Thinking.BEGUN, "Hm.</think>"),
    ],
)
def test_text_is_free_until_a_call_of_a_strict_tool_begins(model, thinking, thought):
    def may_write(text):
        return model.may_write(Tools((PAINT, WIPE)), thought + text, thinking)

    before = "" if model.form is ToolFormat.LLAMA else "Sure.\n"
    assert all(map(may_write, ["", "No <b>need</b>, 先生.\n", '{"name": "Ada"}']))
    assert may_write(model.call(PAINT, RED)) and may_write(before + model.call(PAINT, RED))
    assert not may_write(model.call(PAINT, PURPLE)) and not may_write(before + model.call(PAINT, PURPLE))
    assert may_write(model.call(WIPE, PURPLE))
    if model.form is not ToolFormat.LLAMA:
        assert may_write(f"{model.call(WIPE, RED)}\n{model.call(PAINT, RED)} Done.")
        assert not may_write(f"{model.call(WIPE, RED)}\n{model.call(PAINT, PURPLE)}")


def test_tools_that_are_not_strict_need_no_grammar():
    assert grammar_for(GenerateRequest(messages=[], tools=Tools((WIPE,))), ToolFormat.HERMES, Thinking.NO, {}) is None


@pytest.mark.parametrize("required", [False, True])
def test_only_the_allowed_tools_can_be_called(model, required):
    tools = Tools((WIPE, NOW), required, only=("wipe",))
    assert model.may_write(tools, model.call(WIPE, RED)) and not model.may_write(tools, model.call(NOW, {}))
    assert model.may_write(tools, "No need.") != required


def test_a_forced_call_of_a_tool_without_parameters_has_no_arguments(model):
    tools = Tools((NOW,), True, "now")
    assert model.may_write(tools, model.call(NOW, {})) and not model.may_write(tools, model.call(NOW, RED))
