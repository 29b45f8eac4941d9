"""Holding an answer to a grammar: which tokens may come next."""

import threading
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.engine.frontend.schemas import LIMITS, first_line
from slackwater.engine.models.checkpoint import Checkpoint


class GrammarMatcher:
    """It follows the answer's tokens and not the KV cache, so eviction and dropped steps mean nothing to it."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._followed = 0

    def allowed(self, answer: list[int]) -> NDArray[np.uint8]:
        """A bit for each token, the lowest first. After a failure it allows only the end."""
        self._matcher.consume_tokens(answer[self._followed :])
        self._followed = len(answer)
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    @property
    def failure(self) -> Failure | None:
        if not self._matcher.is_error():
            return None
        message = f"The schema could not be enforced ({first_line(self._matcher.get_error())[:300]}); simplify it."
        return Failure(Kind.INVALID_REQUEST, message, "response_format")


class GrammarCompiler:
    """llguidance lets go of the interpreter lock while it compiles, so a thread can do that beside the steps."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        ends = sorted(checkpoint.eos_token_ids) or None
        self._tokenizer = LLTokenizer(str(checkpoint.folder / "tokenizer.json"), checkpoint.config.vocab_size, ends)
        self._compiled = lru_cache(maxsize=64)(self._compile)
        self._copying = threading.Lock()

    def guide(self, grammar: str) -> GrammarMatcher:
        compiled = self._compiled(grammar)
        with self._copying:
            guide = GrammarMatcher(compiled.deep_copy())
        if guide.failure:
            raise RequestError.of(guide.failure)
        return guide

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
