"""Kimi's tokenizer, prompts and tool calls, on a small vocabulary in its file format."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiktoken

from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.engine.frontend.grammar_worker import GrammarWorker
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.frontend.tool_formats import Thinking, ToolFormat
from slackwater.engine.frontend.typescript_tools import declare_tools
from tests.engine import kimi
from tests.engine.frontend.test_chat_template import TOOLS, babble
from tests.engine.frontend.test_output_parser import read

LETTERS = r"[\p{%s}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
WORD = r"[^\r\n\p{L}\p{N}]?" + LETTERS % r"Lu}\p{Lt" + "%s" + LETTERS % "Ll" + "%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
REST = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERN = "|".join([r"[\p{Han}]+", WORD % ("*", "+"), WORD % ("+", "*"), REST])
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    return SimpleNamespace(
        ranks=kimi.save_tokenizer(folder),
        folder=folder,
        tokenizer_file=folder / "tiktoken.model",
        vocab_size=kimi.TINY_TEXT["vocab_size"],
        eos_token_ids=frozenset({kimi.IDS["<|im_end|>"]}),
        reasoning=True,
        vision=None,
    )


@pytest.fixture(scope="module")
def tokenizer(files):
    return Tokenizer(files)


def test_text_and_all_reserved_ids_are_encoded_as_tiktoken_does(files, tokenizer):
    names = {id: text for text, id in kimi.IDS.items()}
    reserved = {names.get(id, f"<|reserved_token_{id}|>"): id for id in range(kimi.FIRST_RESERVED, files.vocab_size)}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=files.ranks, special_tokens=reserved)
    choices = random.Random(0).choices
    texts = ["".join(choices([*kimi.WORDS, "</think>", "[EOS]"], k=12)) for _ in range(500)]
    for text in [*texts, "".join(reserved), "".join(map(chr, range(0x300)))]:
        ids = tokenizer.prompt(GenerateRequest(text=text), 10_000)
        assert ids == theirs.encode(text, allowed_special="all")
        assert tokenizer._codec.decode(ids, skip_special_tokens=False) == text
    assert tokenizer.decode([reserved["<think>"], reserved["<|im_end|>"], kimi.FIRST_RESERVED + 99]) == "<think>"


@pytest.mark.parametrize(
    ("kwargs", "thinking"),
    [({}, Thinking.BEGUN), ({"thinking": False}, Thinking.NO), ({"enable_thinking": False}, Thinking.NO)],
)
def test_the_prompt_opens_a_thought_unless_either_switch_is_off(tokenizer, kwargs, thinking):
    assert tokenizer.prepare(GenerateRequest(HELLO, template_kwargs=kwargs), 999).thinking is thinking


@pytest.mark.parametrize(
    ("calls", "results", "order"),
    [
        (["call_x", "call_y"], ["call_y", "call_x"], [1, 0]),
        (["functions.g:7", "functions.f:0"], ["functions.g:7", "functions.f:0"], [0, 1]),
        (["same", "same"], ["same", "same"], [0, 1]),
        ([None, None], [None, None], [0, 1]),
        (["a", "b"], ["unknown", "a"], [0, 1]),
    ],
)
def test_the_history_has_kimis_ids_whatever_the_client_sends(tokenizer, calls, results, order):
    called = [{"id": id, "function": {"name": name, "arguments": "{}"}} for id, name in zip(calls, "fg", strict=True)]
    turn = [{"role": "assistant", "content": "", "tool_calls": called}]
    turn += [{"role": "tool", "content": "Done.", "tool_call_id": id} for id in results]
    text = tokenizer.chat_template.render(GenerateRequest([*HELLO, *turn, *turn]))
    ids = ["functions.f:0", "functions.g:1", "functions.f:2", "functions.g:3"]
    assert [each.partition("<")[0] for each in text.split("<|tool_call_begin|>")[1:]] == ids
    answered = [each.partition("\n")[0] for each in text.split("## Return of ")[1:]]
    assert answered == [ids[first + index] for first in (0, 2) for index in order]


def test_tools_are_declared_in_typescript(tokenizer):
    place = {"type": "object", "description": "A place.", "properties": {"name": {"type": ["string", "null"]}}}
    fields = {
        "unit": {"enum": ["m", None], "default": "m"},
        "exact": {"type": "boolean", "default": True},
        "where": {"anyOf": [{"$ref": "#/$defs/Place"}, {}], "description": "Two\n\nlines."},
        "days": {"type": "array", "maxItems": 7, "items": {"type": "integer", "minimum": 1, "maximum": 31}},
        "tags": {"type": "object", "additionalProperties": {"type": "array"}},
    }
    schema = {"properties": fields, "required": ["where"], "additionalProperties": False, "$defs": {"Place": place}}
    tree = {"type": "object", "properties": {"next": {"$ref": "#"}}}
    tools = Tools((Tool("tide", "Gives the tide.", schema), Tool("walk", "", tree), Tool("now", "", {})))
    declared = """# Tools

