import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.frontend.detokenizer import Detokenizer
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.models.checkpoint import fetch

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(fetch(FIRST_RUN_MODEL))


def stream(tokenizer, token_ids, stop=()):
    detokenizer, pieces = Detokenizer(tokenizer, stop, []), []
    for index, token_id in enumerate(token_ids, 1):
        pieces.append(detokenizer.push(token_id, last=index == len(token_ids)))
        if detokenizer.stop_sequence:
            break
    return pieces


def test_a_chat_is_tokenized_as_transformers_does(tokenizer):
    messages = [{"role": "user", "content": "Name a fruit.\x00 🍐"}]
    theirs = transformers.AutoTokenizer.from_pretrained(FIRST_RUN_MODEL)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.prompt(GenerateRequest(messages=messages), 100) == expected


@pytest.mark.parametrize(
    ("request_", "kind", "param"),
    [
        (GenerateRequest(text="fig " * 500), Kind.CONTEXT_LENGTH_EXCEEDED, "prompt"),
        (GenerateRequest(text="x" * 10**7), Kind.CONTEXT_LENGTH_EXCEEDED, "prompt"),
        (GenerateRequest(token_ids=[1] * 64), Kind.CONTEXT_LENGTH_EXCEEDED, "prompt"),
        (GenerateRequest(text=""), Kind.INVALID_REQUEST, "prompt"),
        (GenerateRequest(token_ids=[49152]), Kind.INVALID_REQUEST, "prompt"),
        (GenerateRequest(text="a", sampling=Sampling(logit_bias={-1: 1})), Kind.INVALID_REQUEST, "logit_bias"),
        (GenerateRequest(text="a", sampling=Sampling(stop_token_ids=(49152,))), Kind.INVALID_REQUEST, "stop_token_ids"),
    ],
)
def test_a_request_that_can_never_run_is_refused_by_field(tokenizer, request_, kind, param):
    with pytest.raises(RequestError) as refusal:
        tokenizer.prompt(request_, 64)
    assert (refusal.value.failure.kind, refusal.value.failure.param) == (kind, param)


@seeded
@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), min_size=1, max_size=14))
def test_streamed_pieces_add_up_to_the_whole_decoding(tokenizer, token_ids):
    assert "".join(stream(tokenizer, token_ids)) == tokenizer.decode(token_ids)


@seeded
@given(st.text("ab \n🍐é北", min_size=1, max_size=30), st.text("ab \n🍐é北", min_size=1, max_size=3))
def test_text_ends_before_its_stop_string_and_no_character_is_cut(tokenizer, text, stop):
    token_ids = tokenizer.prompt(GenerateRequest(text=text), 1000)
    assert "".join(stream(tokenizer, token_ids, (stop,))) == text.split(stop)[0]
