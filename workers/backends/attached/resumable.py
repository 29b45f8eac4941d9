"""One choice of a queued request, which may be preempted and resumed several times before it finishes."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from slackwater.core.errors import RequestError
from slackwater.core.requests import GenerateRequest
from slackwater.core.results import Delta, Usage
from slackwater.workers.backends.attached.chunked_prefill import ChunkedPrefill, PrefillProgress
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import Upstream
from slackwater.workers.backends.attached.wire import CHAT, COMPLETIONS, Body, StreamReader


class ResumableGeneration:
    def __init__(
        self, upstream: Upstream, info: ServerInfo, request: GenerateRequest, body: Body, prefill: ChunkedPrefill | None
    ) -> None:
        self._prefill, self._progress = None if request.images else prefill, PrefillProgress()
        self._upstream, self._info, self._body = upstream, info, body
        self._request = request
        self.resumable = _is_resumable(request, info)
        self._generated: list[tuple[Delta, Usage]] = []
        """The deltas so far, each with the total usage up to it, counted as if there had been no preemption."""

    async def run(self, timeout_s: float, on_tokens: Callable[[int], None]) -> list[Delta]:
        """The whole answer. If it is cancelled or fails, the next run goes on from its text, or else starts again."""
        self._rewind()
        if self._generated:
            try:
                return await self._stream(*await self._continuation(), timeout_s, on_tokens)
            except RequestError:
                self.resumable = False  # The template cannot leave a message open, or the text no longer fits.
                self._rewind()
        if self._prefill:
            await self._prefill.run(self._body, self._progress, timeout_s)
        return await self._stream(CHAT if "messages" in self._body else COMPLETIONS, self._body, timeout_s, on_tokens)

    def _rewind(self) -> None:
        """Drop deltas until the text can resume: it has tokens left, and no trailing space for templates to trim."""
        most = self._body["max_tokens"] or float("inf")
        while self._generated:
            delta, usage = self._generated[-1]
            if self.resumable and delta.text[-1:].strip() and usage.completion_tokens < most:
                return
            self._generated.pop()

    async def _continuation(self) -> tuple[str, Body]:
        body, text = dict(self._body), "".join(delta.text for delta, _ in self._generated)
        if body["max_tokens"]:
            body["max_tokens"] -= self._generated[-1][1].completion_tokens
        if "messages" not in body:
            return COMPLETIONS, body | {"prompt": body["prompt"] + text}
        if self._info.kind is ServerKind.LLAMA_CPP:
            prompt = (await self._upstream.json("/apply-template", body))["prompt"]
            del body["messages"]
            if body.get("logprobs"):
                body["logprobs"] = body.pop("top_logprobs")
            return COMPLETIONS, body | {"prompt": prompt + text}
        messages = [*body["messages"], {"role": "assistant", "content": text}]
        return CHAT, body | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    async def _stream(self, path: str, body: Body, timeout_s: float, on_tokens: Callable[[int], None]) -> list[Delta]:
        reader, before = StreamReader(self._request), self._generated[-1][1] if self._generated else None
        async with aclosing(self._upstream.events(path, body, timeout_s, reader.progress)) as events:
            async for event in events:
                counted = reader.usage.completion_tokens
                if delta := reader.read(event):
                    self.resumable &= not (delta.reasoning or delta.calls)
                    self._generated.append((delta, _total_usage(before, reader.usage)))
                if delta or reader.usage.completion_tokens > counted:
                    on_tokens(reader.usage.completion_tokens - counted)
        usage = _total_usage(before, reader.usage)
        usage = replace(usage, cached_tokens=max(usage.cached_tokens - self._progress.computed, 0))
        return [*(delta for delta, _ in self._generated), replace(reader.last(), usage=usage)]


def _is_resumable(request: GenerateRequest, info: ServerInfo) -> bool:
    """Grammars, penalties, seeds and tool parsers see only the current run's tokens, so those requests restart."""
    sampling = request.sampling
    stateful = (
        sampling.presence_penalty or sampling.frequency_penalty or (sampling.seed is not None and sampling.temperature)
    )
    if stateful or request.tools or request.schema is not None or request.token_ids or not info.can_resume:
        return False
    # llama.cpp continues a prompt's text alone. The others count tokens that they hold back for a stop string.
    if request.images if info.kind is ServerKind.LLAMA_CPP else sampling.stop:
        return False
    return not request.messages or request.messages[-1]["role"] != "assistant"


def _total_usage(before: Usage | None, now: Usage) -> Usage:
    """The usage of all runs. Prompt counts come from the first, as a later prompt includes generated tokens."""
    if before is None:
        return now
    prompt_tokens = before.prompt_tokens or max(now.prompt_tokens - before.completion_tokens, 0)
    return Usage(prompt_tokens, before.cached_tokens, before.completion_tokens + now.completion_tokens)
