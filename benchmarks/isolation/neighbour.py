"""Account A. It runs in a process of its own at a lower priority, so that making its load does not delay B's client."""

import asyncio
import json
import os
import socket
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from benchmarks.isolation.account import Account, Answer, Failed

BEGUN, MEASURED = "begun", "measured"
END_S = 45.0
"""How long after B's measurement A's first batch may take to end."""


class Neighbour(Account):
    def __init__(self, url: str, key: str, model: str, mock_url: str | None, pipe: Connection) -> None:
        super().__init__(url, key, model)
        self._mock_url, self._pipe = mock_url, pipe
        self._sockets: list[socket.socket] = []
        self._begun = False

    async def __aexit__(self, *error: object) -> None:
        for each in self._sockets:
            each.close()
        await super().__aexit__(*error)

    def begin(self) -> None:
        """Let B start measuring."""
        if not self._begun:
            self._begun = True
            self._pipe.send(BEGUN)

    @property
    def measuring(self) -> bool:
        return not self._pipe.poll()

    async def hold(self) -> None:
        self.begin()
        while self.measuring:
            await asyncio.sleep(0.1)

    async def repeat(self, call: Callable[[], Awaitable[Answer]]) -> list[Answer]:
        """Make one call after another for as long as B measures."""
        self.begin()
        answers = []
        while self.measuring:
            answers.append(await call())
            await asyncio.sleep(0.1)
        return answers

    async def keep_queued(self, requests: Callable[[], list[dict[str, Any]]]) -> str:
        """Have unfinished items for as long as B measures. Returns the first batch, and cancels the later ones."""
        batches = [await self.submit(requests())]
        await asyncio.sleep(0.5)  # A gets the slots first.
        self.begin()
        while self.measuring:
            progress = (await self.info(batches[-1]))["progress"]
            if progress["pending"] <= progress["total"] // 4:
                batches.append(await self.submit(requests()))
            await asyncio.sleep(0.25)
        for batch in batches[1:]:
            await self.cancel(batch)
        return batches[0]

    async def outcome(self, batch: str, timeout_s: float = END_S) -> tuple[int, str]:
        """How many of the batch's items failed, and a sentence about them. The batch must end, and be readable."""
        info = await self.wait(batch, timeout_s)
        if (progress := info["progress"])["pending"]:
            raise Failed(f"{progress['pending']} of A's {progress['total']} items had not ended {timeout_s:g} s later")
        errors = [each["error"]["message"] for each in await self.responses(batch) if not each["success"]]
        return len(errors), f"{len(errors)} of {progress['total']} failed" + "".join(f': "{e}"' for e in errors[:1])

    async def mock_count(self, fault: str) -> int:
        """How often the mock has shown this misbehaviour, which must be at least once."""
        if not (count := (await self.call("GET", f"{self._mock_url}/counts")).json().get(fault)):
            raise Failed(f"the mock never got {fault}")
        return count

    async def send_raw(self, path: str, body: object = None, *, withheld: int = 0) -> tuple[socket.socket, int]:
        """Send a request, less its last `withheld` bytes, and read nothing. Gives the socket and the bytes it took."""
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer {self.key}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
        loop, address = asyncio.get_running_loop(), urlsplit(self.url)
        self._sockets.append(connection := socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setblocking(False)
        await loop.sock_connect(connection, (address.hostname, address.port))
        await loop.sock_sendall(connection, head.encode())
        sent, view = 0, memoryview(data)[: len(data) - withheld]
        with suppress(ConnectionError, TimeoutError):  # The server may refuse the body, or stop reading it.
            while piece := view[sent : sent + (1 << 20)]:
                await asyncio.wait_for(loop.sock_sendall(connection, piece), 2)
                sent += len(piece)
        return connection, sent


def statuses(connections: list[socket.socket]) -> Counter[str]:
    """What has arrived on each connection so far, without taking it out of the buffer."""

    def status(connection: socket.socket) -> str:
        try:
            return connection.recv(12, socket.MSG_PEEK)[9:].decode() or "a closed connection"
        except BlockingIOError:
            return "nothing yet"
        except ConnectionError:
            return "a closed connection"

    return Counter(map(status, connections))


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} got {what}" for what, count in counts.most_common())


def summary(answers: list[Answer], *allowed: int) -> str:
    """Describe the answers, each of which must have one of these statuses."""
    median_ms = 1000 * statistics.median(answer.seconds for answer in answers)
    text = f"{listed(Counter(map(str, answers)))}, in {median_ms:,.0f} ms each"
    if any(answer.status not in allowed for answer in answers):
        raise Failed(text)
    return text


def act(action: Callable[[Neighbour], Awaitable[str]], pipe: Connection, *details: Any) -> None:
    """The process's entry point. It sends `BEGUN`, and at its end what A got, as a string or as `Failed`."""

    async def run() -> str:
        async with Neighbour(*details, pipe) as neighbour:
            return await action(neighbour)

    os.nice(10)
    began = time.monotonic()
    try:
        pipe.send(asyncio.run(run()))
    except Failed as error:
        pipe.send(error)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        pipe.send(Failed(f"{error!r} after {time.monotonic() - began:.0f} s"))
