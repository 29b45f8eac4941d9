"""Budgets hold queued work, which passes them by less than one item."""

import random
from collections import Counter
from functools import partial

import pytest

from slackwater.core.models import Prices
from slackwater.core.requests import EncodeRequest, GenerateRequest, Sampling
from slackwater.core.results import Choice, Generation, Usage
from slackwater.store.accounts.budget_events import announce_budgets
from slackwater.store.queue.reservations import max_sequence_tokens
from slackwater.store.tables import events
from slackwater.store.types import NewItem
from tests.store import support as s
from tests.store.clock import at

DOLLAR_A_TOKEN = Prices(1e6, 1e6, 1e6, queued_discount=0)
ITEM = s.USAGE.total_tokens


def used(store, key):
    return store.accounts.key(key.id).tokens_used


def test_a_key_stops_at_its_budget_and_goes_on_when_it_is_raised(store):
    (key, _), worker = store.keys.create("acme", token_budget=50), s.new_worker(store)
    batch = s.submit(store, key, 30)
    s.drain(store, worker)
    assert 50 <= used(store, key) < 50 + ITEM
    store.timekeeping.update_holds()
    assert not store.queue.has_ready_items(s.MODEL)
    store.accounts.change_key(key.id, token_budget=None)
    store.timekeeping.update_holds()
    s.drain(store, worker)
    assert s.outcomes(store, batch) == [s.answer(f"p{number}") for number in range(30)]


def test_a_key_near_its_budget_holds_up_no_other_key_and_a_large_budget_fills_every_slot(store):
    worker = s.new_worker(store)
    for name, budget, batches in (("nearly", 1, 40), ("spent", 1, 3), ("rich", 10**9, 1)):
        key, _ = store.keys.create("acme", token_budget=budget)
        for _ in range(batches):
            s.submit(store, key, [name] * 20)
        store.accounts.change_key(key.id, token_budget=0 if name == "spent" else budget)
    assert Counter(s.texts(store.queue.claim(worker, 8))) == {"nearly": 1, "rich": 7}
    assert Counter(s.texts(store.queue.claim(worker, 8))) == {"rich": 8}


@pytest.mark.parametrize("seed", range(3))
def test_whatever_items_use_within_their_limits_the_overshoot_is_less_than_one_item(store, seed):
    rng, workers = random.Random(seed), [s.new_worker(store, name, model=name) for name in "mn"]
    key, _ = store.keys.create("acme", token_budget=(budget := rng.randint(2000, 30_000)))
    for model in "mmnn":
        sampling = Sampling(n=rng.choice([1, 3]), max_tokens=rng.choice([None, 400]))
        store.ingest.submit(key, model, [NewItem(GenerateRequest(text="p", sampling=sampling))] * 200)
    running = []
    while running := running + [item for worker in workers for item in store.queue.claim(worker, 16)]:
        rng.shuffle(running)
        for item in (running.pop() for _ in range(rng.randint(1, len(running)))):
            output = item.request.choices * (item.request.sampling.max_tokens or 64 - 4)
            store.queue.complete({item.lease: Generation((Choice("", "length"),), Usage(4, 0, output))})
    assert budget <= used(store, key) < budget + 4 + 3 * 400


def test_claims_for_two_models_at_once_do_not_reserve_the_same_tokens(store):
    workers = [s.new_worker(store, name, model=name) for name in "mn"]
    for account in range(8):
        key, _ = store.keys.create(str(account), token_budget=1)
        for model in "mn":
            store.ingest.submit(key, model, s.prompts(3))
        assert sum(map(len, s.together(*(partial(store.queue.claim, worker, 8) for worker in workers)))) == 1


def test_a_rerank_reserves_its_query_once_for_each_text():
    request = EncodeRequest(texts=("a",) * 100, query="q" * 5000)
    assert max_sequence_tokens(request, 6000) > 100 * 5000


def test_a_monthly_budget_holds_every_key_until_the_next_month(store, clock):
    worker = s.new_worker(store, lease_s=1e8)
    store.catalogue.set_prices(s.MODEL, DOLLAR_A_TOKEN)
    first, second = s.new_key(store), s.new_key(store)
    store.accounts.change("acme", monthly_budget=20)
    s.submit(store, first, 30)
    s.drain(store, worker)
    assert store.accounts.named("acme").spent_this_month == 3 * ITEM
    waiting = s.submit(store, store.keys.get(second.id), 1)
    store.timekeeping.update_holds()
    hold = store.outlook.of([waiting])[waiting.id].hold
    assert (hold.cause, hold.until, store.queue.claim(worker, 8)) == ("over_budget", at("2027-04-01T00:00Z"), [])
    clock.set(hold.until + 1)
    store.timekeeping.update_holds()
    s.drain(store, worker)
    assert (s.refresh(store, waiting).succeeded, store.accounts.named("acme").spent_this_month) == (1, 3 * ITEM)


def test_an_account_saves_up_no_share_while_its_budget_holds_it(store):
    (poor, _), worker = store.keys.create("poor", token_budget=1), s.new_worker(store)
    s.submit(store, poor, ["poor"] * 100)
    s.submit(store, s.new_key(store, "rich"), ["rich"] * 400)
    for _ in range(20):
        s.finish(store, store.queue.claim(worker, 10))
    store.accounts.change_key(poor.id, token_budget=None)
    assert 15 <= s.texts(store.queue.claim(worker, 40)).count("poor") <= 25


def test_each_threshold_is_announced_once_until_it_is_reached_again(store, clock):
    key, worker = s.new_key(store), s.new_worker(store, lease_s=1e8)
    store.catalogue.set_prices(s.MODEL, DOLLAR_A_TOKEN)
    store.accounts.change("acme", monthly_budget=5 * ITEM)

    def announced_after(items):
        if items:
            s.submit(store, key, items)
            s.drain(store, worker)
        s.together(*[partial(announce_budgets, store.database)] * 3)
        with store.database.write() as connection:
            kinds = connection.scalars(events.delete().returning(events.c.type))
            return sorted(kind.rpartition(".")[2] for kind in kinds if "budget" in kind)

    assert [announced_after(each) for each in (3, 1, 0, 1, 0)] == [[], ["warning"], [], ["exhausted"], []]
    store.accounts.change("acme", monthly_budget=10 * ITEM)
    assert [announced_after(0), announced_after(5)] == [[], ["exhausted", "warning"]]
    clock.advance(31 * 86400)
    assert announced_after(8) == ["warning"]


def test_a_batch_keeps_the_cost_that_it_was_billed(store):
    key, worker = s.new_key(store), s.new_worker(store)
    batch = s.submit(store, key, 3)
    for prices in (None, DOLLAR_A_TOKEN, Prices(2e6, 2e6, 2e6, queued_discount=0)):
        store.catalogue.set_prices(s.MODEL, prices)
        s.finish(store, store.queue.claim(worker, 1))
    store.catalogue.set_prices(s.MODEL, None)
    assert s.refresh(store, batch).cost == store.usage.report([])[0].cost == 3 * ITEM
