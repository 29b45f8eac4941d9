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
from slackwater.workers.backends.attached.wire import Body, StreamReader

_CHAT_ONLY = ("messages", "top_logprobs", "chat_template_kwargs", "reasoning_effort")
_STATELESS = frozenset(
    [
        *("model", "prompt", "priority", "cache_salt", "stream", "stream_options", "timings_per_token", *_CHAT_ONLY),
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "logprobs", "max_tokens"),
        *("ignore_eos", "stop_token_ids", "user", "metadata", "store"),
    ]
)
"""Fields that act the same whether the earlier tokens are in the prompt or in the answer."""
_MAX_ID_CHARACTERS = 200_000
"""A longer prompt's token ids might not fit in the one line of the stream that reports them."""


class _PromptChanged(Exception):
    """The server did not read a continuation as the prompt's tokens followed by those that it had generated."""


class ResumableGeneration:
    """On vLLM it resumes from the token ids that the stream reported, and elsewhere from the text."""

    def __init__(
        self, upstream: Upstream, info: ServerInfo, request: GenerateRequest, body: Body, prefill: ChunkedPrefill | None
    ) -> None:
        self._prefill, self._progress = None if request.images else prefill, PrefillProgress()
        self._upstream, self._info, self._body = upstream, info, body
        self._request = request
        self.resumable = _is_resumable(request, body, info)
        self._asks_for_ids = self.resumable and _can_resume_from_ids(request, info)
        if self._asks_for_ids:
            self._body = body | {"return_token_ids": True}
        self._token_ids: list[int] = []
        """The prompt's, and then the generated ones."""
        self._generated: list[tuple[Delta, Usage]] = []
        """The deltas so far, each with the total usage up to it, counted as if there had been no preemption."""
        self._furthest = Usage()
        """The total usage at the furthest point that any run has reached."""

    @property
    def usage(self) -> Usage:
        """The usage so far. Before the first token, that is what chunked prefill has done."""
        if self._furthest == Usage() and self._progress.computed:
            return self._without_prefilled(Usage(self._progress.tokens, self._progress.tokens))
        return self._without_prefilled(self._furthest)

    async def run(self, timeout_s: float, on_tokens: Callable[[int], None]) -> list[Delta]:
        """The whole answer. If it is cancelled or fails, the next run goes on from its tokens, or else starts again."""
        self._rewind()
        if self._generated:
            try:
                return await self._stream(await self._continuation(), timeout_s, on_tokens)
            except (RequestError, _PromptChanged):
                self.resumable = False  # The template cannot leave the message open as it was, or it no longer fits.
                self._rewind()
        if self._prefill:
            await self._prefill.run(self._body, self._progress, timeout_s)
        return await self._stream(self._body, timeout_s, on_tokens)

    def _rewind(self) -> None:
        """Drop deltas until the text can resume: it has tokens left, and no trailing space for templates to trim."""
        most = self._body.get("max_tokens") or float("inf")
        while self._generated:
            delta, usage = self._generated[-1]
            if self.resumable and delta.text[-1:].strip() and usage.completion_tokens < most:
                del self._token_ids[usage.total_tokens :]
                return
            self._generated.pop()
        self._token_ids.clear()

    async def _continuation(self) -> Body:
        body, usage = dict(self._body), self._generated[-1][1]
        if "max_tokens" in body:
            body["max_tokens"] -= usage.completion_tokens
        if len(self._token_ids) == usage.total_tokens:
            body.setdefault("max_tokens", self._info.context_length - usage.total_tokens)  # Its default would be 16.
            return _completion(body, list(self._token_ids))
        text = "".join(delta.text for delta, _ in self._generated)
        if self._request.token_ids:
            raise _PromptChanged
        if "messages" not in body:
            return body | {"prompt": body["prompt"] + text}
        if self._info.kind is ServerKind.LLAMA_CPP:
            return _completion(body, (await self._upstream.json("/apply-template", body))["prompt"] + text)
        messages = [*body["messages"], {"role": "assistant", "content": text}]
        return body | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    async def _stream(self, body: Body, timeout_s: float, on_tokens: Callable[[int], None]) -> list[Delta]:
        reader, before = StreamReader(self._request), self._generated[-1][1] if self._generated else None
        async with aclosing(reader.events(self._upstream, body, timeout_s)) as events:
            async for event in events:
                counted = reader.usage.completion_tokens
                if self._asks_for_ids:
                    self._take_token_ids(event)
                delta = reader.read(event)
                # Qwen3's template, for one, puts an empty thought before a message whose own thought is not closed.
                if before and before.prompt_tokens and reader.usage.prompt_tokens not in (0, before.total_tokens):
                    raise _PromptChanged
                if (total := _total_usage(before, reader.usage)).completion_tokens >= self._furthest.completion_tokens:
                    self._furthest = total
                if delta:
                    self.resumable &= not (delta.reasoning or delta.calls)
                    self._generated.append((delta, total))
                if delta or reader.usage.completion_tokens > counted:
                    on_tokens(reader.usage.completion_tokens - counted)
        usage = self._without_prefilled(_total_usage(before, reader.usage))
        return [*(delta for delta, _ in self._generated), replace(reader.last(), usage=usage)]

    def _without_prefilled(self, usage: Usage) -> Usage:
        """The server counts as cached the tokens that chunked prefill computed for this very request."""
        return replace(usage, cached_tokens=max(usage.cached_tokens - self._progress.computed, 0))

    def _take_token_ids(self, event: Body) -> None:
        """Remove them from the event, because the client did not ask for them."""
        match event:
            case {"choices": [dict() as choice, *_]}:
                prompt = event.pop("prompt_token_ids", None) or choice.pop("prompt_token_ids", None)
                if isinstance(prompt, list):
                    self._token_ids = prompt
                if isinstance(generated := choice.pop("token_ids", None), list):
                    self._token_ids += generated


