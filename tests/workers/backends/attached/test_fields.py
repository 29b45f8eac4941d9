"""What each kind of server is sent for a client's request."""

import pytest

from slackwater.app.sampling_defaults import with_sampling_defaults
from slackwater.core.errors import RequestError
from slackwater.core.models import Capabilities
from slackwater.core.requests import GenerateRequest
from slackwater.protocol.openai.completions import parse_chat, parse_completion
from slackwater.protocol.openai.embeddings import parse_embedding
from slackwater.protocol.openai.responses import parse_response
from slackwater.protocol.workers_ai.run import read_request
from slackwater.store import codec
from slackwater.workers.backends.attached.fields import REFUSED, TAKEN_BY, WITHHELD, pooling_fields
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.wire import body_of
from tests.support.services import TOOLS

VLLM, SGLANG, LLAMA_CPP, OLLAMA, OTHER = ServerKind
HI = [{"role": "user", "content": "Hi"}]
F, G = ({"type": "function", "function": {"name": name, "strict": True}} for name in "fg")
NAMED = {"type": "function", "function": {"name": "f"}}
_TRANSPORT = ("stream", "stream_options", "timings_per_token", "messages", "prompt")


def info(kind):
    return ServerInfo(kind, "theirs", 512, Capabilities())


def fields_of(request, kind):
    return {name: value for name, value in body_of(request, info(kind), {}).items() if name not in _TRANSPORT}


def sent(kind, **fields):
    return fields_of(parse_chat({"model": "m", "messages": HI} | fields).requests[0], kind)


@pytest.mark.parametrize("kind", ServerKind)
def test_what_the_client_did_not_set_is_not_sent(kind):
    assert sent(kind, temperature=None) == {}
    assert fields_of(parse_completion({"model": "m", "prompt": "a"}).requests[0], kind) == {}
    assert fields_of(parse_response({"model": "m", "input": "a"}).request, kind) == {}
    on_run = read_request({"prompt": "a"}, ())[1]
    for from_model, expected in ((False, {"temperature": 0.6}), (True, {})):
        assert fields_of(with_sampling_defaults(on_run, Capabilities(), from_model=from_model), kind) == expected


def test_each_server_is_asked_to_continue_a_message_in_its_own_way():
    messages = [*HI, {"role": "assistant", "content": "Hel", "prefix": True}]
    both = {"continue_final_message": True, "add_generation_prompt": False}
    assert sent(VLLM, messages=messages) == sent(LLAMA_CPP, messages=messages) == both
    assert sent(SGLANG, messages=messages, **both) == {"continue_final_message": True}
    with pytest.raises(RequestError, match="continue_final_message"):
        sent(OLLAMA, messages=messages)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "presence_penalty": 0},
        {"skip_special_tokens": False, "thinking_token_budget": 9, "mm_processor_kwargs": {"fps": 1}},
        {"min_p": 0.1, "structured_outputs": {"choice": ["a"]}, "stop_token_ids": [7], "echo": True},
        {"novel": {"a": [None]}, "user": "u", "vllm_xargs": {"ngram_size": 3}},
        {"tools": [F], "tool_choice": "none", "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": {}}}},
    ],
)
def test_what_the_client_set_is_sent_as_it_was_written(fields):
    assert sent(VLLM, **fields) == fields


@pytest.mark.parametrize("kind", ServerKind)
def test_fields_that_break_isolation_or_priority_are_withheld(kind):
    xargs = {"slackwater_controls": "{}", "kv_transfer_params": "a", "session_id": "a", "own": 1}
    hostile = dict.fromkeys(WITHHELD, 1) | {"Model": "another", "me\N{LATIN SMALL LETTER LONG S}sages": []}
    assert sent(kind, **hostile, KEEP_ALIVE=0, vllm_xargs=xargs) == {"vllm_xargs": {"own": 1}}


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        *((OTHER, {name: "a"}, name) for name in REFUSED),
        (OLLAMA, {"top_k": 5}, "top_k"),
        (OLLAMA, {"logit_bias": {"7": 1}}, "logit_bias"),
        (OLLAMA, {"ignore_eos": True}, "ignore_eos"),
        (OLLAMA, {"raw": True}, "raw"),
        (OLLAMA, {"tools": [F], "tool_choice": "required"}, "tool_choice"),
        (OLLAMA, {"tools": [F], "tool_choice": NAMED}, "tool_choice"),
        (OLLAMA, {"chat_template_kwargs": {"style": "a"}}, "chat_template_kwargs.style"),
        (LLAMA_CPP, {"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        (VLLM, {"guided_json": {}}, "guided_json"),
        (VLLM, {"prompt_logprobs": -1}, "prompt_logprobs"),
    ],
)
def test_a_field_that_would_be_ignored_or_must_not_be_sent_is_refused_by_name(kind, fields, param):
    with pytest.raises(RequestError, match=f"`{param}`") as refusal:
        sent(kind, **fields)
    assert refusal.value.failure.param == param


