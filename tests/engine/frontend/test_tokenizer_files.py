"""Tokenizers that differ from the first-run model's: one that adds a BOS token, and Mistral's large one."""

import json
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from slackwater.core.requests import GenerateRequest
from slackwater.engine.frontend.tokenizer import Tokenizer

BOS, EOS, FIG, MC, COY, MCCOY = 1, 2, 3, 4, 5, 6


def tokenizer_of(folder, template="<s> $A", vocab_size=7, **config):
    words = ["<unk>", "<s>", "</s>", "fig", "Mc", "Coy", "McCoy"]
    words += map(str, range(vocab_size - len(words)))
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    letters = pre_tokenizers.Split(tokenizers.Regex(r"\p{L}+"), "isolated")
    codec.pre_tokenizer = pre_tokenizers.Sequence([letters, pre_tokenizers.WhitespaceSplit()])
    codec.add_special_tokens(words[:3])
    codec.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    codec.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    files = {"folder": folder, "tokenizer_file": folder / "tokenizer.json"}
    return Tokenizer(
        SimpleNamespace(**files, vocab_size=vocab_size, eos_token_ids=frozenset(), reasoning=False, vision=None)
    )


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("<s> $A", "fig fig", [BOS, FIG, FIG]),
        ("<s> $A", "<s>fig", [BOS, FIG]),
        ("<s> $A", "<s>", [BOS]),
        ("<s> $A", "", [BOS]),
        ("<s> $A", "<s><s>fig", [BOS, BOS, FIG]),
        ("<s> $A", "fig<s>", [BOS, FIG, BOS]),
        ("<s> $A </s>", "<s>fig", [BOS, FIG, EOS]),
        ("$A", "<s><s>fig", [BOS, BOS, FIG]),
        ("$A", "fig fig", [FIG, FIG]),
    ],
)
def test_a_raw_prompt_gets_a_bos_token_only_if_it_has_none(tmp_path, template, text, expected):
    assert tokenizer_of(tmp_path, template).prompt(GenerateRequest(text=text), 100) == expected


def test_token_ids_are_taken_as_they_are(tmp_path):
    assert tokenizer_of(tmp_path).prompt(GenerateRequest(token_ids=[BOS, BOS, FIG]), 100) == [BOS, BOS, FIG]


@pytest.mark.parametrize(
    ("model_type", "version", "vocab_size", "expected"),
    [
        ("mistral", "4.49.0", 100_001, [MC, COY]),
        ("mistral", "4.49.0", 7, [MCCOY]),
        ("mistral", "5.0.0", 100_001, [MCCOY]),
        ("qwen2", "4.57.3", 100_001, [MCCOY]),
    ],
)
def test_only_a_large_mistral_tokenizer_from_before_transformers_5_gets_mistrals_pattern(
    tmp_path, model_type, version, vocab_size, expected
):
    """Mistral's pattern starts a new piece at a capital letter."""
    ours = tokenizer_of(tmp_path, "$A", vocab_size, model_type=model_type, transformers_version=version)
    assert ours.prompt(GenerateRequest(text="McCoy"), 100) == expected
    assert PreTrainedTokenizerFast.from_pretrained(tmp_path, fix_mistral_regex=True).encode("McCoy") == expected
