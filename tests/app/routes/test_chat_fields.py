"""Continued messages, thinking parts, sampling defaults and odd lines in a batch file, as the backend gets them."""

import pytest

from slackwater.engine.models.generation_config import sampling_defaults
from tests.app.routes.test_openai_batches import Jobs, line

ASKED = {"role": "user", "content": "Name a fruit."}
BEGUN = {"role": "assistant", "content": "One fruit is"}
RECOMMENDED = (("temperature", 0.3), ("top_p", 0.9), ("top_k", 20))


def chat(site, *messages, **fields):
    return site.http.post("/v1/chat/completions", json={"model": "m", "messages": messages, **fields})


def received(site, response):
    response.raise_for_status()
    return site.backend.seen[-1][0]


@pytest.mark.parametrize(
    ("last", "fields"),
    [
        ({"prefix": True}, {}),
        ({"partial": True}, {}),
        ({}, {"continue_final_message": True}),
        ({}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
def test_each_way_to_continue_a_message_means_the_same(shared, last, fields):
    request = received(shared, chat(shared, ASKED, BEGUN | last, **fields))
    assert (request.messages, request.continue_final_message) == ([ASKED, BEGUN], True)


def test_an_unmarked_or_empty_last_message_is_not_continued(shared):
    assert not received(shared, chat(shared, ASKED, BEGUN | {"prefix": False})).continue_final_message
    request = received(shared, chat(shared, ASKED, {"role": "assistant", "content": "", "prefix": True}))
    assert (request.messages, request.continue_final_message) == ([ASKED], False)


@pytest.mark.parametrize(
    ("messages", "fields", "words"),
    [
        ([ASKED], {"continue_final_message": True}, "end with an assistant's message"),
        ([ASKED, BEGUN], {"continue_final_message": True, "add_generation_prompt": True}, "begins a new message"),
        ([ASKED, BEGUN | {"prefix": True}], {"response_format": {"type": "json_object"}}, "under a schema"),
        ([ASKED], {"add_generation_prompt": False}, "`add_generation_prompt` is not supported"),
        ([ASKED], {"min_tokens": 9, "max_tokens": 8}, "above the limit of 8"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(shared, messages, fields, words):
    answer = chat(shared, *messages, **fields)
    assert (answer.status_code, words in answer.json()["error"]["message"]) == (400, True), answer.text


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "h"}, {"type": "text", "text": "m"}]},
        {"type": "reasoning", "reasoning": "hm"},
        {"type": "reasoning", "text": "hm"},
    ],
)
def test_a_thinking_part_in_the_history_becomes_its_reasoning(shared, thought):
    parts = [{"type": "redacted_thinking", "data": "x"}, thought, {"type": "output_text", "text": "b"}]
    request = received(shared, chat(shared, ASKED, {"role": "assistant", "content": parts}, ASKED))
    assert request.messages[1] == {"role": "assistant", "content": "b", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    ("setting", "unset", "on_run"), [("api", (1, 1, None), (0.6, 1, None)), ("model", (0.3, 0.9, 20), (0.3, 0.9, 20))]
)
def test_a_checkpoints_sampling_values_fill_only_what_is_unset(start, setting, unset, on_run):
    site = start(sampling_defaults=setting)
    site.backend = site.worker(sampling_defaults=RECOMMENDED)
    site.http.get("/v1/models")

    def values(response=None):
        sampling = (received(site, response) if response else site.backend.seen[-1][0]).sampling
        return sampling.temperature, sampling.top_p, sampling.top_k

    assert values(chat(site, ASKED, top_p=None)) == unset
    assert values(site.http.post("/v1/responses", json={"model": "m", "input": "a"})) == unset
    assert values(chat(site, ASKED, temperature=1, top_p=1, top_k=0)) == (1, 1, None)
    assert values(chat(site, ASKED, top_p=0))[0] == 0
    site.finished(site.submit("a"))
    assert values() == on_run


def test_only_values_that_a_request_could_have_are_taken_from_a_checkpoint():
    config = {
        "temperature": 1e-9,
        "top_k": 0,
        "top_p": "0.9",
        "min_p": 0.05,
        "repetition_penalty": 7,
        "do_sample": True,
    }
    assert sampling_defaults(config) == (("temperature", 0.0), ("min_p", 0.05))


def test_a_line_with_a_value_that_no_request_may_have_fails_alone(site):
    site.worker()
    bad = [line("half", "Name a X.").replace("X", "\\ud83d"), line("huge", seed=2**70), line("nan", top_p=float("nan"))]
    batch, good, failed = Jobs(site).run([line("a"), *bad, line("b", model=site.alias)])
    assert (batch.status, sorted(good), sorted(failed)) == ("completed", ["a", "b"], ["half", "huge", "nan"])
    assert "body.messages[0].content" in failed["half"]["response"]["body"]["error"]["message"]