def _completion(body: Body, prompt: str | list[int]) -> Body:
    """The body for /v1/completions that samples as `body` does, from `prompt`."""
    logprobs = {"logprobs": body["top_logprobs"]} if "top_logprobs" in body else {}
    return {name: value for name, value in body.items() if name not in _CHAT_ONLY} | logprobs | {"prompt": prompt}


def _can_resume_from_ids(request: GenerateRequest, info: ServerInfo) -> bool:
    size = request.characters + len(request.token_ids or ())
    return info.kind is ServerKind.VLLM and not request.images and size <= _MAX_ID_CHARACTERS


def _is_resumable(request: GenerateRequest, body: Body, info: ServerInfo) -> bool:
    """Grammars, penalties, seeds and tool parsers see only the current run's tokens, and so may an unknown field."""
    llama_cpp = info.kind is ServerKind.LLAMA_CPP
    # llama.cpp continues a prompt's text alone, so it would lose the images.
    if not info.can_resume or (request.images and llama_cpp):
        return False
    if request.token_ids and not _can_resume_from_ids(request, info):
        return False
    for name in body.keys() - _STATELESS:
        match name:
            case "presence_penalty" | "frequency_penalty":
                same = not body[name]
            case "repetition_penalty" | "repeat_penalty":  # Only SGLang leaves the prompt out of it.
                same = body[name] == 1 or info.kind is not ServerKind.SGLANG
            case "seed":
                same = not request.sampling.temperature
            case "stop":  # The others count tokens that they hold back for a stop string.
                same = llama_cpp or not body[name]
            case _:
                same = False
        if not same:
            return False
    return not request.messages or request.messages[-1]["role"] != "assistant"


def _total_usage(before: Usage | None, now: Usage) -> Usage:
    """The usage of all runs. Prompt counts come from the first, as a later prompt includes generated tokens."""
    if before is None:
        return now
    prompt_tokens = before.prompt_tokens or max(now.prompt_tokens - before.completion_tokens, 0)
    return Usage(prompt_tokens, before.cached_tokens, before.completion_tokens + now.completion_tokens)