@pytest.mark.parametrize("fields", [{"logprobs": 1}, {"response_format": {"type": "json_object"}}])
def test_what_ollama_ignores_only_with_a_raw_prompt_is_refused_there(fields):
    with pytest.raises(RequestError, match=f"`{next(iter(fields))}` would be ignored by Ollama"):
        fields_of(parse_completion({"model": "m", "prompt": "a"} | fields).requests[0], OLLAMA)


def test_a_value_that_asks_for_nothing_is_not_refused():
    assert sent(OLLAMA, top_k=-1, ignore_eos=False, logit_bias={}, best_of=1, tools=[], tool_choice="auto") == {}


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        (OLLAMA, {"tools": [F], "tool_choice": "none"}, {}),
        (OLLAMA, {"max_completion_tokens": 5}, {"max_tokens": 5}),
        (OLLAMA, {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        (OLLAMA, {"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}),
        (LLAMA_CPP, {"repetition_penalty": 1.1}, {"repeat_penalty": 1.1}),
        (LLAMA_CPP, {"thinking_token_budget": 9}, {"thinking_budget_tokens": 9}),
        (
            LLAMA_CPP,
            {"tools": [F, G], "tool_choice": NAMED},
            {"tools": [F], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (SGLANG, {"top_k": 0, "top_p": 0}, {"top_k": -1, "temperature": 0}),
        (VLLM, {"tools": [F["function"]], "tool_choice": "any"}, {"tools": [F], "tool_choice": "required"}),
        (
            VLLM,
            {"response_format": {"type": "json_schema", "json_schema": {"type": "string"}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "answer", "schema": {"type": "string"}},
                }
            },
        ),
    ],
)
def test_a_field_that_a_server_spells_differently_is_made_to_work(kind, fields, expected):
    assert sent(kind, **fields) == expected


@pytest.mark.parametrize("kind", [VLLM, SGLANG, LLAMA_CPP])
def test_reasoning_effort_is_sent_wherever_a_model_may_read_it(kind):
    off, on = ({"enable_thinking": thinks, "thinking": thinks} for thinks in (False, True))
    low = {"reasoning_effort": "low"}
    assert sent(kind, reasoning_effort="none") == {"reasoning_effort": "none", "chat_template_kwargs": off}
    assert sent(kind, **low) == low | {"chat_template_kwargs": on | low}
    assert sent(kind, **low, chat_template_kwargs={"thinking": False})["chat_template_kwargs"] == off | low


@pytest.mark.parametrize(
    ("kind", "given", "read"),
    [(OLLAMA, "reasoning_content", "reasoning"), (LLAMA_CPP, "reasoning", "reasoning_content")],
)
def test_an_earlier_thought_is_sent_under_the_name_that_the_server_reads(kind, given, read):
    (request,) = parse_chat({"model": "m", "messages": [{"role": "assistant", given: "Hm."}, *HI]}).requests
    assert body_of(request, info(kind), {})["messages"][0][read] == "Hm."


def test_a_response_request_is_sent_as_a_chat_completion():
    body = {"model": "m", "input": "a", "min_p": 0.1, "max_output_tokens": 5, "metadata": {"a": "b"}, "store": False}
    body |= {"text": {"format": {"type": "json_schema", "name": "n", "schema": {}}}, "reasoning": {"effort": "low"}}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}}
    expected = {"min_p": 0.1, "max_tokens": 5, "response_format": form, "reasoning_effort": "low"}
    assert fields_of(parse_response(body).request, OTHER) == expected


def test_an_embedding_request_forwards_its_fields_but_no_other_input():
    def pooling(**fields):
        return pooling_fields(parse_embedding({"model": "m", "input": "a"} | fields)[1], info(VLLM))

    others = {"messages": HI, "content": "b", "priority": -1, "encoding_format": "base64"}
    assert pooling(use_activation=False, **others) == {"use_activation": False}
    with pytest.raises(RequestError, match="`embed_dtype`"):
        pooling(embed_dtype="float16")


def test_a_request_that_73b6fa9_stored_is_sent_with_the_sampling_that_it_was_accepted_with():
    request = codec.decode_request(b'\x01{"text":"a","sampling":{"max_tokens":5}}')
    neutral = {"temperature": 1, "top_p": 1, "max_tokens": 5}
    assert fields_of(request, VLLM) == neutral | {"top_k": -1, "repetition_penalty": 1}
    assert fields_of(request, OLLAMA) == neutral


def test_echo_is_sent_or_refused_for_a_request_that_was_accepted_for_the_native_engine():
    request = GenerateRequest(text="a", echo=True)
    assert fields_of(request, VLLM)["echo"] is True
    with pytest.raises(RequestError, match="`echo` would be ignored"):
        fields_of(request, OLLAMA)


def test_the_manual_lists_every_field_that_is_not_forwarded():
    page = (TOOLS.parent / "docs/attached-fields.md").read_text()
    assert [name for name in (*WITHHELD, *REFUSED, *TAKEN_BY) if f"`{name}`" not in page] == []
