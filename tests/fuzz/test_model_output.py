"""Whatever a model writes is parsed, in linear time and the same way however it is chunked, and can be streamed."""

import json

import pytest

from slackwater.core.requests import Tool, Tools
from slackwater.core.results import Delta, Generation
from slackwater.engine.frontend.output_parser import OutputParser
from slackwater.engine.frontend.tool_formats import KIMI_ARGUMENTS, KIMI_CALL, MARKERS, Thinking, ToolFormat
from slackwater.store import codec
from tests.fuzz.mutations import in_pieces, mutated_value

OFFERED = (Tool("f", "", {}),)
CALLS = [{"name": "f", "arguments": {"a": '}"\\', "b": [{}]}}, {"parameters": {"a": 1}, "name": "f"}]
WORDS = [*sorted(MARKERS), *' \n{}[],;:"\\', "f", "é😀", " " * 300, "<tool", "</thi", '{"name": "f", "arguments": ']


def parsed(pieces, thinking, tools, form, structured=False, reason="stop"):
    parser, deltas = OutputParser(thinking, tools, form, structured=structured), []
    for delta in [
        *(Delta(text=piece) for piece in pieces[:-1]),
        Delta(text="".join(pieces[-1:]), finish_reason=reason),
    ]:
        deltas.append(parser.parse(delta))
        if deltas[-1].finish_reason:
            break
    generation = Generation.from_deltas(deltas)
    assert codec.encode_outcome(generation)[0] is generation, "it can be stored"
    (choice,) = generation.choices
    assert all(call.id and call.name for call in choice.calls)
    return choice.reasoning, choice.text, [(call.name, call.arguments) for call in choice.calls]


def test_any_output(fuzz):
    def check(rng):
        form, thinking = rng.choice(list(ToolFormat)), rng.choice(list(Thinking))
        tools = rng.choice([None, Tools(OFFERED), Tools(OFFERED), Tools(OFFERED, parallel=False)])
        call = json.dumps(mutated_value(rng, rng.choice(CALLS)))
        call = f"{KIMI_CALL}functions.f:0{KIMI_ARGUMENTS}{call}" if form is ToolFormat.KIMI else call
        text = "".join(rng.choices([*WORDS, *[form.opener, call, form.opener + call] * 4], k=rng.randint(0, 12)))
        options = thinking, tools, form, rng.random() < 0.2, rng.choice(["stop", "length"])
        whole = parsed([text], *options)
        assert parsed(in_pieces(rng, text), *options) == whole
        if tools is None and thinking is Thinking.NO:
            assert whole == ("", text, [])
        return form, bool(whole[2])

    assert len(fuzz(check, 1000)) == 2 * len(ToolFormat), "each format gives calls, and also text"


@pytest.mark.parametrize(
    "call",
    [
        '{"arguments": {}, "name": "\\ud800"}',
        '{"name": "f", "arguments": "\\ud800"}',
        '{"name": "f", "arguments": NaN}',
    ],
)
def test_a_call_that_no_response_could_carry_stays_text(call):
    text = f"<tool_call>{call}"
    assert parsed([text], Thinking.NO, Tools(OFFERED), ToolFormat.HERMES) == ("", text, [])


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("thinking", "start", "piece", "pieces"),
    [
        (Thinking.NO, "a", " " * 256, 20_000),
        (Thinking.MAYBE, "", " " * 256, 20_000),
        (Thinking.BEGUN, "", " " * 256, 20_000),
        (Thinking.NO, '<tool_call>{"name": "', "{" * 200_000, 1),
    ],
    ids=["space in text", "space before a thought", "space in a thought", "braces in a name"],
)
def test_a_long_run_is_not_searched_again_for_each_token(thinking, start, piece, pieces):
    """The runs are so long that a parser with quadratic time meets the timeout."""
    reasoning, text, calls = parsed([start, *[piece] * pieces, "z"], thinking, Tools(OFFERED), ToolFormat.HERMES)
    whole = start + piece * pieces + "z"
    assert (reasoning, text, calls) == (("z", "", []) if thinking is Thinking.BEGUN else ("", whole, []))