## functions
namespace functions {
// A place.
interface Place {
  name?: string | null
}
// Gives the tide.
type tide = (_: {
  // Two

  // lines.
  where: Place | any,
  // maxItems: 7
  days?: Array<
    // maximum: 31, minimum: 1
    number
  >,
  // Default: True
  exact?: boolean,
  tags?: {
    [k: string]: Array<any>
  },
  // Default: "m"
  unit?: "m" | None,
  [k: string]: never
}) => any;
interface parameters {
  next?: parameters
}
type walk = (_: parameters) => any;
type now = (_: {}) => any;
}
"""
    text = tokenizer.chat_template.render(GenerateRequest(HELLO, tools=tools))
    assert text.startswith(f"<|im_system|>tool_declare<|im_middle|>{declared}<|im_end|>")


@pytest.mark.parametrize(
    "field",
    [
        {"oneOf": [{"type": "string"}]},
        {"$ref": "#/definitions/x"},
        {"type": "string", "description": 5},
        7,
        json.loads('{"type": "object", "properties": {"a": ' * 17 + "{}" + "}}" * 17),
    ],
)
def test_a_schema_that_has_no_typescript_is_declared_in_json_with_sorted_keys(tokenizer, field):
    tools = Tools((Tool("f", "", {"type": "object", "properties": {"a": field}}),))
    assert declare_tools(tools.offered) is None
    assert json.dumps(tools.nested(), sort_keys=True) in tokenizer.chat_template.render(
        GenerateRequest(HELLO, tools=tools)
    )


@pytest.mark.parametrize("named", [None, 'odd "one"'])
def test_a_forced_call_follows_the_thought(files, tokenizer, named):
    grammars = GrammarWorker(files.tokenizer_file, files.vocab_size, files.eos_token_ids)
    asked = GenerateRequest(HELLO, tools=replace(TOOLS, required=True, named=named))
    answer = babble((None, tokenizer, grammars, files.vocab_size), asked, 0, "Hm {.</think>")
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm {.", "", "tool_calls")
    assert {call.name for call in answer.calls} <= ({named} if named else {"count", 'odd "one"'})
    assert all(json.loads(call.arguments)["n"] in (1, 2) for call in answer.calls)


def section(*calls, space=""):
    parts = (
        ("<|tool_call_begin|>", id, "<|tool_call_argument_begin|>", given, "<|tool_call_end|>") for id, given in calls
    )
    return space.join(["<|tool_calls_section_begin|>", *map(space.join, parts), "<|tool_calls_section_end|>"])


TWO = ("functions.a.b:c:0", '{"s": "}<|tool_call_end|>"}'), ("g:11", "")
CALLS = [("a.b:c", TWO[0][1]), ("g", "{}")]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Hm.</think>Sure." + section(*TWO), ("Hm.", "Sure.", CALLS, "tool_calls")),
        ("Hm.</think>" + section(*TWO, space=" \n"), ("Hm.", "", CALLS, "tool_calls")),
        ("Hm. " + section(*TWO) + "</think>", ("Hm.", "", CALLS, "tool_calls")),
        ("</think>" + section(*TWO).partition("}")[0], ("", "", [("a.b:c", '{"s": "')], "length")),
        ("</think>" + section(), ("", section(), [], "stop")),
    ],
    ids=["after text", "with space", "in the thought", "cut short", "none"],
)
def test_calls_are_read_however_they_are_streamed(answer, expected):
    for cuts in (None, []):
        assert read(answer, ToolFormat.KIMI, Thinking.BEGUN, cuts=cuts) == expected
