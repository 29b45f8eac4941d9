"""Checks that a JSON schema can be enforced. A schema of 5 KB can need gigabytes, so the check runs in a sandbox."""

import atexit
import hashlib
import threading
import time
from functools import cache
from typing import Any, NamedTuple

import msgspec

from slackwater.core.errors import Kind, RequestError
from slackwater.engine.frontend.sandbox import ForkServer, SandboxPool
from slackwater.engine.frontend.schema_worker import NEEDS_REWRITE, SchemaWorker

CHECK_CPU_S, CHECK_MB = 2, 128
OVER_LIMIT = f"checking it passed the limit of {CHECK_CPU_S} s of CPU time or {CHECK_MB} MB of memory"
_REMEMBERED = 1024
_QUICK_S = 0.1
_REST_FACTOR, _REFUSED_REST_FACTOR = 4, 9
"""After a slow check, its account waits this many times the part past `_QUICK_S`, or the whole if it was refused."""


class SchemaVerdict(NamedTuple):
    problem: str = ""
    """Why the schema cannot be enforced, or an empty string if it can."""
    needs_rewrite: bool = False
    """As it was written, it has something that grammars refuse."""


def check_schema(schema: Any, account: str | None = None) -> SchemaVerdict:
    """It blocks the thread.

    An account whose last check was slow waits before its next one, which leaves the cores to the model.
    """
    return _checker().check(msgspec.json.encode(schema), account)


def schema_problem(schema: Any, account: str | None = None) -> str:
    return check_schema(schema, account).problem


@cache
def schema_sandboxes() -> SandboxPool:
    """This process's sandboxes of `SchemaWorker`. Their fork server starts at the first call."""
    server = ForkServer(CHECK_MB << 20, SchemaWorker)
    atexit.register(server.close)
    return SandboxPool(server)


class _Checker:
    def __init__(self) -> None:
        self._verdicts: dict[bytes, SchemaVerdict] = {}
        self._resume_at: dict[str | None, float] = {}
        self._lock = threading.Lock()

    def check(self, schema: bytes, account: str | None) -> SchemaVerdict:
        digest = hashlib.sha256(schema).digest()
        if (verdict := self._verdicts.get(digest)) is None:
            time.sleep(max(self._resume_at.get(account, 0) - time.monotonic(), 0))
            began = time.monotonic()
            verdict = _check_in_sandbox(schema)
            if account is not None and (took_s := min(time.monotonic() - began, CHECK_CPU_S)) > _QUICK_S:
                rest_s = _REFUSED_REST_FACTOR * took_s if verdict.problem else _REST_FACTOR * (took_s - _QUICK_S)
                self._resume_at[account] = time.monotonic() + rest_s
        with self._lock:
            self._verdicts.pop(digest, None)
            self._verdicts[digest] = verdict
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict


def _check_in_sandbox(schema: bytes) -> SchemaVerdict:
    with schema_sandboxes().borrow() as sandbox:
        reply = sandbox.call(CHECK_CPU_S, "check", schema)
    if not sandbox.started:
        raise RequestError(Kind.UNAVAILABLE, "The process that checks schemas did not start; try again.")
    if reply == NEEDS_REWRITE:
        return SchemaVerdict(needs_rewrite=True)
    return SchemaVerdict(OVER_LIMIT if reply is None else reply)


_checker = cache(_Checker)
