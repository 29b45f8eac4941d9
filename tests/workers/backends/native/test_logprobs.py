"""Tokens' true bytes, and their places in an echoed text, with a byte-level tokenizer and a SentencePiece one."""

from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, processors

from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.outputs import PromptLogprobs
from slackwater.protocol.openai.completion_objects import chat_logprobs, text_logprobs
from slackwater.workers.backends.native.logprobs import Echo, token_logprob


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(fetch(FIRST_RUN_MODEL))


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """Built as Llama 2's is."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "é", "\ufffd"]
    codec = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    codec.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    codec.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    codec.decoder, folder = decoders.Sequence(steps), tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(tokenizer_object=codec, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    source = {"folder": folder, "tokenizer_file": folder / "tokenizer.json", "vocab_size": len(pieces)}
    return Tokenizer(SimpleNamespace(**source, eos_token_ids=frozenset(), reasoning=False, vision=None))


@pytest.mark.parametrize(("kind", "start"), [("byte_level", ""), ("byte_fallback", "<s> ")])
def test_the_bytes_of_tokens_and_of_alternatives_join_to_the_text(request, kind, start):
    tokenizer, text = request.getfixturevalue(kind), "a 🦩é 北\ufffd\n𓀀 a"
    token_ids = tokenizer.prompt(GenerateRequest(text=text), 99)
    content = chat_logprobs([token_logprob(tokenizer, each, -1, [(5, -1), (each, -2)]) for each in token_ids]).content
    assert bytes(byte for each in content for byte in each.bytes) == (start + text).encode()
    assert [each.top_logprobs[1].bytes for each in content] == [each.bytes for each in content]


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_offsets_point_into_the_echoed_text_past_a_bos_token_and_a_divided_character(request, kind):
    tokenizer, asked = (
        request.getfixturevalue(kind),
        GenerateRequest(None, "a🦩 a", None, Sampling(logprobs=0), echo=True),
    )
    token_ids = tokenizer.prompt(asked, 99)
    scored = PromptLogprobs(0, np.full(len(token_ids) - 1, -1.0), *np.zeros((2, len(token_ids) - 1, 0), int))
    (delta,) = Echo(tokenizer, asked, token_ids).before(scored)
    logprobs = text_logprobs(delta.logprobs)
    offsets = dict(zip(logprobs.tokens, logprobs.text_offset, strict=True))
    assert (delta.text, logprobs.text_offset[0], offsets[" a"]) == (asked.text, 0, 2)
    assert [offset for token, offset in offsets.items() if token.startswith("bytes:\\xf0")] == [1]
