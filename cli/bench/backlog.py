"""An endless backlog of one fixed mix of items, with a running count of the tokens in those that have finished."""

import asyncio
import contextlib
import itertools
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn
from urllib.parse import quote

from slackwater.cli.bench.target import Target, fixed_length, words
from slackwater.core.errors import SlackwaterError

_PROMPT_TOKENS, _OUTPUT_TOKENS = (32, 48, 64, 80, 96), (4, 7, 9, 12, 15, 17, 20)  # uneven, so items end at all times
_BATCHES = "/client/v4/accounts/bench/ai/batches"
_POLL_S = 1.0
_FIRST_BATCH = 1000


def items(seed: object) -> Iterator[tuple[str, int]]:
    lengths = zip(itertools.cycle(_PROMPT_TOKENS), itertools.cycle(_OUTPUT_TOKENS))
    return ((words(prompt, (seed, "item", index)), output) for index, (prompt, output) in enumerate(lengths))


class Backlog(ABC):
    warm_items = 32
    """Once this many items have finished, the backlog has reached a steady throughput."""

    def __init__(self, target: Target, seed: object) -> None:
        self._target = target
        self._items = items(seed)
        self.finished = 0
        self.progress: list[tuple[float, int]] = [(time.monotonic(), 0)]
        """Pairs of a time and the prompt and output tokens finished by then."""

    @abstractmethod
    async def run(self) -> NoReturn:
        """Keep the server supplied until cancelled, and leave no work behind."""

    async def tokens(self) -> int:
        return self.progress[-1][1]


class DirectBacklog(Backlog):
    """For a server with no queue: ordinary requests, a fixed number in flight."""

    def __init__(self, target: Target, seed: object, concurrency: int, extra: dict[str, Any]) -> None:
        super().__init__(target, seed)
        self._concurrency = concurrency
        self._extra = extra
        self.warm_items = concurrency

    async def run(self) -> NoReturn:
        clients = [asyncio.create_task(self._send_requests()) for _ in range(self._concurrency)]
        try:
            await asyncio.gather(*clients)
        finally:
            for client in clients:
                client.cancel()
        raise AssertionError("the backlog has no end")

    async def _send_requests(self) -> None:
        for prompt, output_tokens in self._items:
            answer = await self._target.stream(prompt, output_tokens, **self._extra)
            if answer.error:
                raise SlackwaterError(f"A backlog request failed with {answer.error}")
            self.finished += 1
            self.progress.append((answer.ended, self.progress[-1][1] + prompt.count(" ") + answer.output_tokens))


class QueuedBacklog(Backlog):
    """For Slackwater: queued batches, the next one submitted well before the last runs out."""

    def __init__(self, target: Target, seed: object) -> None:
        super().__init__(target, seed)
        self._batches: dict[str, Any] = {}

    async def run(self) -> NoReturn:
        submitted, submitting = 0, None
        try:
            while True:
                if self.finished * 2 >= submitted:
                    count = min(50_000, max(_FIRST_BATCH, submitted))
                    submitting = asyncio.create_task(self._submit(count))
                    await asyncio.shield(submitting)
                    submitted += count
                await asyncio.sleep(_POLL_S)
                await self.tokens()
        finally:
            if submitting:  # The server may accept a batch whose submit was cut off, and its id is needed to cancel it.
                await asyncio.wait([submitting])
            for batch_id in self._batches:
                with contextlib.suppress(SlackwaterError):
                    await cancel(self._target, batch_id)

    async def _submit(self, count: int) -> None:
        self._batches[await submit(self._target, itertools.islice(self._items, count))] = None

    async def tokens(self) -> int:
        for batch_id, known in list(self._batches.items()):
            if known is None or known["progress"]["pending"]:
                self._batches[batch_id] = await batch_info(self._target, batch_id)
        infos = [info for info in self._batches.values() if info]
        if any(info["progress"]["failed"] for info in infos):
            raise SlackwaterError(f"Backlog items failed: see their errors under {_BATCHES}.")
        self.finished = sum(info["progress"]["succeeded"] for info in infos)
        self.progress.append((time.monotonic(), sum(info["usage"]["total_tokens"] for info in infos)))
        return self.progress[-1][1]


def submit_path(target: Target) -> str:
    return f"/client/v4/accounts/bench/ai/run/{quote(target.model, safe='')}?queueRequest=true"


async def submit_body(batch: Iterable[tuple[str, int]]) -> bytes:
    requests = []
    for item in batch:
        requests.append(json.dumps(fixed_length(*item) | {"raw": True}).encode())
        await asyncio.sleep(0)  # The same event loop timestamps the sync tokens.
    return b'{"requests": [%b]}' % b",".join(requests)


async def submit(target: Target, batch: Iterable[tuple[str, int]]) -> str:
    return str((await target.call("POST", submit_path(target), await submit_body(batch)))["result"]["request_id"])


async def batch_info(target: Target, batch_id: str) -> Any:
    return (await target.call("GET", f"{_BATCHES}/{batch_id}"))["result"]


async def cancel(target: Target, batch_id: str) -> None:
    await target.call("POST", f"{_BATCHES}/{batch_id}/cancel")


async def has_queue(target: Target) -> bool:
    """Whether the server has Slackwater's queue.

    Fails if this account has work in it, because the baseline needs an empty queue.
    """
    try:
        batches = (await target.call("GET", f"{_BATCHES}?limit=100"))["result"]["batches"]
    except (SlackwaterError, LookupError, TypeError):
        return False
    if waiting := [batch["request_id"] for batch in batches if batch["progress"]["pending"]]:
        raise SlackwaterError(f"The queue is not empty: let batch {waiting[0]} finish, or cancel it.")
    return True
