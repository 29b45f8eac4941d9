"""Shares between accounts, on a simulated worker: each step generates a few tokens for every sequence in its slots."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.results import Choice, Generation, Usage
from slackwater.store import tables
from slackwater.store.types import NewItem
from tests.store import support as s

STEP_S, STEP_TOKENS, SLOTS = 10, 8, 32
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@dataclass(frozen=True)
class Shape:
    """What an account's items ask for, and what they really do."""

    prompt: int = 8
    cached: int = 0
    steps: int = 1
    n: int = 1
    max_tokens: int | None = STEP_TOKENS
    ending: str = "answer"

    def item(self):
        return NewItem(
            GenerateRequest(token_ids=[1] * self.prompt, sampling=Sampling(n=self.n, max_tokens=self.max_tokens))
        )


class Simulation:
    def __init__(self, store, slots=SLOTS):
        self.store, self.slots, self.worker = store, slots, s.new_worker(store)
        self.keys, self.shapes = {}, {}
        self.running = {}  # Each lease's account and its steps left.
        self.work = Counter()

    def submit(self, name, shape, count):
        key = self.keys[name] = self.keys.get(name) or s.new_key(self.store, name)
        self.shapes[key.account] = name, shape
        return self.store.ingest.submit(key, s.MODEL, [shape.item()] * count)

    def run(self, steps):
        """The work that each account got in these steps, whether its items ended well or not."""
        self.work = Counter()
        for _ in range(steps):
            room = self.slots - sum(shape.n for _, shape, _ in self.running.values())
            for item in self.store.queue.claim(self.worker, room):
                name, shape = self.shapes[item.account]
                self.running[item.lease] = name, shape, shape.steps
                self.work[name] += shape.prompt - shape.cached + (shape.n - 1) * (shape.prompt % 32)
            with self.store.database.write() as connection:
                earlier = tables.items.update().values(claimed_at=tables.items.c.claimed_at - STEP_S)
                connection.execute(earlier.where(tables.IS_LEASED))
            self._step()
        return self.work

    def _step(self):
        outcomes, given_back = {}, []
        for lease, (name, shape, left) in list(self.running.items()):
            self.work[name] += 2 * STEP_TOKENS * shape.n
            self.running[lease] = name, shape, left - 1
            if left > 1:
                continue
            del self.running[lease]
            usage = Usage(shape.prompt, shape.cached, shape.n * shape.steps * STEP_TOKENS)
            if shape.ending == "given back":
                given_back.append(lease)
            elif shape.ending == "failure":
                outcomes[lease] = Failure(Kind.INTERNAL, "It failed.")
            else:
                outcomes[lease] = Generation((Choice("", "stop"),), Usage() if shape.ending == "no usage" else usage)
        self.store.queue.complete(outcomes)
        self.store.queue.give_back(given_back)


def of_fair_share(work, name):
    return work[name] * len(work) / work.total()


PAIRS = {
    "many choices": (Shape(n=16), Shape()),
    "long prompts": (Shape(prompt=400), Shape()),
    "long outputs with no stated limit": (Shape(steps=8, max_tokens=None), Shape(max_tokens=None)),
    "failing at once": (Shape(prompt=1, max_tokens=1, ending="failure"), Shape()),
    "failing late": (Shape(prompt=1, max_tokens=1, steps=8, ending="failure"), Shape()),
    "failing after a long prompt": (Shape(prompt=30, steps=2, max_tokens=1, ending="failure"), Shape(steps=2)),
    "given back": (Shape(prompt=1, max_tokens=1, steps=4, ending="given back"), Shape()),
    "no usage reported": (Shape(max_tokens=1, steps=4, ending="no usage"), Shape()),
    "never ending": (Shape(max_tokens=1, steps=1000), Shape()),
    "B asks for far more than it uses": (Shape(), Shape(max_tokens=2000)),
}


