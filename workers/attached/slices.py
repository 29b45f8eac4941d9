"""Feeds llama.cpp a queued prompt a slice at a time, through its prefix cache.

It goes on reading a prompt for a second after the connection has closed, and a live request would wait for that.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

from slackwater.workers.attached.discovery import Facts
from slackwater.workers.attached.upstream import Upstream
from slackwater.workers.attached.wire import Body

_SLICE_S, _LEAST_TOKENS = 0.06, 16


@dataclass(slots=True)
class Fed:
    tokens: int = 0
    computed: int = 0
    """Of those, the ones that were not in the cache."""


class Slicer:
    def __init__(self, upstream: Upstream, facts: Facts, wanted: Callable[[], bool]) -> None:
        self._upstream, self._facts, self._wanted = upstream, facts, wanted
        self._size = _LEAST_TOKENS
        self._last: list[int] = []

    async def feed(self, body: Body, fed: Fed, silent_s: float) -> None:
        """All but the last slice, which the request itself brings."""
        if not self._wanted():
            return
        model, prompt = {"model": self._facts.model}, body.get("prompt")
        if prompt is None:
            prompt = (await self._upstream.json("/apply-template", body, silent_s)).get("prompt", "")
        if isinstance(prompt, str):
            answer = await self._upstream.json("/tokenize", model | {"content": prompt, "add_special": True}, silent_s)
            prompt = answer.get("tokens", [])
        if not fed.tokens:  # A slice within a prefix that is cached already would cut that short.
            fed.tokens, self._last = len(os.path.commonprefix([self._last, prompt])), prompt  # noqa: RUF071
        while self._wanted() and fed.tokens + self._size < len(prompt) < self._facts.context_length:
            stop = fed.tokens + self._size
            answer = await self._upstream.json(
                "/completion", model | {"prompt": prompt[:stop], "n_predict": 0}, silent_s
            )
            timings = answer.get("timings", {})
            fed.tokens, fed.computed = stop, fed.computed + timings.get("prompt_n", 0)
            if timings.get("prompt_n", 0) > 2 * self._size:
                return  # The cache did not keep the slices before it.
            if rate := timings.get("prompt_per_second"):
                self._size = max(int(min(rate * _SLICE_S, 2 * self._size)), _LEAST_TOKENS)
