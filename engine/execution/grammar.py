"""Structured output: compiles a request's grammar, and says which tokens it allows next."""

import threading
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.engine.frontend.schemas import LIMITS, first_line
from slackwater.engine.models.checkpoint import Checkpoint


class GrammarMatcher:
    """Follows a request's output tokens, not its KV cache, so preemption and dropped steps do not affect it."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0

    def bitmask(self, output_token_ids: list[int]) -> NDArray[np.uint8]:
        """A bit for each token that may follow, the lowest id first. After a failure, only the end is allowed."""
        self._matcher.consume_tokens(output_token_ids[self._consumed :])
        self._consumed = len(output_token_ids)
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    @property
    def failure(self) -> Failure | None:
        if not self._matcher.is_error():
            return None
        message = f"The schema could not be enforced ({first_line(self._matcher.get_error())[:300]}); simplify it."
        return Failure(Kind.INVALID_REQUEST, message, "response_format")


class GrammarCompiler:
    """llguidance releases the interpreter lock while it compiles, so a thread can compile while steps run."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        ends = sorted(checkpoint.eos_token_ids) or None
        self._tokenizer = LLTokenizer(str(checkpoint.folder / "tokenizer.json"), checkpoint.vocab_size, ends)
        self._compiled = lru_cache(maxsize=64)(self._compile)
        self._copying = threading.Lock()

    def matcher(self, grammar: str) -> GrammarMatcher:
        compiled = self._compiled(grammar)
        with self._copying:
            matcher = GrammarMatcher(compiled.deep_copy())
        if matcher.failure:
            raise RequestError.of(matcher.failure)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
