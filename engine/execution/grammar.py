"""Structured output: the tokens that each request's grammar allows next.

Grammars are compiled and masks computed in sandboxes, while the model runs. Nothing here waits for one. The requests of
one account that have the same grammar share a sandbox, and so compile it once. Where the host has spare cores, many
such requests are spread over several sandboxes. A step's tokens go to each sandbox as one message.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import Tier
from slackwater.engine.frontend.sandbox import ForkServer, ResourceUsage, Sandbox
from slackwater.engine.inputs import GenerationRequest

COMPILE_CPU_S, MASK_CPU_S, GRAMMAR_MB = 5, 1, 256
ACCOUNT_MB = 1024
"""For all of an account's grammars in this engine. Past half of it, its next grammar waits for another to end."""
_IDLE_GRAMMARS, _IDLE_BYTES = 16, 32 << 20  # how many stay compiled with no request, and how large each may be
_REVIEW_S = 0.1  # how often the sandboxes' use of memory and CPU is read
_BUSY_SHARE = 0.15
"""Of a core. An account whose sandboxes take more keeps only one of them at the usual priority, and none once another
account has a sync request. Where the model runs on the same cores, they are then also held to this share by pauses,
since even a process of the lowest priority makes the model's threads wait for one another."""
_LONGEST_PAUSE_S = 1.0
_SHARD_REQUESTS, _MOST_SHARDS = 32, 8  # when a grammar gets another sandbox, and how many it may have

_NOT_STARTED = Failure(Kind.UNAVAILABLE, "The process that enforces schemas did not start; the worker's log says why.")


def _unenforceable(reason: str) -> Failure:
    return Failure(
        Kind.INVALID_REQUEST, f"The schema could not be enforced ({reason}); simplify it.", "response_format"
    )


class _Key(NamedTuple):
    account: bytes
    sync: bool
    grammar: str
    only_for: int | None = None
    """The id of a request that has a sandbox to itself, because it was running in one that died."""
    shard: int = 0
    """Which of the grammar's sandboxes. Each compiles it, and has the limits of one grammar."""


class GrammarMatcher:
    """Follows a request's output tokens, not its KV cache, so preemption and dropped steps do not affect it."""

    def __init__(self, pool: "GrammarPool", request_id: int, key: _Key) -> None:
        self.pool, self.request_id, self.key = pool, request_id, key
        self.output_token_ids: list[int] = []
        self.mask: bytes | Failure | None = None
        """A bit for each token that may follow, the lowest id first. None while it is being computed."""

    def advance(self, token_id: int) -> None:
        """The token was sampled, so ask for the next mask. Its computation starts at the next `flush` or `poll`."""
        self.output_token_ids.append(token_id)
        self.mask = None
        self.pool.request_mask(self, [token_id], MASK_CPU_S)

    def close(self) -> None:
        self.pool.remove(self)


@dataclass(slots=True)
class _Grammar:
    key: _Key
    matchers: dict[int, GrammarMatcher] = field(default_factory=dict)
    sandbox: Sandbox | None = None
    """None while it waits for its turn to compile."""
    awaited: deque[GrammarMatcher] = field(default_factory=deque)
    """Those whose masks the sandbox owes, in the order in which it computes them."""
    compiled: bool = False
    failure: Failure | None = None
    usage: ResourceUsage = field(default_factory=ResourceUsage)


