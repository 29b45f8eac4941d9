"""llguidance's matchers over a vocabulary of single bytes, for tests of what a grammar allows."""

import random

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from slackwater.engine.frontend.schemas import LIMITS
from slackwater.engine.frontend.tool_formats import MARKERS

_EOS = 256
MARKER_IDS = {marker: _EOS + 1 + number for number, marker in enumerate(sorted(MARKERS))}


class _Bytes:
    eos_token_id, bos_token_id = _EOS, None
    tokens = (*(bytes([each]) for each in range(256)), b"<eos>", *(marker.encode() for marker in MARKER_IDS))
    special_token_ids = (_EOS, *MARKER_IDS.values())

    def __call__(self, text: bytes | str) -> list[int]:
        return list(text if isinstance(text, bytes) else text.encode())


_TOKENIZER = LLTokenizer(TokenizerWrapper(_Bytes()))
_WEIGHTS = [30 if chr(each) in '"}],' else 1 if 32 <= each < 127 else 0.05 for each in range(256)] + [30]
"""Closing characters are likelier, so that answers end."""


def matcher(grammar: str) -> LLMatcher:
    compiled = LLMatcher(_TOKENIZER, grammar, log_level=0, limits=LIMITS)
    assert not compiled.is_error(), compiled.get_error()
    return compiled


def allows(grammar: str, *parts: str | int) -> bool:
    """Whether the texts and token ids make a whole answer."""
    compiled = matcher(grammar)
    tokens = [token for part in parts for token in ([part] if isinstance(part, int) else part.encode())]
    return compiled.consume_tokens(tokens) and compiled.is_accepting()


def random_answer(compiled: LLMatcher, dice: random.Random, most_bytes: int = 600) -> str | None:
    """None if it had not ended by `most_bytes`."""
    own, answer = compiled.deep_copy(), bytearray()
    while len(answer) < most_bytes:
        bias = own.compute_logit_bias()
        assert not own.is_error(), (own.get_error(), answer)
        allowed = [token for token in range(_EOS + 1) if bias[token]]
        (token,) = dice.choices(allowed, [_WEIGHTS[each] for each in allowed])
        if token == _EOS:
            return answer.decode()
        own.consume_token(token)
        answer.append(token)
    return None
