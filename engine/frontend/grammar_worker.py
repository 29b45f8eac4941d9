"""What runs in a grammar's sandbox: llguidance's matchers for one grammar."""

from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from slackwater.engine.frontend.schemas import LIMITS, reason_of
from slackwater.engine.frontend.tiktoken_file import read_tiktoken


class GrammarWorker:
    _compiled: LLMatcher

    def __init__(self, tokenizer_file: Path, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        path_or_json = (
            str(tokenizer_file) if tokenizer_file.suffix == ".json" else read_tiktoken(tokenizer_file).to_str()
        )
        self._tokenizer = LLTokenizer(path_or_json, vocab_size, sorted(eos_token_ids) or None)
        self._matchers: dict[int, LLMatcher] = {}

    def compile(self, grammar: str) -> None:
        self._compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)

    def mask(self, request_id: int, new_token_ids: list[int]) -> bytes | str:
        """A bit for each token that may follow the request's output, or else why the grammar has failed."""
        if request_id not in self._matchers:
            self._matchers[request_id] = self._compiled.deep_copy()
        matcher = self._matchers[request_id]
        matcher.consume_tokens(new_token_ids)
        mask = matcher.compute_bitmask()
        return reason_of(matcher.get_error())[:300] if matcher.is_error() else mask

    def remove(self, request_id: int) -> None:
        self._matchers.pop(request_id, None)
