"""Reads Kimi's `tiktoken.model`, which lists only the ordinary tokens, as a tokenizer of the `tokenizers` library.

The checkpoint keeps the rest in Python code, which we never run: the pattern that splits text, and the reserved ids.
"""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from slackwater.engine.frontend.token_bytes import BYTE_LEVEL_SPELLING

_RESERVED_IDS = 256

_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def read_tiktoken(file: Path) -> Tokenizer:
    ranks = {
        base64.b64decode(token).decode("latin-1").translate(BYTE_LEVEL_SPELLING): int(rank)
        for token, rank in map(bytes.split, filter(None, file.read_bytes().splitlines()))
    }
    tokenizer = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    split = pre_tokenizers.Split(Regex("|".join(_PIECES)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel()

    # Ids are given out in order, so one that has no name still needs a token, or all after it would shift.
    named = tokenizer_config(file.parent)["added_tokens_decoder"]
    ids = range(len(ranks), len(ranks) + _RESERVED_IDS)
    reserved = (named.get(str(id), {"content": f"<|reserved_token_{id}|>"}) for id in ids)
    tokenizer.add_tokens(
        [AddedToken(each["content"], special=each.get("special", True), normalized=False) for each in reserved]
    )
    return tokenizer


def tokenizer_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "tokenizer_config.json").read_bytes()))


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins any two neighbours that spell a token, and the token of the lowest rank first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
