"""Templates and grammars, on the real tokenizer with each family's markers and a template in its style."""

import json
from dataclasses import replace
from itertools import product

import jsonschema
import numpy as np
import pytest
import transformers

from slackwater.core.errors import RequestError
from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.core.results import Delta
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.execution.sampler import sample
from slackwater.engine.frontend.grammar_worker import GrammarWorker
from slackwater.engine.frontend.schemas import json_rule
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.frontend.tool_formats import ToolFormat
from slackwater.engine.models.checkpoint import fetch
from tests.engine.harness import sampling_metadata

CALL = {
    ToolFormat.HERMES: '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
    ToolFormat.LLAMA: '{{ raise_exception("one") if loop.length > 1 }}'
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    ToolFormat.MISTRAL_LIST: '{{ raise_exception("id") if c.id | length != 9 }}[TOOL_CALLS] [{{ f | tojson }}]',
    ToolFormat.MISTRAL_NAMED: "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    ToolFormat.KIMI: "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}",
}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    "{% set f = c.function %}CALL{% endfor %}{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% elif forced %}<think>\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = Tools((Tool("count", "Counts sheep.", SCHEMA), Tool('odd "one"', "", SCHEMA)))
HISTORY = [
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "x", "function": {"name": "count", "arguments": '{"n": 1}'}}] * 2,
    },
    *[{"role": "tool", "tool_call_id": "x", "content": "Seven."}] * 2,
]


def grammar_worker(checkpoint):
    return GrammarWorker(checkpoint.tokenizer_file, checkpoint.vocab_size, checkpoint.eos_token_ids)


@pytest.fixture(scope="module", params=ToolFormat, ids=lambda form: form.name)
def model(request, tmp_path_factory):
    real, folder = fetch(FIRST_RUN_MODEL), tmp_path_factory.mktemp("model")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(real.folder)
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"], special_tokens=True)
    if request.param is ToolFormat.HERMES:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE.replace("CALL", CALL[request.param])
    tokenizer.save_pretrained(folder)
    checkpoint = replace(
        real, folder=folder, reasoning=True, config=replace(real.config, vocab_size=len(tokenizer) + 9)
    )
    return request.param, Tokenizer(checkpoint), grammar_worker(checkpoint), checkpoint.config.vocab_size


def test_the_format_is_found_and_a_history_of_parallel_calls_is_written_in_it(model):
    form, tokenizer, *_ = model
    assert (tokenizer.chat_template.format, tokenizer.chat_template.knows_tools) == (form, True)
    text = tokenizer.chat_template.render(GenerateRequest(HISTORY, tools=TOOLS))
    assert text.count('{"n": 1}') == 2 and text.count("Counts sheep.") == 1


def babble(model, asked, seed, thought=""):
    """What a model of random logits says under the request's grammar."""
    _, tokenizer, grammars, vocab_size = model
    prompt, random = tokenizer.prepare(asked, 999), np.random.default_rng(seed)
    grammars.remove(0)
    grammars.compile(prompt.grammar)
    mask = grammars.mask(0, output := tokenizer._codec.encode(thought).ids)
    while not (output and output[-1] in tokenizer.eos_token_ids):
        assert len(output) < 900 and isinstance(mask, bytes)
        logits = random.random(vocab_size, np.float32)
        output.append(sample(logits, sampling_metadata(prompt.token_ids, output), mask).token_id)
        mask = grammars.mask(0, output[-1:])
    text = tokenizer.decode(output, markers=True)
    parser = tokenizer.chat_template.output_parser(asked, prompt.thinking)
    return parser.parse(Delta(0, text, finish_reason="stop")) if parser else Delta(0, text)


@pytest.mark.parametrize("named", [None, 'odd "one"'])
def test_a_forced_call_is_valid_whatever_the_model_would_rather_say(model, named):
    tools = replace(TOOLS, required=True, named=named)
    for seed in range(3):
        answer = babble(model, GenerateRequest(HISTORY, tools=tools, template_kwargs={"enable_thinking": False}), seed)
        assert (answer.finish_reason, answer.text) == ("tool_calls", "")
        assert named is None or [call.name for call in answer.calls] == [named]
        for call in answer.calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMA)


@pytest.mark.parametrize(("kwargs", "thought"), [({}, "<think>Hm {.</think>"), ({"forced": True}, "Hm {.</think>")])
def test_a_schema_binds_only_what_follows_the_thought(model, kwargs, thought):
    answer = babble(model, GenerateRequest(HISTORY[:1], schema=SCHEMA, template_kwargs=kwargs), 0, thought)
    assert answer.reasoning == "Hm {." and json.loads(answer.text)["n"] in (1, 2)


def test_a_template_that_knows_no_tools_is_given_them_and_their_history_as_text():
    chat = Tokenizer(fetch(FIRST_RUN_MODEL)).chat_template
    text = chat.render(GenerateRequest(HISTORY, tools=TOOLS))
    assert text.startswith("<|im_start|>system\nYou can call") and "Counts sheep." in text
    assert text.count('<tool_call>\n{"name": "count", "arguments": {"n": 1}}') == 2
    assert "user\n<tool_response>\nSeven.\n</tool_response>\n<tool_response>" in text
    with pytest.raises(RequestError, match="cannot set `tokenize`"):
        chat.render(GenerateRequest(HISTORY, template_kwargs={"tokenize": True}))


def test_only_dates_that_exist_fit_the_date_formats():
    checkpoint = fetch(FIRST_RUN_MODEL)
    grammars, encode = grammar_worker(checkpoint), Tokenizer(checkpoint)._codec.encode
    dates = {"2024-02-29": True, "2000-02-29": True, "0001-12-31": True, "2023-02-28": True, "2023-11-30": True}
    dates |= dict.fromkeys(["2023-02-29", "1900-02-29", "0000-01-01", "2023-04-31"], False)
    for (date, exists), (kind, rest) in product(dates.items(), [("date", ""), ("date-time", "T10:00:00Z")]):
        grammars.remove(0)
        grammars.compile("start: " + json_rule({"type": "string", "format": kind}))
        assert isinstance(grammars.mask(0, encode(f'"{date}{rest}"').ids), bytes) == exists, date