@on_sqlite
@pytest.mark.parametrize(("of_a", "of_b"), PAIRS.values(), ids=PAIRS)
def test_an_account_gets_its_share_whatever_the_others_items_are(store, of_a, of_b):
    simulation = Simulation(store)
    simulation.submit("a", of_a, 500)
    simulation.submit("b", of_b, 900)
    assert of_fair_share(simulation.run(24), "b") >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_accounts_that_join_a_backlog_get_their_share(store, seed):
    dice = random.Random(seed)

    def shape(*endings):
        return Shape(
            prompt=dice.choice([1, 30, 300]),
            steps=dice.choice([1, 2, 6]),
            n=dice.choice([1, 1, 4, 16]),
            max_tokens=dice.choice([1, 50, None]),
            ending=dice.choice(endings),
        )

    simulation = Simulation(store, slots=dice.choice([1, 8, 32]))
    for name in "ac"[: dice.randint(1, 2)]:
        simulation.submit(name, shape("answer", "failure", "given back", "no usage"), 8000)
    simulation.run(dice.randint(0, 20))
    simulation.submit("b", shape("answer"), 8000)
    assert of_fair_share(simulation.run(250), "b") >= 0.8


def test_a_claim_counts_sequences_and_takes_at_least_one_item(store):
    key, worker = s.new_key(store), s.new_worker(store)
    store.ingest.submit(key, s.MODEL, [Shape(n=n).item() for n in (16, 2, 2, 8, 1, 1)])
    claims = [[item.request.choices for item in store.queue.claim(worker, limit)] for limit in (4, 8, 9, 9)]
    assert claims == [[16], [2, 2], [8, 1], [1]]


def test_one_item_is_next_however_many_choices_the_backlog_has(store):
    simulation = Simulation(store)
    simulation.submit("a", Shape(n=16), 80)
    simulation.run(2)
    simulation.submit("b", Shape(), 1)
    assert simulation.run(1)["b"] > 0


@on_sqlite
def test_an_account_that_comes_back_is_not_charged_again_for_its_earlier_work(store):
    simulation = Simulation(store, slots=8)
    simulation.submit("b", Shape(), 80)
    simulation.run(10)
    simulation.submit("a", Shape(), 200)
    simulation.run(4)
    simulation.submit("b", Shape(), 100)
    assert of_fair_share(simulation.run(6) + Counter(a=1, b=1), "b") >= 0.8


def test_cancelling_leased_items_does_not_make_them_free(store):
    simulation, work = Simulation(store, slots=8), Counter()
    simulation.submit("b", Shape(), 200)
    batch = simulation.submit("a", Shape(), 16)
    for _ in range(12):
        claimed = store.queue.claim(simulation.worker, 8)
        work.update(simulation.shapes[item.account][0] for item in claimed)
        batch, before = simulation.submit("a", Shape(), 16), batch
        store.batches.cancel(before.account, before.id)
        store.queue.complete({item.lease: Generation((Choice("", "stop"),), Usage(8, 0, 8)) for item in claimed})
    assert of_fair_share(work, "b") >= 0.8


@on_sqlite
@pytest.mark.parametrize("b_before", ["nothing", "finished", "cancelled"])
def test_an_account_has_no_credit_for_the_time_it_was_idle(store, b_before):
    simulation = Simulation(store, slots=8)
    simulation.submit("a", Shape(), 200)
    if b_before != "nothing":
        batch = simulation.submit("b", Shape(), 2 if b_before == "finished" else 50)
        simulation.run(1)
        store.batches.cancel(batch.account, batch.id)
    simulation.run(8)
    simulation.submit("b", Shape(), 100)
    work = simulation.run(6)
    assert min(of_fair_share(work, name) for name in "ab") >= 0.8


@on_sqlite
def test_work_that_nobody_waited_behind_is_not_held_against_an_account(store):
    simulation = Simulation(store, slots=8)
    simulation.submit("b", Shape(), 1)
    simulation.submit("a", Shape(prompt=5000), 4)
    simulation.run(1)
    for name in "ba":
        simulation.submit(name, Shape(), 50)
    assert of_fair_share(simulation.run(4), "a") >= 0.8


@on_sqlite
def test_a_newcomer_does_not_pay_for_anothers_estimate_that_was_too_high(store):
    simulation = Simulation(store, slots=8)
    simulation.submit("a", Shape(steps=2, max_tokens=2000), 100)
    simulation.run(1)
    simulation.submit("b", Shape(), 100)
    simulation.slots = 16
    assert of_fair_share(simulation.run(8), "b") >= 0.8