class GrammarPool:
    def __init__(self, server: ForkServer) -> None:
        """`server` forks `GrammarWorker`s."""
        self._server = server
        self._grammars: dict[_Key, _Grammar] = {}  # Those without requests are in the order of their last use.
        self._matchers: dict[int, GrammarMatcher] = {}
        self._reviewed_at = 0.0
        self._paused_until: dict[Sandbox, float] = {}
        self.model_on_cpu = False
        self.spare_cores = len(os.sched_getaffinity(0)) // 2
        """For sandboxes, unless the model runs on the CPU. The other half is left to the engine and the servers."""
        self.sync_accounts: Callable[[], Set[bytes]] = set
        """The accounts that have sync requests in the engine."""

    def matcher(self, request: GenerationRequest) -> GrammarMatcher:
        assert request.grammar is not None, "only a request with a grammar has a matcher"
        key = self._choose_shard(_Key(request.cache_salt, request.tier is Tier.SYNC, request.grammar))
        matcher = self._matchers[request.id] = GrammarMatcher(self, request.id, key)
        self._add(matcher)
        self._start_compiling()
        return matcher

    def request_mask(self, matcher: GrammarMatcher, new_token_ids: list[int], cpu_s: float) -> None:
        grammar = self._grammars[matcher.key]
        if grammar.failure:
            matcher.mask = grammar.failure
        elif grammar.sandbox:
            grammar.sandbox.send(cpu_s, "mask", matcher.request_id, new_token_ids)
            grammar.awaited.append(matcher)

    def remove(self, matcher: GrammarMatcher) -> None:
        grammar = self._grammars[matcher.key]
        del grammar.matchers[matcher.request_id], self._matchers[matcher.request_id]
        if grammar.sandbox:
            grammar.sandbox.send(MASK_CPU_S, "remove", matcher.request_id)
            grammar.usage = grammar.usage if grammar.matchers else grammar.sandbox.usage()
        if grammar.matchers:
            return
        if grammar.sandbox:
            grammar.sandbox.flush()
        self._grammars[matcher.key] = self._grammars.pop(matcher.key)
        reusable = grammar.compiled and grammar.usage.memory_bytes < _IDLE_BYTES and grammar.key.only_for is None
        if not (reusable or grammar.failure) or grammar.failure is _NOT_STARTED:
            self._discard(grammar)
        for idle in [each for each in self._grammars.values() if not each.matchers][:-_IDLE_GRAMMARS]:
            self._discard(idle)

    @property
    def pending(self) -> bool:
        """Whether a mask is still to come."""
        return any(matcher.mask is None for matcher in self._matchers.values())

    def has_mask(self, request_id: int) -> bool:
        return self._matchers[request_id].mask is not None

    def flush(self) -> None:
        """Start on the masks that have been asked for."""
        for grammar in self._grammars.values():
            if grammar.sandbox:
                grammar.sandbox.flush()

    def poll(self) -> None:
        """Flush, and give the matchers the masks that have arrived."""
        for sandbox in [each for each, until in self._paused_until.items() if until <= time.monotonic()]:
            del self._paused_until[sandbox]
            sandbox.resume()
        if not self._matchers:
            return
        owing = [(each, each.sandbox) for each in self._grammars.values() if each.awaited and each.sandbox]
        for grammar, sandbox in owing:
            for reply in sandbox.receive():
                grammar.compiled = True
                grammar.awaited.popleft().mask = reply if isinstance(reply, bytes) else _unenforceable(reply)
            if not sandbox.alive:
                limits = f"{COMPILE_CPU_S} s of CPU time to compile, {MASK_CPU_S} s for a token, or {GRAMMAR_MB} MB"
                self._recover(grammar, _unenforceable(f"it passed the limit of {limits}"))
        if (elapsed_s := time.monotonic() - self._reviewed_at) >= _REVIEW_S:
            self._reviewed_at += elapsed_s
            self._review(elapsed_s)
        self._start_compiling()
        self.flush()

    def close(self) -> None:
        for grammar in list(self._grammars.values()):
            self._discard(grammar)
        self._server.close()

    def _choose_shard(self, key: _Key) -> _Key:
        """The first that has room, or else the one with the fewest requests."""
        sizes = {}
        for shard in range(1 if self.model_on_cpu else min(max(self.spare_cores, 1), _MOST_SHARDS)):
            grammar = self._grammars.get(key := key._replace(shard=shard))
            if grammar is None or len(grammar.matchers) < _SHARD_REQUESTS:
                return key
            sizes[key] = len(grammar.matchers)
        return min(sizes, key=sizes.__getitem__)

    def _add(self, matcher: GrammarMatcher) -> None:
        if matcher.key not in self._grammars:
            self._grammars[matcher.key] = _Grammar(matcher.key)
        grammar = self._grammars[matcher.key]
        grammar.matchers[matcher.request_id] = matcher
        matcher.key, matcher.mask = grammar.key, None  # Looking up the very same key compares no grammar's text.
        self.request_mask(matcher, matcher.output_token_ids.copy(), COMPILE_CPU_S)

    def _start_compiling(self) -> None:
        """An account compiles one grammar at a time for its sync requests, and one for the others."""
        for grammar in [each for each in self._grammars.values() if not (each.sandbox or each.failure)]:
            account, sync = grammar.key.account, grammar.key.sync
            own = [each for each in self._grammars.values() if each.key[:2] == (account, sync) and each.sandbox]
            in_use_bytes = sum(each.usage.memory_bytes for each in own if each.matchers)
            has_room = in_use_bytes <= (ACCOUNT_MB << 20) / 2 or grammar.key.only_for is not None
            first = self._grammars.get(grammar.key._replace(shard=0)) if grammar.key.shard else None
            if first and (first.failure or not has_room):  # Another sandbox would fail too, or would have to wait.
                del self._grammars[grammar.key]
                for matcher in grammar.matchers.values():
                    matcher.key = first.key
                    self._add(matcher)
            elif has_room and all(each.compiled for each in own):
                grammar.sandbox = self._server.fork()
                grammar.sandbox.send(COMPILE_CPU_S, "compile", grammar.key.grammar)
                for matcher in grammar.matchers.values():
                    self.request_mask(matcher, matcher.output_token_ids.copy(), COMPILE_CPU_S)
                grammar.sandbox.flush()

    def _review(self, elapsed_s: float) -> None:
        """Hold each account to its memory, and keep its sandboxes from taking the CPU of other accounts' requests."""
        by_account: dict[bytes, list[tuple[float, _Grammar, Sandbox]]] = defaultdict(list)
        for grammar in self._grammars.values():
            if grammar.sandbox and grammar.matchers:
                before, grammar.usage = grammar.usage, grammar.sandbox.usage()
                by_account[grammar.key.account].append((grammar.usage.cpu_s - before.cpu_s, grammar, grammar.sandbox))
        for account, own in by_account.items():
            if (excess_s := sum(cpu_s for cpu_s, *_ in own) - _BUSY_SHARE * elapsed_s) > 0:
                self._slow_down(account, [sandbox for cpu_s, _, sandbox in own if cpu_s > 0], excess_s)
            if sum(grammar.usage.memory_bytes for _, grammar, _ in own) > ACCOUNT_MB << 20:
                largest = max((grammar for _, grammar, _ in own), key=lambda grammar: grammar.usage.memory_bytes)
                self._recover(largest, _unenforceable(f"the account's schemas passed the limit of {ACCOUNT_MB:,} MB"))

    def _slow_down(self, account: bytes, busy: list[Sandbox], excess_s: float) -> None:
        others_are_live = bool(self.sync_accounts() - {account})
        for sandbox in busy if others_are_live else busy[1:]:
            sandbox.lower_priority()
            if others_are_live and self.model_on_cpu:
                sandbox.pause()
                self._paused_until[sandbox] = time.monotonic() + min(excess_s / _BUSY_SHARE, _LONGEST_PAUSE_S)

    def _recover(self, grammar: _Grammar, failure: Failure) -> None:
        """End a sandbox that passed a limit. A request fails only once it has done that in a sandbox of its own."""
        assert grammar.sandbox is not None, "only a grammar with a sandbox can pass a limit"
        computed = grammar.sandbox.replies_in_transit()
        grammar.sandbox.close()
        grammar.compiled |= computed > 0
        unanswered = islice(grammar.awaited, computed, None)
        suspect = next((each for each in unanswered if each.request_id in grammar.matchers), None)
        started, grammar.sandbox, grammar.usage = grammar.sandbox.started, None, ResourceUsage()
        grammar.awaited.clear()
        if not grammar.compiled or grammar.key.only_for is not None:
            grammar.failure = failure if started else _NOT_STARTED
            for matcher in grammar.matchers.values():
                matcher.mask = grammar.failure
            return
        del self._grammars[grammar.key]
        for matcher in grammar.matchers.values():
            if matcher is suspect or suspect is None:
                matcher.key = matcher.key._replace(only_for=matcher.request_id, shard=0)
            self._add(matcher)

    def _discard(self, grammar: _Grammar) -> None:
        del self._grammars[grammar.key]
        if grammar.sandbox:
            grammar.sandbox.close()
