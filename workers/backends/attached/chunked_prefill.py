"""Chunked prefill for llama.cpp: sends ever longer prefixes of a queued prompt, each of which its prefix cache keeps.

llama.cpp goes on with a prefill for a second after the connection has closed, and a live request would wait for that.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

from slackwater.workers.backends.attached.server_info import ServerInfo
from slackwater.workers.backends.attached.upstream import Upstream
from slackwater.workers.backends.attached.wire import Body

_CHUNK_S, _MIN_CHUNK_TOKENS = 0.06, 16


@dataclass(slots=True)
class PrefillProgress:
    tokens: int = 0
    computed: int = 0
    """How many of `tokens` were not already in the cache."""


class ChunkedPrefill:
    def __init__(self, upstream: Upstream, info: ServerInfo, enabled: Callable[[], bool]) -> None:
        self._upstream, self._info, self._enabled = upstream, info, enabled
        self._chunk_tokens = _MIN_CHUNK_TOKENS
        self._last: list[int] = []

    async def run(self, body: Body, progress: PrefillProgress, timeout_s: float) -> None:
        """Prefill all but the last chunk of the prompt, which the real request computes."""
        if not self._enabled():
            return
        model, prompt = {"model": self._info.model}, body.get("prompt")
        if prompt is None:
            prompt = (await self._upstream.json("/apply-template", body, timeout_s)).get("prompt", "")
        if isinstance(prompt, str):
            answer = await self._upstream.json("/tokenize", model | {"content": prompt, "add_special": True}, timeout_s)
            prompt = answer.get("tokens", [])
        if not progress.tokens:  # Skip what the last prompt left cached: a shorter chunk would truncate that.
            progress.tokens, self._last = len(os.path.commonprefix([self._last, prompt])), prompt  # noqa: RUF071
        while self._enabled() and progress.tokens + self._chunk_tokens < len(prompt) < self._info.context_length:
            stop = progress.tokens + self._chunk_tokens
            answer = await self._upstream.json(
                "/completion", model | {"prompt": prompt[:stop], "n_predict": 0}, timeout_s
            )
            timings = answer.get("timings", {})
            progress.tokens, progress.computed = stop, progress.computed + timings.get("prompt_n", 0)
            if timings.get("prompt_n", 0) > 2 * self._chunk_tokens:
                return  # The cache did not keep the earlier chunks.
            if rate := timings.get("prompt_per_second"):
                self._chunk_tokens = max(int(min(rate * _CHUNK_S, 2 * self._chunk_tokens)), _MIN_CHUNK_TOKENS)
