"""A backend whose answers the prompt dictates, for tests of everything above the engine.

One word is one token, and the answer echoes the prompt (the last message, for a chat). With `ignore_eos` the echo
repeats up to `max_tokens`, and it ends before a `stop` string. These words act when the answer reaches them:

    !block   wait until `release()`
    !fail    fail this request
    !die     kill the engine
    !exit    kill the worker's process

Thoughts and tool calls in an answer are read as Qwen writes them. A text's vector is its length and then 0.5, and its
score is its length.

`worker_thread` runs a real worker over it in this process. `python -m tests.support.scripted` runs one as a process of
its own, set up by the usual SLACKWATER_* variables, and prints "ready" once it is registered. There, each token takes
SCRIPTED_TOKEN_S seconds.
"""

import asyncio
import itertools
import os
import re
import signal
import socket
import struct
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import replace

from slackwater.core.config import load_settings
from slackwater.core.errors import Kind, RequestError
from slackwater.core.logs import start_logging
from slackwater.core.models import Capabilities, Controls, Device, ModelInfo
from slackwater.core.requests import EncodeRequest, GenerateRequest, Tier
from slackwater.core.results import Delta, PoolingOutput, TokenLogprob, Usage
from slackwater.core.settings import Settings
from slackwater.engine.frontend.output_parser import OutputParser
from slackwater.engine.frontend.tool_formats import Thinking, ToolFormat
from slackwater.store import Store
from slackwater.workers.backends.interface import Backend, BackendStatus
from slackwater.workers.backends.partial_usage import PartialUsage
from slackwater.workers.gate.policy import Probe, Reading
from slackwater.workers.main import EngineDied, run_worker

_POLL_S = 0.005


def prompt_of(request: GenerateRequest) -> str:
    if isinstance(request, EncodeRequest):
        return request.texts[0]
    if request.messages is not None:
        return request.messages[-1]["content"]
    if request.text is not None:
        return request.text
    return " ".join(map(str, request.token_ids))


def tokens_of(text: str) -> list[str]:
    """Words, each with the space before it. Joined, they are the text."""
    return re.findall(r" *[^ ]+| +", text)


def until_stop(tokens: list[str], stops: tuple[str, ...]) -> tuple[list[str], str | None]:
    """The tokens before the first stop string, and that string."""
    text = "".join(tokens)
    end, stop = min(((text.index(stop), stop) for stop in stops if stop in text), default=(0, None))
    return (tokens, None) if stop is None else (tokens_of(text[:end]), stop)


def echoed(request: GenerateRequest) -> Delta:
    """For `echo`. Each word of the prompt but the first has the log probability -1."""
    first, *others = tokens_of(text := prompt_of(request))
    logprobs = TokenLogprob(first, 0.0, unscored=True), *(TokenLogprob(each, -1.0) for each in others)
    return Delta(text=text, logprobs=() if request.sampling.logprobs is None else logprobs)


def encoded(request: EncodeRequest) -> Delta:
    usage, lengths = Usage(len(request.texts)), list(map(len, request.texts))
    if request.query is not None:
        return Delta(
            usage=usage,
            pooling_output=PoolingOutput(usage, scores=PoolingOutput.ranked(map(float, lengths), request.top_k)),
        )
    vectors = tuple(struct.pack("<2f", length, 0.5) for length in lengths)
    return Delta(usage=usage, pooling_output=PoolingOutput(usage, vectors, (), request.pooling or "mean", request.form))


