"""An OpenAI-compatible server with a fixed speed, whose prompt picks a misbehaviour by its first word.

python -m benchmarks.isolation.mock --host 127.0.0.1 --port PORT

`GET /counts` gives how often each misbehaviour was asked for.
"""

import argparse
import asyncio
import json
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import uvloop
from aiohttp import web

MODEL = "mock"
SLOTS = 16
PREFILL_S, TOKEN_S = 0.03, 0.015
RESTART_S = 1.0
LARGE_TOKEN = "x" * 10_000
"""What `!large` answers with. A few hundred of them fill every buffer between here and a client."""

_ERROR = {"error": {"message": "The runner failed.", "type": "server_error"}}


class Mock:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(SLOTS)
        self._counts: Counter[str] = Counter()
        self._connections: set[asyncio.Transport] = set()
        self._down_until = 0.0

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._unless_down], client_max_size=64 << 20)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/counts", self._get_counts)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        return app

    @web.middleware
    async def _unless_down(self, request: web.Request, handler: Any) -> web.StreamResponse:
        if (connection := request.transport) is None:
            return web.Response()
        if time.monotonic() < self._down_until and request.path != "/counts":
            connection.abort()
            return web.Response()
        self._connections.add(connection)
        try:
            return await handler(request)
        finally:
            self._connections.discard(connection)

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL, "max_model_len": 8192}]})

    async def _get_counts(self, _: web.Request) -> web.Response:
        return web.json_response(self._counts)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        words = str(body["messages"][-1]["content"] if "messages" in body else body["prompt"]).split()
        if fault := words[0] if words[0].startswith("!") else "":
            self._counts[fault] += 1
        async with self._slots:
            await asyncio.sleep(PREFILL_S)
            if fault == "!crash":
                self._down_until = time.monotonic() + RESTART_S
                for connection in self._connections:
                    connection.abort()
                return web.Response()
            if fault in ("!status-500", "!error-body"):
                return web.json_response(_ERROR, status=500 if fault == "!status-500" else 200)
            if not body.get("stream"):
                choice = {"index": 0, "text": " word", "message": {"content": " word"}, "finish_reason": "length"}
                return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            with suppress(ConnectionError):
                await response.prepare(request)
                await _stream(response, fault, len(words), body.get("max_tokens") or 16, chat="messages" in body)
            return response


async def _stream(response: web.StreamResponse, fault: str, prompt_tokens: int, tokens: int, *, chat: bool) -> None:
    async def send(choice: dict[str, Any], **fields: object) -> None:
        await response.write(b"data: %b\n\n" % json.dumps({"choices": [{"index": 0} | choice], **fields}).encode())

    while fault == "!comments":
        await response.write(b": still here\n\n")
        await asyncio.sleep(0.2)
    text, began = LARGE_TOKEN if fault == "!large" else " word", time.monotonic()
    choice: dict[str, Any] = {"delta": {"content": text}} if chat else {"text": text}
    if fault == "!null-logprob":
        choice["logprobs"] = {"content": [{"token": text, "logprob": None, "top_logprobs": []}]}
    for number in range(tokens):
        if fault == "!half-stream" and number == tokens // 2:
            return
        await asyncio.sleep(began + number * TOKEN_S - time.monotonic())
        await send(choice)
    usage = {"prompt_tokens": 2**64 - 1 if fault == "!huge-usage" else prompt_tokens, "completion_tokens": tokens}
    await send({"finish_reason": "length"}, usage=usage)
    await response.write(b"data: [DONE]\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    args, loop = parser.parse_args(), uvloop.new_event_loop()
    web.run_app(Mock().application(), host=args.host, port=args.port, loop=loop, handler_cancellation=True)
