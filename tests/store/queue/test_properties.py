"""Random histories of the queue, checked against a model that is only a few dictionaries."""

from collections import Counter
from itertools import count

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.results import Generation, Usage
from slackwater.store.types import BatchStatus, NewItem
from tests.store import support as s

WORKERS = st.sampled_from("vw")
PICKS = st.lists(st.integers(0, 7), min_size=1, max_size=6)


class QueueHistory(RuleBasedStateMachine):
    def __init__(self, store, model):
        super().__init__()
        self.store, self.model = store, model
        self.keys = [s.new_key(store, f"{model} {name}") for name in "ab"]
        self.workers = {name: s.new_worker(store, name, model=model) for name in "vw"}
        self.batches = {}  # Each batch's prompts; a prompt names its item.
        self.choices = {}
        self.ready = set()
        self.held = {}  # The current leases, each with its prompt and its worker's name.
        self.granted = []  # Every lease there has been, so that stale ones are tried too.
        self.crashes = Counter()
        self.losses = Counter()  # Workers that were replaced while they held the item.
        self.results = {}

    def pick(self, picks):
        return {self.granted[-1 - pick % len(self.granted)] for pick in picks}

    def end(self, leases):
        return [self.held.pop(lease)[0] for lease in leases if lease in self.held]

    def held_by(self, name):
        return {lease for lease, (_, holder) in self.held.items() if holder == name}

    @rule(account=st.integers(0, 1), choices=st.lists(st.sampled_from([1, 1, 2, 5]), min_size=1, max_size=5))
    def submit(self, account, choices):
        texts = [f"{len(self.batches)}.{number}" for number in range(len(choices))]
        self.choices.update(zip(texts, choices, strict=True))
        items = [NewItem(GenerateRequest(text=text, sampling=Sampling(n=self.choices[text]))) for text in texts]
        self.batches[self.store.ingest.submit(self.keys[account], self.model, items)] = texts
        self.ready.update(texts)

    @rule(name=WORKERS, limit=st.integers(1, 6))
    def claim(self, name, limit):
        claimed = self.store.queue.claim(self.workers[name], limit)
        assert bool(claimed) == bool(self.ready)
        room = limit - sum(item.request.choices for item in claimed)
        assert room >= 0 or len(claimed) == 1
        left = self.ready.difference(s.texts(claimed))
        assert not left or any(self.choices[text] > room for text in left)
        for item in claimed:
            self.ready.remove(item.request.text)
            assert item.alone == (self.crashes[item.request.text] + self.losses[item.request.text] >= 2)
            self.held[item.lease] = (item.request.text, name)
            self.granted.append(item.lease)

    @precondition(lambda self: self.granted)
    @rule(picks=PICKS, succeed=st.booleans())
    def complete(self, picks, succeed):
        leases = self.pick(picks)
        outcome = s.answer(str(picks)) if succeed else Failure(Kind.INVALID_REQUEST, "No.")
        assert self.store.queue.complete(dict.fromkeys(leases, outcome)) == leases & self.held.keys()
        self.results |= dict.fromkeys(self.end(leases), outcome if succeed else Kind.INVALID_REQUEST)

    @precondition(lambda self: self.granted)
    @rule(picks=PICKS)
    def give_back(self, picks):
        self.store.queue.give_back(self.pick(picks))
        self.ready.update(self.end(self.pick(picks)))

    @rule(name=WORKERS, times=st.integers(1, 3))
    def crash(self, name, times):
        for _ in range(times):
            self.store.queue.report_crash(self.held_by(name))
            for text in self.end(self.held_by(name)):
                self.crashes[text] += 1
                if self.crashes[text] == 3:
                    self.results[text] = Kind.ENGINE_DIED
                else:
                    self.ready.add(text)
            self.claim(name, 3)

    @rule(name=WORKERS, restart=st.booleans())
    def lose_worker(self, name, restart):
        lost = self.held_by(name)
        if restart:
            self.losses.update(self.held[lease][0] for lease in lost)
            self.workers[name] = s.new_worker(self.store, name, model=self.model)
        else:
            s.expire(self.store, self.workers[name])
            assert self.store.queue.release_dead_leases() == len(lost)
        assert self.store.workers.heartbeat(self.workers[name], lost).revoked == lost
        self.ready.update(self.end(lost))

    @precondition(lambda self: self.batches)
    @rule(pick=st.integers(0, 7))
    def cancel(self, pick):
        batch, texts = list(self.batches.items())[pick % len(self.batches)]
        self.store.batches.cancel(batch.account, batch.id)
        self.end([lease for lease, (text, _) in self.held.items() if text in texts])
        self.ready.difference_update(texts)
        self.results = dict.fromkeys(texts, Kind.CANCELLED) | self.results

    @invariant()
    def a_batch_has_ended_exactly_when_nothing_is_pending(self):
        for key in self.keys:
            now = {batch.id: batch for batch in self.store.batches.list(key.account, limit=100)}
            for batch, texts in self.batches.items():
                if batch.account == key.account:
                    pending = len(set(texts) - self.results.keys())
                    assert now[batch.id].pending == pending
                    assert (now[batch.id].status == BatchStatus.ENDED) == (pending == 0)

    def teardown(self):
        self.claim("v", 1000)
        assert self.store.queue.complete(dict.fromkeys(self.held, s.answer("last"))) == set(self.held)
        self.results |= dict.fromkeys(self.end(list(self.held)), s.answer("last"))
        used = dict.fromkeys((key.account for key in self.keys), Usage())
        for batch, texts in self.batches.items():
            expected = [self.results[text] for text in texts]
            assert [getattr(outcome, "kind", outcome) for outcome in s.outcomes(self.store, batch)] == expected
            answers = [outcome for outcome in expected if isinstance(outcome, Generation)]
            end = "succeeded" if answers and Kind.CANCELLED not in expected else "failed"
            assert s.events(self.store, batch) == ["queued", end]
            used[batch.account] += sum((answer.usage for answer in answers), Usage())
        for account, usage in used.items():
            assert sum((record.usage for record in self.store.usage.totals(account)), Usage()) == usage


def test_every_item_gets_exactly_one_result_whatever_happens(store):
    runs = count()
    run_state_machine_as_test(
        lambda: QueueHistory(store, f"model {next(runs)}"),
        settings=settings(
            max_examples=20,
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
