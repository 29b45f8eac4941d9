"""One queued choice, across the runs that it takes to finish."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from slackwater.core.errors import RequestError
from slackwater.core.requests import GenerateRequest
from slackwater.core.results import Delta, Usage
from slackwater.workers.attached.discovery import Facts, Server
from slackwater.workers.attached.slices import Fed, Slicer
from slackwater.workers.attached.upstream import Upstream
from slackwater.workers.attached.wire import CHAT, COMPLETIONS, Body, StreamReader


class Work:
    def __init__(
        self, upstream: Upstream, facts: Facts, request: GenerateRequest, body: Body, slicer: Slicer | None
    ) -> None:
        self._slicer, self._fed = None if request.images else slicer, Fed()
        self._upstream, self._facts, self._body = upstream, facts, body
        self._request = request
        self.resumable = _is_resumable(request, facts)
        self._made: list[tuple[Delta, Usage]] = []
        """Each with the usage up to it, as if there had been one run."""

    async def run(self, silent_s: float, heard: Callable[[int], None]) -> list[Delta]:
        """The whole answer. If it is cancelled or fails, the next run goes on from its text, or else starts again."""
        self._rewind()
        if self._made:
            try:
                return await self._stream(*await self._continuation(), silent_s, heard)
            except RequestError:
                self.resumable = False  # The template cannot leave a message open, or the text no longer fits.
                self._rewind()
        if self._slicer:
            await self._slicer.feed(self._body, self._fed, silent_s)
        return await self._stream(CHAT if "messages" in self._body else COMPLETIONS, self._body, silent_s, heard)

    def _rewind(self) -> None:
        """Templates trim the white space that ends a message, and a run needs a token to make."""
        most = self._body["max_tokens"] or float("inf")
        while self._made:
            delta, usage = self._made[-1]
            if self.resumable and delta.text[-1:].strip() and usage.completion_tokens < most:
                return
            self._made.pop()

    async def _continuation(self) -> tuple[str, Body]:
        body, text = dict(self._body), "".join(delta.text for delta, _ in self._made)
        if body["max_tokens"]:
            body["max_tokens"] -= self._made[-1][1].completion_tokens
        if "messages" not in body:
            return COMPLETIONS, body | {"prompt": body["prompt"] + text}
        if self._facts.server is Server.LLAMA_CPP:
            prompt = (await self._upstream.json("/apply-template", body))["prompt"]
            del body["messages"]
            if body.get("logprobs"):
                body["logprobs"] = body.pop("top_logprobs")
            return COMPLETIONS, body | {"prompt": prompt + text}
        messages = [*body["messages"], {"role": "assistant", "content": text}]
        return CHAT, body | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    async def _stream(self, path: str, body: Body, silent_s: float, heard: Callable[[int], None]) -> list[Delta]:
        reader, before = StreamReader(self._request), self._made[-1][1] if self._made else None
        async with aclosing(self._upstream.events(path, body, silent_s)) as events:
            async for event in events:
                counted = reader.usage.completion_tokens
                if delta := reader.read(event):
                    self.resumable &= not (delta.reasoning or delta.calls)
                    self._made.append((delta, _joined(before, reader.usage)))
                if delta or reader.usage.completion_tokens > counted:
                    heard(reader.usage.completion_tokens - counted)
        usage = _joined(before, reader.usage)
        usage = replace(usage, cached_tokens=max(usage.cached_tokens - self._fed.computed, 0))
        return [*(delta for delta, _ in self._made), replace(reader.last(), usage=usage)]


def _is_resumable(request: GenerateRequest, facts: Facts) -> bool:
    """A server applies grammars, penalties and seeds to what it writes in one run, and reads calls only from that."""
    sampling = request.sampling
    stateful = (
        sampling.presence_penalty or sampling.frequency_penalty or (sampling.seed is not None and sampling.temperature)
    )
    if stateful or request.tools or request.schema is not None or request.token_ids or not facts.continues:
        return False
    # llama.cpp continues a prompt's text alone. The others count tokens that they hold back for a stop string.
    if request.images if facts.server is Server.LLAMA_CPP else sampling.stop:
        return False
    return not request.messages or request.messages[-1]["role"] != "assistant"


def _joined(before: Usage | None, now: Usage) -> Usage:
    """A later run's prompt holds the earlier runs' tokens, and finds its own prompt in the cache."""
    if before is None:
        return now
    prompt_tokens = before.prompt_tokens or max(now.prompt_tokens - before.completion_tokens, 0)
    return Usage(prompt_tokens, before.cached_tokens, before.completion_tokens + now.completion_tokens)
