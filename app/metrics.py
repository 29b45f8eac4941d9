"""Prometheus metrics. Each gateway measures its sync traffic; the rest is read from the store, for the whole fleet."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from slackwater.core.activity import TransferOutcome, Transfers
from slackwater.core.holds import Cause
from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.store import Store, StoreUnavailable
from slackwater.store.reporting.overview import Backlog
from slackwater.store.types import DeliveryState, Worker

_SECONDS = (0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)

Sample = tuple[Sequence[str], float]


class Metrics:
    def __init__(self, store: Store) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_StoreCollector(store))

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"slackwater_sync_{name}_seconds", text, ["model"], registry=registry, buckets=_SECONDS)

        self._first_token = seconds("first_token", "Time to the first token of a streamed answer.")
        self._per_token = seconds("per_token", "A streamed answer's mean time per token after the first.")
        self._duration = seconds("duration", "Time to the end of an answer, streamed or not.")
        self._requests = Counter(
            "slackwater_sync_requests", "Sync requests, by how they ended.", ["model", "outcome"], registry=registry
        )

    def count(self, model: str, outcome: str) -> None:
        self._requests.labels(model, outcome).inc()

    def time(self, model: str, began: float, first_token_at: float | None, later_tokens: float) -> None:
        now = time.monotonic()
        self._duration.labels(model).observe(now - began)
        if first_token_at is not None:
            self._first_token.labels(model).observe(first_token_at - began)
            if later_tokens > 0:
                self._per_token.labels(model).observe((now - first_token_at) / later_tokens)

    def render(self) -> bytes:
        """This reads the store, so call it in a thread."""
        return generate_latest(self._registry)


@dataclass(frozen=True, eq=False)
class _StoreCollector:
    store: Store

    def collect(self) -> list[Metric]:
        try:
            families = list(self._read())
        except StoreUnavailable:
            families = []  # Absent, not zero: an autoscaler must not take an outage for an empty queue.
        return [*families, _gauge("store_up", "1 if the store answered this scrape.", [], [((), bool(families))])]

    def _read(self) -> Iterator[Metric]:
        figures, models, live = self.store.overview.metrics(), self.store.catalogue.models(), self.store.workers.live()
        backlogs = {model.name: figures.backlogs.get(model.name, Backlog(0, 0.0)) for model in models}
        for name, text, values in (
            ("backlog_items", "Items without a result. Scale on this.", (each.items for each in backlogs.values())),
            ("backlog_age_seconds", "The age of the oldest open batch.", (each.oldest_s for each in backlogs.values())),
            ("queue_paused", "1 if an operator has paused the queue.", (model.controls.paused for model in models)),
            (
                "workers",
                "Live workers.",
                (sum(each.model == model and not each.draining for each in live) for model in backlogs),
            ),
        ):
            yield _gauge(name, text, ["model"], zip(zip(backlogs), values, strict=True))

        yield from self._hold_metrics(backlogs)
        yield from self._budget_metrics()

        replicas = [(worker.model, worker.name) for worker in live]
        for name, text, values in (
            ("gate_closed", "1 while other programs have the device.", (worker.gate_closed for worker in live)),
            ("leased_items", "Items that the worker holds.", (figures.leased.get(worker.id, 0) for worker in live)),
        ):
            yield _gauge(name, text, ["model", "worker"], zip(replicas, values, strict=True))
        yield from _layout_metrics(live)

        used = {(model, tier.value): Usage() for model in backlogs for tier in Tier} | figures.usage
        for name, text in (
            ("prompt_tokens", "Prompt tokens, cached ones included."),
            ("cached_tokens", "Prompt tokens that were read from the prefix cache."),
            ("completion_tokens", "Generated tokens."),
        ):
            yield _counter(name, text, ["model", "tier"], ((key, getattr(usage, name)) for key, usage in used.items()))

        states = [([state.value], figures.deliveries.get(state, 0)) for state in DeliveryState]
        yield _gauge("deliveries", "Webhook deliveries of the batches that are kept.", ["state"], states)
        for name, text, value in (
            ("delivery_overdue_seconds", "How long the most overdue delivery has been due.", figures.overdue_s),
            ("task_loops", "Tasks processes that are making progress.", figures.task_loops),
            ("store_free_bytes", "Room for the SQLite database.", figures.free_bytes),
        ):
            yield _gauge(name, text, [], [] if value is None else [((), value)])

    def _hold_metrics(self, models: Iterable[str]) -> Iterator[Metric]:
        held = {(each.model, each.hold.cause): each for each in self.store.outlook.holds_by_model()}
        now, labels = self.store.history.now(), ["model", "cause"]
        every = [(model, cause) for model in models for cause in get_args(Cause)]
        items = ((key, held[key].items if key in held else 0) for key in every)
        yield _gauge("held_items", "Items of the batches that are not moving, by cause.", labels, items)
        ages = ((key, max(now - held[key].hold.since, 0) if key in held else 0) for key in every)
        yield _gauge("held_seconds", "For how long the cause has held a batch.", labels, ages)

    def _budget_metrics(self) -> Iterator[Metric]:
        budgeted = [each for each in self.store.accounts.all() if each.monthly_budget is not None]
        budgets = (([each.name], each.monthly_budget or 0) for each in budgeted)
        yield _gauge("monthly_budget_dollars", "An account's monthly budget.", ["account"], budgets)
        spent = (([each.name], each.spent_this_month) for each in budgeted)
        yield _gauge("month_spent_dollars", "What an account that has a budget has spent of it.", ["account"], spent)


def _layout_metrics(live: Sequence[Worker]) -> Iterator[Metric]:
    """A worker's transfers are counted from its start, and Prometheus takes a restart as a reset of the counter."""
    labels = ["model", "worker"]
    roles = (((each.model, each.name, each.role), 1) for each in live)
    yield _gauge("worker_role", "1 for the worker's role: both, prefill or decode.", [*labels, "role"], roles)
    ranks = (((each.model, each.name), len(each.snapshot.ranks) or 1) for each in live if each.snapshot)
    yield _gauge("ranks", "How many ranks share the replica's model.", labels, ranks)

    decoders = {
        (each.model, each.name): (each.snapshot and each.snapshot.transfers) or Transfers()
        for each in live
        if each.role == "decode"
    }
    outcomes = (
        ((*key, outcome), transfers.outcomes.get(outcome, 0))
        for key, transfers in decoders.items()
        for outcome in get_args(TransferOutcome)
    )
    yield _counter("kv_transfers", "Transfers from prefill replicas, by outcome.", [*labels, "outcome"], outcomes)
    sizes = (
        ((*key, transport), size)
        for key, transfers in decoders.items()
        for transport, size in (("http", transfers.bytes - transfers.nixl_bytes), ("nixl", transfers.nixl_bytes))
    )
    yield _counter("kv_transfer_bytes", "Bytes of KV blocks that have arrived.", [*labels, "transport"], sizes)
    for name, text in (("tokens", "Tokens whose KV has arrived."), ("seconds", "Time spent waiting for transfers.")):
        yield _counter(
            f"kv_transfer_{name}", text, labels, ((key, getattr(each, name)) for key, each in decoders.items())
        )


def _counter(name: str, text: str, labels: Sequence[str], samples: Iterable[Sample]) -> Metric:
    family = CounterMetricFamily(f"slackwater_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


def _gauge(name: str, text: str, labels: Sequence[str], samples: Iterable[Sample]) -> Metric:
    family = GaugeMetricFamily(f"slackwater_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family
