"""OpenAI's routes, through the `openai` package."""

import openai
import pytest

from tests.support.services import wait_for

# The package marks its legacy completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "red pear"}]


@pytest.fixture(scope="module")
def client(shared):
    return shared.openai()


@pytest.mark.parametrize("prefix", ["", "/client/v4/accounts/any/ai"])
def test_chat_and_models_work_under_both_prefixes(shared, prefix):
    client = shared.openai(prefix)
    answer = client.chat.completions.create(model=shared.alias, messages=HELLO, logprobs=True, top_logprobs=1)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == ("red pear", "stop", shared.alias)
    assert [(entry.bytes, entry.top_logprobs[0].token) for entry in choice.logprobs.content] == [
        (list(b"red"), "red"),
        (list(b" pear"), " pear"),
    ]
    assert (answer.usage.total_tokens, answer.usage.prompt_tokens_details.cached_tokens) == (4, 0)
    assert [model.id for model in client.models.list()] == ["m", shared.alias]
    assert client.models.retrieve(shared.alias).id == shared.alias
    with pytest.raises(openai.NotFoundError) as refused:
        client.chat.completions.create(model="other", messages=HELLO)
    assert (refused.value.code, refused.value.param) == ("model_not_found", "model")


def test_stream_adds_up_to_the_plain_answer(client):
    with client.chat.completions.stream(model="m", messages=HELLO, n=2) as stream:
        answer = stream.get_final_completion()
    assert [(choice.message.role, choice.message.content) for choice in answer.choices] == [
        ("assistant", "red pear")
    ] * 2
    assert answer.usage is None


def test_stream_reports_usage_once_at_its_end_when_asked(client):
    *chunks, last = client.chat.completions.create(
        model="m", messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert [(chunk.choices[0].finish_reason, chunk.usage) for chunk in chunks] == [(None, None)] * 2 + [("stop", None)]
    assert (last.choices, last.usage.total_tokens) == ([], 4)


def test_failure_in_mid_stream_raises(client):
    stream = client.completions.create(model="m", prompt="red !fail", stream=True)
    assert next(stream).choices[0].text == "red"
    with pytest.raises(openai.APIError, match="The script failed"):
        next(stream)


def test_text_parts_reach_the_prompt_in_order_and_a_damaged_image_is_refused(client):
    parts = [{"type": "text", "text": "Say a colour."}, {"type": "text", "text": "One word."}]
    answer = client.chat.completions.create(model="m", messages=[{"role": "user", "content": parts}])
    assert answer.choices[0].message.content == "Say a colour.\nOne word."
    parts.append({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}})
    with pytest.raises(openai.BadRequestError, match="image_url") as refused:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": parts}])
    assert refused.value.param == "messages[0].content[2].image_url"


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [("a b", ["a b"]), ([1, 2], ["1 2"]), (["a b", "c"], ["a b", "c"]), ([[1], [2, 3]], ["1", "2 3"])],
)
def test_completions_number_their_choices_by_prompt_plain_and_streamed(client, prompt, texts):
    expected = [text for text in texts for _ in range(2)]
    answer = client.completions.create(model="m", prompt=prompt, n=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.completion_tokens == len(" ".join(expected).split())

    *chunks, last = client.completions.create(
        model="m", prompt=prompt, n=2, stream=True, stream_options={"include_usage": True}
    )
    streamed = [""] * len(expected)
    for chunk in chunks:
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert (streamed, last.usage) == (expected, answer.usage)
    assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == len(expected)


def test_one_bad_prompt_fails_a_streamed_list_and_frees_the_others(shared, client):
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="m", prompt=["a !block", "fig " * 9000], stream=True)
    assert refused.value.code == "context_length_exceeded"
    wait_for(lambda: shared.backend.active == 0)


def test_completions_have_the_legacy_logprobs_and_take_ignore_eos(client):
    request = {"model": "m", "prompt": "red pear", "logprobs": 1, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    (choice,) = client.completions.create(**request).choices
    assert choice.finish_reason == "length"
    assert choice.logprobs.to_dict() == {
        "tokens": ["red", " pear", "red"],
        "token_logprobs": [-0.5] * 3,
        "top_logprobs": [{"red": -0.5}, {" pear": -0.5}, {"red": -0.5}],
        "text_offset": [0, 3, 8],
    }
    streamed = [chunk.choices[0].logprobs for chunk in client.completions.create(**request, stream=True)]
    assert [logprobs.text_offset for logprobs in streamed if logprobs] == [[0], [3], [8]]


def test_unknown_route_has_openais_error_body(client):
    with pytest.raises(openai.NotFoundError, match="No route for GET /v1/vector_stores"):
        client.vector_stores.list()
