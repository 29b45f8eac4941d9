"""Runs items through a fleet while things break, and checks the promises afterwards. CI and benchmarks/ share it."""

import itertools
import random
import signal
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import sqlalchemy as sa

from slackwater.core.requests import Tier
from slackwater.store import Store, tables
from slackwater.store.accounts.keys import new_webhook_secret
from tests.fleet.forked import ForkedFleet
from tests.fleet.processes import ADMIN_KEY, AI, Fleet, Member
from tests.support.services import Post, Postgres, Receiver, Redis, Reply, wait_for

LEASE_S = 2
TOKEN_S = 0.01
SLOTS = 128
_SLOW_TOKENS = 40
_PAUSE_S = 0.1
_USAGE = ("prompt_tokens", "completion_tokens")

Fault = Callable[["Trial"], None]


class Trial:
    """The seed decides the batches, the order of the faults and their victims. Timing is the machine's."""

    largest_batch = 1000
    poisons: Collection[str] = ()
    """The prompts that must fail. Every other must succeed."""

    def __init__(
        self,
        folder: Path,
        seed: int,
        stack: ExitStack,
        worker_module: str = "tests.support.scripted",
        *,
        copies: int = 2,
        make_fleet: Callable[..., Fleet] = ForkedFleet,
    ) -> None:
        """There are two workers, and `copies` of the gateway and of the tasks process."""
        self.random = random.Random(seed)
        self.postgres, self.redis, self.receiver = (stack.enter_context(kind()) for kind in (Postgres, Redis, Receiver))
        url = self.postgres.url("postgres")
        self.store = stack.enter_context(Store(url))  # The fleet makes the schema, which may be an earlier one.
        # The limit is never reached. It puts Redis on the sync path.
        settings = {"lease_s": LEASE_S, "slots": SLOTS, "webhook_timeout_s": 2, "requests_per_minute": 10**6}
        self.fleet = stack.enter_context(make_fleet(folder, database_url=url, redis_url=self.redis.url, **settings))
        self.workers = [self.fleet.worker(worker_module, TOKEN_S) for _ in range(2)]
        self.gateways = [self.fleet.gateway() for _ in range(copies)]
        self.tasks = [self.fleet.tasks() for _ in range(copies)]
        self.fleet.wait()
        self.secret = new_webhook_secret()
        self.acknowledged: dict[str, list[str]] = {}
        self.announced: set[str] = set()
        self.problems: list[str] = []
        self.sync_answers = 0
        self.receiver.respond = self._accept
        self._prompts = map("item {}".format, itertools.count())

    def shuffled(self, faults: Sequence[Fault]) -> list[Fault]:
        return self.random.sample(faults, len(faults))

    def run(self, items: int, faults: Sequence[Fault], patience_s: float = 120) -> list[str]:
        """Each fault strikes while its part of the items is being submitted and run. Returns the broken promises."""
        with ThreadPoolExecutor(1) as client:
            for number, fault in enumerate(faults):
                batches = self._plan(len(range(number, items, len(faults))))
                submitted = client.submit(lambda batches=batches: [self._submit(*batch) for batch in batches])
                wait_for(lambda submitted=submitted: self._holders() or submitted.done())
                time.sleep(self.random.uniform(0, 2 * TOKEN_S))
                fault(self)
                submitted.result()
                with suppress(TimeoutError):
                    wait_for(lambda: self._unannounced() < self.largest_batch, patience_s)
        with suppress(TimeoutError):
            wait_for(lambda: not self._unannounced() and not self._holders(), patience_s)
        return [*self.problems, *self._check()]

    def kill_worker(self) -> None:
        self._restart(self.random.choice(self.workers))

    def kill_gateway(self) -> None:
        self._restart(self.random.choice(self.gateways))

    def kill_tasks(self) -> None:
        self._restart(*self.tasks)

    def freeze_worker(self) -> None:
        """Until another has been given its items, and has had the time to finish them."""
        victim = self.random.choice(self.workers)
        worker_id = wait_for(lambda: self._live_id(victim))
        slow = wait_for(lambda: self._freeze_during_a_slow_batch(victim, worker_id), 120)
        wait_for(lambda: slow in self.announced and not self._live_id(victim) and worker_id not in self._holders(), 120)
        victim.process.send_signal(signal.SIGCONT)
        wait_for(lambda: not victim.running or self._live_id(victim))
        time.sleep(4 * _SLOW_TOKENS * TOKEN_S)  # for whatever it still makes of its old items

    def restart_postgres(self) -> None:
        self._without(self.postgres)

    def restart_redis_empty(self) -> None:
        self._without(self.redis)

    def fail_receiver(self) -> None:
        refused = []
        self.receiver.respond = lambda post: refused.append(post) or Reply(500)
        self._submit([next(self._prompts)], 0)
        wait_for(lambda: any(post.event["type"].endswith("succeeded") for post in refused))
        self.receiver.respond = self._accept

    def _freeze_during_a_slow_batch(self, victim: Member, worker_id: str) -> str | None:
        """The batch's id. None, with the worker still running, if it held none of the batch's items when it froze."""
        slow = self._submit(["slow " * _SLOW_TOKENS] * (SLOTS * 3 // 2), 0)  # more than one worker can hold
        wait_for(lambda: self._holds(worker_id, slow) or slow in self.announced, 120)
        victim.process.send_signal(signal.SIGSTOP)
        if self._holds(worker_id, slow):
            return slow
        victim.process.send_signal(signal.SIGCONT)
        return None

    def _restart(self, *members: Member) -> None:
        for member in members:
            member.kill()
            member.launch()
        for member in members:
            member.wait()

    def _without(self, server: Postgres | Redis) -> None:
        """For longer than a lease, with sync requests to every gateway all the while."""
        for gateway in self.gateways:
            wait_for(lambda gateway=gateway: self.fleet.http.get(f"{gateway.url}/health/ready?model=m").is_success)
        server.stop()
        self._ask_for(LEASE_S + 1)
        server.start()
        self._ask_for(1)

    def _ask_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            for gateway in self.gateways:
                answer = self.fleet.http.post(f"{gateway.url}{AI}/run/m", json={"prompt": "still there"})
                self.sync_answers += answer.is_success
                if not answer.is_success:
                    self.problems.append(f"A sync request got {answer.status_code}: {answer.text}")
            time.sleep(_PAUSE_S)

    def _plan(self, items: int) -> list[tuple[list[str], int]]:
        """Each batch's prompts, and the gateway to try first."""
        batches = []
        while items:
            size = min(items, self.random.randint(1, self.largest_batch))
            batches.append(([next(self._prompts) for _ in range(size)], self.random.randrange(2)))
            items -= size
        return batches

    def _submit(self, prompts: list[str], gateway: int) -> str:
        """As a careful client does: again with the same key, until some gateway says 202."""
        body = {"requests": [{"prompt": prompt} for prompt in prompts], "queueRequest": True}
        body |= {"webhook_url": self.receiver.url, "webhook_secret": self.secret}
        turns, key = itertools.count(gateway), str(uuid.uuid4())

        def attempt() -> str | None:
            with suppress(httpx.TransportError):
                url = f"{self.gateways[next(turns) % len(self.gateways)].url}{AI}/run/m"
                answer = self.fleet.http.post(url, json=body, headers={"idempotency-key": key})
                assert answer.status_code in (202, 503), answer.text
                return answer.is_success and answer.json()["result"]["request_id"]

        self.acknowledged[request_id := wait_for(attempt)] = prompts
        return request_id

    def _accept(self, post: Post) -> Reply:
        event = post.verify(self.secret)
        if event["type"].endswith("succeeded"):
            self.announced.add(event["payload"]["requestId"])
        return Reply()

    def _holders(self) -> dict[str, int]:
        return self.store.overview.leased()

    def _holds(self, worker_id: str, request_id: str) -> bool:
        of_batch = (tables.items.c.batch == tables.batches.c.id) & (tables.batches.c.public_id == request_id)
        with self.store.database.read() as connection:
            return connection.scalar(sa.select(sa.exists().where(of_batch, tables.items.c.worker == worker_id)))

    def _live_id(self, worker: Member) -> str | None:
        with self.store.database.read() as connection:
            named = tables.workers.c.name.endswith(worker.log.stem)
            return connection.scalar(sa.select(tables.workers.c.id).where(named, tables.IS_LIVE))

    def _unannounced(self) -> int:
        """The items of the batches whose end has not been announced."""
        return sum(len(self.acknowledged[each]) for each in self.acknowledged.keys() - self.announced)

    def _check(self) -> Iterator[str]:
        used, account = Counter(), self.store.keys.authenticate(ADMIN_KEY).account
        for request_id, prompts in self.acknowledged.items():
            results = sorted(self._results(request_id), key=lambda result: result["id"])
            expected = [None if prompt in self.poisons else prompt for prompt in prompts]
            answers = [(each["id"], each["result"]["response"] if each["success"] else None) for each in results]
            if answers != list(enumerate(expected)):
                distinct = len({result["id"] for result in results})
                yield f"Wrong results: {len(results)} for {distinct} of the {len(prompts)} items of {request_id}."
            if failed := [each for each in results if not each["success"] and expected[each["id"]] is not None]:
                yield f"Failed: {len(failed)} ordinary items of {request_id}, such as {failed[0]}."
            info, poisonous = self._get(f"batches/{request_id}"), expected.count(None)
            counts = info["status"], info["progress"]["succeeded"], info["progress"]["failed"]
            if counts != ("succeeded", len(prompts) - poisonous, poisonous):
                yield f"Wrong counts: {request_id} is {info['status']} with {info['progress']}."
            if request_id not in self.announced:
                yield f"Not announced: {request_id}."
            usages = [each["result"]["usage"] for each in results if each["success"]]
            used.update(requests=len(usages), **{name: sum(usage[name] for usage in usages) for name in _USAGE})
        (record,) = (record for record in self.store.usage.totals(account) if record.tier is Tier.BATCH)
        if used != {"requests": record.requests, **{name: getattr(record.usage, name) for name in _USAGE}}:
            yield f"Wrong usage: the results sum to {dict(used)}, but the ledger has {record}."
        if extra := {batch.id for batch in self.store.batches.list(account, limit=10**6)} - self.acknowledged.keys():
            yield f"Queued twice: {extra}."
        for member in self.fleet.members:
            if not member.running:
                yield f"Ended by itself: {member.log.name}, with {member.log.read_text()[-2000:]}"

    def _results(self, request_id: str) -> Iterator[dict]:
        cursor = 0
        while (page := self._get(f"batches/{request_id}/results?limit=1000&after={cursor}"))["responses"]:
            yield from page["responses"]
            cursor = page["cursor"]

    def _get(self, path: str) -> dict:
        return self.fleet.http.get(f"{self.gateways[0].url}{AI}/{path}").raise_for_status().json()["result"]


FAULTS: list[Fault] = [
    Trial.kill_worker,
    Trial.kill_gateway,
    Trial.kill_tasks,
    Trial.freeze_worker,
    Trial.restart_postgres,
    Trial.restart_redis_empty,
    Trial.fail_receiver,
]


@contextmanager
def trial(folder: Path, seed: int, **options: object) -> Iterator[Trial]:
    with ExitStack() as stack:
        yield Trial(folder, seed, stack, **options)
