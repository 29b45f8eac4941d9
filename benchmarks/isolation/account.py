"""One account's calls to the server."""

import asyncio
import io
import json
import time
from typing import Any, NamedTuple

import aiohttp

AI = "/client/v4/accounts/any/ai"


class Failed(Exception):
    """An account did not get what it should have."""


class Answer(NamedTuple):
    status: int
    body: bytes
    seconds: float

    def json(self) -> Any:
        if self.status >= 300:
            raise Failed(f"a call got {self}")
        return json.loads(self.body)

    def __str__(self) -> str:
        if self.status < 300:
            return str(self.status)
        body = json.loads(self.body)
        return f'{self.status} "{(body.get("error") or body["errors"][0])["message"][:160]}"'


class Account:
    def __init__(self, url: str, key: str, model: str) -> None:
        self.url, self.key, self.model = url, key, model
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {key}", "content-type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=120),
        )
        self._batches: list[str] = []

    async def __aenter__(self) -> "Account":
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._session:
            for batch in self._batches:
                await self.cancel(batch)

    async def call(self, method: str, path: str, body: object = None) -> Answer:
        data = None if body is None else io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
        began = time.monotonic()
        async with self._session.request(method, path if "://" in path else self.url + path, data=data) as response:
            return Answer(response.status, await response.read(), time.monotonic() - began)

    async def complete(self, **body: object) -> Answer:
        return await self.call("POST", "/v1/completions", {"model": self.model} | body)

    async def run(self, body: object) -> Answer:
        return await self.call("POST", f"{AI}/run/{self.model}", body)

    async def submit(self, requests: list[dict[str, Any]], **fields: object) -> str:
        """The batch is cancelled when this account leaves."""
        answer = await self.run({"requests": requests, "queueRequest": True, **fields})
        self._batches.append(answer.json()["result"]["request_id"])
        return self._batches[-1]

    async def cancel(self, batch: str) -> None:
        await self.call("POST", f"{AI}/batches/{batch}/cancel")

    async def info(self, batch: str) -> dict[str, Any]:
        return (await self.call("GET", f"{AI}/batches/{batch}")).json()["result"]

    async def wait(self, batch: str, timeout_s: float) -> dict[str, Any]:
        """The batch's state once it has ended, or once the time is up."""
        deadline = time.monotonic() + timeout_s
        while (info := await self.info(batch))["progress"]["pending"] and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return info

    async def responses(self, batch: str) -> list[dict[str, Any]]:
        """An ended batch's results, which a poll and a page must agree on."""
        polled = (await self.run({"request_id": batch})).json()["result"]["responses"]
        page = (await self.call("GET", f"{AI}/batches/{batch}/results?limit=1000")).json()["result"]["responses"]
        if sorted(page, key=lambda each: each["id"]) != polled:
            raise Failed("a batch's poll and its page of results differ")
        return polled
