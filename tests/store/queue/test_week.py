"""A company's week on one model, through the real store on a simulated clock and device.

Three accounts, weighted 1, 2 and 4, each keep a high-priority backlog, so a batch with a deadline runs only when the
queue decides that it must. Live traffic takes 90% of the device for five hours of each day. The week follows one day
without deadlines, as an installation that has been running has.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest

from slackwater.core.activity import Activity, Snapshot
from slackwater.core.models import Prices
from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.results import Choice, Generation, Usage
from slackwater.core.schedule import Schedule
from slackwater.store.queue.work import work_of
from slackwater.store.types import NewItem
from tests.store import support as s

HOUR, DAY, TICK_S = 3600, 86400, 600
WEIGHTS = {"one": 1, "two": 2, "four": 4}
WORK_PER_TICK = 8400
PEAK = range(13 * HOUR, 18 * HOUR)
PRICES = Prices(1, 1, 2, queued_discount=0)
"""So that a unit of work costs a millionth of a dollar."""
LARGEST_ITEM = Usage(150, 0, 150)


def idle_share(now):
    return 0.1 if int(now) % DAY in PEAK else 1.0


@dataclass
class Deadline:
    account: str
    batch: object
    opens: float
    closes: float
    work: float
    impossible: bool
    done_before: Counter


class Company:
    def __init__(self, store, clock, seed):
        self.store, self.clock, self.random = store, clock, random.Random(seed)
        self.worker = s.new_worker(store, lease_s=30 * DAY)
        store.catalogue.set_prices(s.MODEL, PRICES)
        self.keys = {name: s.new_key(store, name) for name in WEIGHTS}
        self.names = {key.account: name for name, key in self.keys.items()}
        for name, weight in WEIGHTS.items():
            store.accounts.change(name, weight=weight)
        self.backlog, self.deadlines, self.spare = {}, [], 0.0
        self.served = defaultdict(Counter)
        """The work that each account had, by tick."""
        self.done = Counter()
        """The work that each batch has had."""

    def submit(self, key, work, schedule):
        """Items of one batch are alike, within a factor of three. Returns the batch and its true work."""
        size, usages, total = self.random.choice([30, 60, 100]), [], 0.0
        while total < work:
            usages.append(
                Usage(self.random.randint(size // 2, size * 3 // 2), 0, self.random.randint(size // 2, size * 3 // 2))
            )
            total += work_of(usages[-1], 1)
        sampling = Sampling(max_tokens=2 * size)
        items = [
            NewItem(GenerateRequest(text=f"{each.completion_tokens:04}" * each.prompt_tokens, sampling=sampling))
            for each in usages
        ]
        batch = self.store.ingest.submit(key, s.MODEL, items, schedule=schedule)
        return batch, total

    def add_deadline(self, name):
        """Most need 10 to 60% of the account's share of their window. One in six needs three times that share."""
        now, window_s = self.clock.now, self.random.choice([3, 6, 12, 24]) * HOUR
        share = WEIGHTS[name] / sum(WEIGHTS.values())
        available = share * WORK_PER_TICK * sum(idle_share(now + each) for each in range(0, window_s, TICK_S))
        impossible = self.random.random() < 1 / 6
        work = available * (3 if impossible else self.random.uniform(0.1, 0.6))
        batch, work = self.submit(self.keys[name], work, Schedule(window_s=window_s))
        self.deadlines.append(Deadline(name, batch, now, now + window_s, work, impossible, self.done.copy()))

    def tick(self):
        store, now = self.store, self.clock.now
        for name, key in self.keys.items():
            if name not in self.backlog or s.refresh(store, self.backlog[name]).pending < 100:
                self.backlog[name], _ = self.submit(key, 20 * WORK_PER_TICK, Schedule(priority=5))
        store.timekeeping.expire()
        store.timekeeping.update_holds()
        store.timekeeping.reorder()
        self.spare += WORK_PER_TICK * idle_share(now)
        while self.spare > 0:
            outcomes = {}
            for item in store.queue.claim(self.worker, int(min(self.spare / 300, 16)) + 1):
                usage = Usage(len(item.request.text) // 4, 0, int(item.request.text[:4]))
                outcomes[item.lease] = Generation((Choice("", "stop"),), usage)
                self.served[now][self.names[item.account]] += work_of(usage, 1)
                self.done[item.request_id] += work_of(usage, 1)
                self.spare -= work_of(usage, 1)
            assert store.queue.complete(outcomes), "the device idles while work waits"
        queued_s = TICK_S * idle_share(now)
        done = Activity(TICK_S, TICK_S - queued_s, queued_s, work=self.served[now].total())
        store.history.record(self.worker, "device", Snapshot("GPU 0"), done, [])
        self.clock.advance(TICK_S)

    def met_with_hindsight(self, since, done):
        """The batches that earliest-deadline-first finishes from `since`, in the work that their accounts did get."""
        possible = sorted((each for each in self.deadlines if not each.impossible), key=lambda each: each.closes)
        left = {each.batch.id: each.work - done[each.batch.id] for each in possible}
        for now, served in self.served.items():
            spare = Counter(served)
            for each in possible:
                if max(each.opens, since) <= now < each.closes:
                    taken = min(spare[each.account], left[each.batch.id])
                    spare[each.account] -= taken
                    left[each.batch.id] -= taken
        return {batch_id for batch_id, work in left.items() if work <= 0}

    def overcommitted(self, deadline):
        """Whether its account, by a later submit, asked for more than could then be done in any order."""
        return any(
            deadline.batch.id not in self.met_with_hindsight(later.opens, later.done_before)
            for later in self.deadlines
            if later.account == deadline.account and deadline.opens < later.opens < deadline.closes
        )


@pytest.mark.slow
@pytest.mark.parametrize(("database_url", "seed"), [("sqlite", 0), ("postgresql", 2)], indirect=["database_url"])
def test_shares_follow_the_weights_and_deadlines_and_budgets_hold(store, clock, seed):
    company, start = Company(store, clock, seed), clock.now + DAY
    store.accounts.change("two", monthly_budget=1.2)
    capped, _ = store.keys.create("four", token_budget=20_000)
    company.submit(capped, 100_000, Schedule(priority=9))
    raised_at = start + 5.5 * DAY
    while clock.now < start + 7 * DAY:
        if clock.now == raised_at:
            spent = store.accounts.named("two").spent_this_month
            store.accounts.change("two", monthly_budget=100)
        for name in WEIGHTS:
            if start <= clock.now < start + 6 * DAY and company.random.random() < TICK_S / (10 * HOUR):
                company.add_deadline(name)
        company.tick()

    assert 1.2 <= spent < 1.2 + work_of(LARGEST_ITEM, 1) / 1e6
    assert 20_000 <= store.accounts.key(capped.id).tokens_used < 20_000 + LARGEST_ITEM.total_tokens
    held_at = max(now for now, served in company.served.items() if now < raised_at and served["two"])
    assert raised_at - held_at > 0.5 * DAY

    errors = []
    for first, last in ((start, held_at), (raised_at, raised_at + 6 * HOUR), (raised_at, clock.now)):
        total = sum((served for now, served in company.served.items() if first <= now < last), Counter())
        errors += [
            abs(total[name] / total.total() * sum(WEIGHTS.values()) / weight - 1) for name, weight in WEIGHTS.items()
        ]
    # The account's budget, and not the capacity, decides about a window that its budget cuts into.
    feasible = company.met_with_hindsight(0, Counter())
    allowed = [
        each
        for each in company.deadlines
        if each.batch.id in feasible
        and not (each.account == "two" and each.opens < raised_at and each.closes > held_at)
    ]
    missed = [each for each in allowed if s.refresh(store, each.batch).ending]
    print(f"Shares within {max(errors):.1%}; {len(allowed) - len(missed)} of {len(allowed)} feasible deadlines met.")
    assert max(errors) < 0.1
    assert len(allowed) >= 15
    assert [each for each in missed if not company.overcommitted(each)] == []