class ScriptedBackend:
    """Tests may read its fields, and call `release` and `kill`, from any thread."""

    def __init__(
        self,
        name: str = "m",
        *,
        context_length: int = 8192,
        slots: int = 4,
        token_s: float = 0.0,
        reply: Callable[[str], str] = lambda prompt: prompt,
        **capabilities: object,
    ) -> None:
        self.model = ModelInfo(name, context_length, Capabilities(**capabilities))
        self.device = Device("cpu")
        self.slots = slots
        self.token_s = token_s
        self.reply = reply
        self.controls = Controls()
        self.healthy = True
        self.stuck = False
        self.piggybacks = False
        """Every batch item shares its steps with live work, unless it runs alone."""
        self.live_work = False
        self.seen: list[tuple[GenerateRequest, Tier, str]] = []
        """Every request so far, with its tier and account."""
        self.active = 0
        """Requests inside the backend now, running or waiting for a slot."""
        self.most_active = 0
        self.blocked = 0
        """Requests that are waiting at `!block` now."""
        self._queued_slots = asyncio.Semaphore(slots)
        self._queued_tokens = 0
        self._released = False
        self._dead = False

    @property
    def prompts(self) -> list[str]:
        return [prompt_of(request) for request, _, _ in self.seen]

    def release(self) -> None:
        self._released = True

    def kill(self) -> None:
        self._dead = True

    async def generate(
        self, request: GenerateRequest, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        self.seen.append((request, tier, account))
        if isinstance(request, EncodeRequest):
            await self._compute(request.texts[0], tier, alone)
            yield encoded(request)
            return
        thinking = Thinking.MAYBE if self.model.capabilities.reasoning else Thinking.NO
        readers = [OutputParser(thinking, request.tools, ToolFormat.HERMES) for _ in range(request.choices)]
        async with aclosing(self._echo(request, tier, alone)) as deltas:
            async for delta in deltas:
                yield replace(readers[delta.index].parse(delta), structured=request.schema is not None)

    async def _echo(self, request: GenerateRequest, tier: Tier, alone: bool) -> AsyncGenerator[Delta, None]:
        prompt_tokens = len(tokens_of(prompt_of(request)))
        if prompt_tokens >= self.model.context_length:
            message = f"The prompt has {prompt_tokens} tokens, but the context holds {self.model.context_length}."
            raise RequestError(Kind.CONTEXT_LENGTH_EXCEEDED, message)
        made = 0

        async def partial_usage() -> Usage:
            return Usage(prompt_tokens if made else 0, 0, made)

        PartialUsage.provide(partial_usage)
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            async with self._queued_slots if tier is Tier.BATCH else asyncio.Lock():
                sampling = request.sampling
                script = tokens_of(self.reply(prompt_of(request)))
                limit = self.model.context_length - prompt_tokens
                limit = limit if sampling.max_tokens is None else min(sampling.max_tokens, limit)
                for index in range(sampling.n if request.echo else 0):
                    yield replace(echoed(request), index=index)
                tokens = list(itertools.islice(itertools.cycle(script) if sampling.ignore_eos else script, limit))
                tokens, stop = until_stop(tokens, sampling.stop)
                for token in tokens:
                    await self._compute(token.strip(), tier, alone)
                    made += sampling.n
                    logprobs = ()
                    if sampling.logprobs is not None:
                        logprobs = (TokenLogprob(token, -0.5, ((token, -0.5),)[: sampling.logprobs]),)
                    for index in range(sampling.n):
                        yield Delta(index, token, logprobs)
                reason = "length" if not stop and (sampling.ignore_eos or len(tokens) < len(script)) else "stop"
                usage = Usage(prompt_tokens, 0, len(tokens) * sampling.n)
                for index in range(sampling.n):
                    last = index == sampling.n - 1
                    yield Delta(index, finish_reason=reason, usage=usage if last else None, stop_sequence=stop)
        finally:
            self.active -= 1

    async def _compute(self, word: str, tier: Tier, alone: bool) -> None:
        await asyncio.sleep(self.token_s)
        self.blocked += word == "!block"
        try:
            while not self._dead and (
                (word == "!block" and not self._released) or (tier is not Tier.SYNC and self.controls.paused)
            ):
                await asyncio.sleep(_POLL_S)
        finally:
            self.blocked -= word == "!block"
        if word == "!exit":
            os._exit(1)
        if word == "!die":
            self.live_work = tier is not Tier.BATCH or (self.piggybacks and not alone)
            self.kill()
        if self._dead:
            raise RequestError(Kind.ENGINE_DIED, "The engine died.")
        if word == "!fail":
            raise RequestError(Kind.INTERNAL, "The script failed this request.")
        self._queued_tokens += tier is Tier.BATCH

    def apply_controls(self, controls: Controls) -> None:
        self.controls = controls

    def status(self) -> BackendStatus:
        return BackendStatus(
            self.healthy and not self._dead, 0.0, self._queued_tokens, self.stuck, live_work=self.live_work
        )

    async def died(self) -> None:
        while not self._dead:
            await asyncio.sleep(_POLL_S * 4)


class ScriptedProbe:
    """Reports `reading`, which a test may change."""

    def __init__(self) -> None:
        self.reading: Reading | None = Reading(0.0, 0.0)

    def sample(self) -> Reading | None:
        return self.reading

    def memory(self) -> tuple[int, int] | None:
        return None


def worker_name(settings: Settings) -> str:
    return f"{socket.gethostname()}/{settings.data_dir.name}"


@contextmanager
def worker_thread(
    settings: Settings, store: Store, backend: ScriptedBackend, probe: Probe | None = None
) -> Iterator[Future[None]]:
    """A real worker over the backend, registered in the store by the time the block starts. Gives its outcome."""
    ready, leave = threading.Event(), threading.Event()

    async def work() -> None:
        stop, name = asyncio.Event(), worker_name(settings)
        working = asyncio.create_task(
            run_worker(settings, name, store, backend, probe or ScriptedProbe(), stop, ready.set)
        )
        while not (leave.is_set() or working.done()):
            await asyncio.wait([working], timeout=_POLL_S * 4)
        stop.set()
        await working

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(asyncio.run, work())
        outcome.add_done_callback(lambda _: ready.set())
        try:
            ready.wait()
            yield outcome
        finally:
            leave.set()
    if not isinstance(outcome.exception(), EngineDied):
        outcome.result()


async def work_as_a_process(make_backend: Callable[[Settings], Backend]) -> None:
    settings, stop = load_settings({}, os.environ), asyncio.Event()
    start_logging(settings.log_format, "worker")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    with Store.open(settings) as store:
        backend, name = make_backend(settings), worker_name(settings)
        await run_worker(settings, name, store, backend, ScriptedProbe(), stop, lambda: print("ready", flush=True))


def main() -> None:
    token_s = float(os.environ.get("SCRIPTED_TOKEN_S", 0))
    asyncio.run(
        work_as_a_process(lambda given: ScriptedBackend(given.model[0], slots=given.slots or 64, token_s=token_s))
    )


if __name__ == "__main__":
    main()
