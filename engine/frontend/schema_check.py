"""Checks that a JSON schema can be enforced. A schema of 5 KB can need gigabytes, so the check runs in a sandbox."""

import atexit
import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from queue import Empty, Full, LifoQueue
from typing import Any

from llguidance import LLMatcher

from slackwater.core.errors import Kind, RequestError
from slackwater.engine.frontend.sandbox import ForkServer, Sandbox
from slackwater.engine.frontend.schemas import LIMITS, first_line, json_rule

CHECK_CPU_S, CHECK_MB = 2, 128
_MOST_REFERENCE_DEPTH = 1200
"""llguidance follows references by recursion, and a long enough chain of them overflows the stack."""
_REMEMBERED = 1024
_QUICK_S = 0.1
_REST_FACTOR, _REFUSED_REST_FACTOR = 4, 9
"""After a slow check, its account waits this many times the part past `_QUICK_S`, or the whole if it was refused."""
_REUSED_BELOW_BYTES = 16 << 20  # A sandbox that has grown past this is ended, which gives its memory back.


def schema_problem(schema: Any, account: str | None = None) -> str:
    """Why the schema cannot be enforced, or an empty string if it can. It blocks the thread.

    An account whose last check was slow waits before its next one, which leaves the cores to the model.
    """
    deepest = {target: depth for depth, target in sorted(_references(schema))}
    if sum(deepest.values()) > _MOST_REFERENCE_DEPTH:  # No chain passes through one target twice.
        return f"its {len(deepest):,} different `$ref`s could nest past the limit of {_MOST_REFERENCE_DEPTH:,} levels"
    return _checker().problem(f"start: {json_rule(schema)}", account)


def _references(schema: Any, depth: int = 0) -> Iterator[tuple[int, str]]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield depth, schema["$ref"]
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _references(each, depth + 1)


class _Validator:
    """Runs in the sandbox."""

    def problem(self, grammar: str) -> str:
        return first_line(LLMatcher.validate_grammar(grammar, limits=LIMITS))


class _Checker:
    def __init__(self) -> None:
        self._server = ForkServer(CHECK_MB << 20, _Validator)
        self._idle: LifoQueue[Sandbox] = LifoQueue(2)
        self._problems: dict[bytes, str] = {}
        self._resume_at: dict[str | None, float] = {}
        self._lock = threading.Lock()
        atexit.register(self._server.close)

    def problem(self, grammar: str, account: str | None) -> str:
        digest = hashlib.sha256(grammar.encode()).digest()
        if (problem := self._problems.get(digest)) is None:
            time.sleep(max(self._resume_at.get(account, 0) - time.monotonic(), 0))
            began = time.monotonic()
            problem = self._check(grammar)
            if account is not None and (took_s := min(time.monotonic() - began, CHECK_CPU_S)) > _QUICK_S:
                rest_s = _REFUSED_REST_FACTOR * took_s if problem else _REST_FACTOR * (took_s - _QUICK_S)
                self._resume_at[account] = time.monotonic() + rest_s
        with self._lock:
            self._problems.pop(digest, None)
            self._problems[digest] = problem
            if len(self._problems) > _REMEMBERED:
                del self._problems[next(iter(self._problems))]
        return problem

    def _check(self, grammar: str) -> str:
        sandbox = self._sandbox()
        problem: str | None = sandbox.call(CHECK_CPU_S, "problem", grammar)
        if problem is not None and sandbox.usage().memory_bytes < _REUSED_BELOW_BYTES:
            with suppress(Full):
                self._idle.put_nowait(sandbox)
                return problem
        sandbox.close()
        if not sandbox.started:
            raise RequestError(Kind.UNAVAILABLE, "The process that checks schemas did not start; try again.")
        over_limit = f"checking it passed the limit of {CHECK_CPU_S} s of CPU time or {CHECK_MB} MB of memory"
        return over_limit if problem is None else problem

    def _sandbox(self) -> Sandbox:
        with suppress(Empty):
            sandbox = self._idle.get_nowait()
            sandbox.receive()
            if sandbox.alive:
                return sandbox
            sandbox.close()
        return self._server.fork()


_checker = cache(_Checker)  # Its process starts when the first schema arrives.
