"""The server under test, and prompts of a chosen length for it."""

import asyncio
import io
import json
import random
import time
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from slackwater.core.errors import SlackwaterError

# Each of these, after a space, is one token in every common vocabulary, so lengths hold without the model's tokenizer.
_VOCABULARY = """
the of and to in is it that was for on are as with they at be this have from or one had by but not what all were we
when your can said there use each which she do how their if will up other about out many then them these so some her
would make like him into time has look two more write go see number no way could people my than first water been call
who now find long down day did get come made may part over new sound take only little work know place year live me
back give most very after thing our just name good man think say great where help through much before line right too
mean old any same tell boy follow came want show also around form three small set put end does
"""
_WORDS = _VOCABULARY.split()


def words(count: int, seed: object) -> str:
    return "".join(f" {word}" for word in random.Random(str(seed)).choices(_WORDS, k=count))


@dataclass(slots=True)
class RequestTiming:
    """Times are `time.monotonic()`."""

    due: float
    output_tokens: int
    chunks: list[float] = field(default_factory=list)
    ended: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def shifted(self, by_s: float) -> "RequestTiming":
        return replace(self, due=self.due + by_s, chunks=[at + by_s for at in self.chunks], ended=self.ended + by_s)

    @property
    def first_token_s(self) -> float:
        """From when the request was due, so that a client running late hides nothing."""
        return self.chunks[0] - self.due

    @property
    def per_token_s(self) -> float:
        return (self.chunks[-1] - self.chunks[0]) / max(1, self.output_tokens - 1)


class Target:
    def __init__(self, url: str, key: str | None, model: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model or ""
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
        )

    async def __aenter__(self) -> "Target":
        try:
            self.model = self.model or (await self.call("GET", "/v1/models"))["data"][0]["id"]
        except BaseException as error:
            await self._session.close()
            if isinstance(error, LookupError | TypeError):
                raise SlackwaterError(f"{self.url} lists no model: name one with --model.") from None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, body: bytes | None = None) -> Any:
        data = None if body is None else io.BytesIO(body)
        headers = {"content-type": "application/json"}
        try:
            async with self._session.request(method, self.url + path, data=data, headers=headers) as response:
                if not response.ok:
                    raise SlackwaterError(f"{self.url}{path} answered {await _error_text(response)}")
                return await response.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise SlackwaterError(f"No JSON came from {self.url}{path} ({error}): check --url.") from None

    async def stream(self, prompt: str, output_tokens: int, due: float | None = None, **extra: Any) -> RequestTiming:
        body = fixed_length(prompt, output_tokens) | {"model": self.model, "stream": True}
        body |= {"stream_options": {"include_usage": True}, **extra}
        if due is not None:
            await asyncio.sleep(due - time.monotonic())
        answer = RequestTiming(due or time.monotonic(), output_tokens)
        try:
            async with self._session.post(f"{self.url}/v1/completions", json=body) as response:
                if not response.ok:
                    answer.error = await _error_text(response)
                async for line in response.content:
                    if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                        _record(answer, json.loads(line[5:]))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            answer.error = f"{type(error).__name__}: {error}"
        answer.ended = time.monotonic()
        answer.error = answer.error or (None if answer.chunks else "a stream with no tokens")
        return answer


def fixed_length(prompt: str, output_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}


def _record(answer: RequestTiming, chunk: dict[str, Any]) -> None:
    if chunk.get("error"):
        answer.error = str(chunk["error"])
    elif chunk.get("choices"):
        answer.chunks.append(time.monotonic())
    if chunk.get("usage"):
        answer.usage = chunk["usage"]
        answer.output_tokens = answer.usage["completion_tokens"]


async def _error_text(response: aiohttp.ClientResponse) -> str:
    return f"{response.status}: {(await response.text(errors='replace'))[:300]}"
