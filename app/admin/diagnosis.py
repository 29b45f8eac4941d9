"""Status messages for operators: what each replica is doing, and alerts."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct, field

from slackwater.app.admin.support import count_of
from slackwater.core.activity import SATURATED_SYNC_SHARE, Snapshot
from slackwater.core.holds import Hold
from slackwater.core.models import Controls
from slackwater.core.settings import Settings
from slackwater.protocol.common.limits import MB
from slackwater.store import Store
from slackwater.store.accounts.budgets import WARNING_PERCENT
from slackwater.store.reporting.holds import HeldWork
from slackwater.store.types import Worker

Tone = Literal["working", "idle", "held", "broken"]

_LOW_DISK_BYTES = 2000 * MB
BATCH_CAUSES = ("not_due", "over_budget", "behind")
"""The causes that hold single batches. The others hold all of a model's queue."""


class Alert(Struct):
    urgent: bool
    message: str
    page: Literal["workers", "webhooks", "keys", "batches"]
    """The dashboard page on which to fix it."""
    query: dict[str, str] = field(default_factory=dict)
    """What that page is to show, as the parameters of its URL."""
    model: str | None = None
    hold: Hold | None = None
    """Set, with `model`, if the alert is about held work."""


def describe_replica(worker: Worker, controls: Controls, backlog: int, leased: int, now: float) -> tuple[Tone, str]:
    snapshot = worker.snapshot or Snapshot("the device")
    live = f" beside {count_of(snapshot.sync_requests, 'live request')}" if snapshot.sync_requests else ""
    if not worker.live:
        return "broken", "Silent: its lease ran out, so its items go to other replicas"
    if snapshot.unreachable:
        return "broken", "Waiting: its attached server does not answer"
    if snapshot.stuck:
        return "broken", "Stalled: the engine has work and is making no progress"
    if worker.draining:
        unfinished = count_of(snapshot.sync_requests + snapshot.flex_requests, "request")
        return "held", f"Draining: finishing {unfinished}, then leaving"
    if controls.paused:
        return "held", "Paused by an operator: live requests are still served"
    if not controls.allows_queued_work(now):
        return "held", "Holding: outside the model's hours for queued work"
    if worker.gate_closed:
        # The gate can have closed since the last report, and stays closed for a moment after the load has gone.
        uses = f"uses {snapshot.others:.0%} of" if (snapshot.others or 0) > controls.gate_open else "has been using"
        return "held", f"Holding: another process {uses} {snapshot.device_label}"
    if not (leased or snapshot.flex_requests):
        if snapshot.sync_requests:
            return "idle", f"Serving {count_of(snapshot.sync_requests, 'live request')}, with no queued work in hand"
        return "idle", "Idle: no item is free to claim just now" if backlog else "Idle: the queue is empty"
    if snapshot.sync_share > SATURATED_SYNC_SHARE:
        return "held", f"Yielding: live traffic takes {min(snapshot.sync_share, 1):.0%} of {snapshot.device_label}"
    work = [
        count_of(number, noun)
        for number, noun in ((leased, "queued item"), (snapshot.flex_requests, "flex call"))
        if number
    ]
    capped = ", at the operator's cap" if controls.max_queued is not None and leased >= controls.max_queued else ""
    return "working", f"Running {' and '.join(work)}{live}{capped}"


def find_alerts(
    store: Store, settings: Settings, workers: Sequence[Worker], held: Sequence[HeldWork]
) -> Iterator[Alert]:
    for worker in workers:
        if not worker.live or (worker.snapshot and worker.snapshot.stuck):
            yield Alert(True, f"The worker {worker.name} has {'stalled' if worker.live else 'gone silent'}.", "workers")
        elif worker.snapshot and worker.snapshot.unreachable:
            yield Alert(True, f"The server that {worker.name} is attached to does not answer.", "workers")
    yield from _role_alerts([worker for worker in workers if worker.live and not worker.draining])
    # Work that is behind other work needs nobody, since the queue is moving.
    yield from (_hold_alert(each, workers) for each in held if each.hold.cause != "behind")
    if not store.overview.task_loops():
        yield Alert(True, "No tasks process is running, so no webhook is sent. Start `slackwater tasks`.", "webhooks")
    if (
        free_bytes := store.database.free_bytes()
    ) is not None and free_bytes < _LOW_DISK_BYTES + settings.min_free_mb * MB:
        full = free_bytes < settings.min_free_mb * MB
        effect = "so submits are refused" if full else f"and submits stop at {settings.min_free_mb:,} MB"
        yield Alert(full, f"The database has {free_bytes // MB:,} MB of disk left, {effect}.", "batches")
    retrying, given_up = store.delivery_log.failure_counts()
    if retrying:
        yield Alert(False, f"{count_of(retrying, 'webhook')} failed, and will be tried again.", "webhooks")
    if given_up:
        yield Alert(False, f"{count_of(given_up, 'recent webhook')} could not be delivered at all.", "webhooks")
    yield from _budget_alerts(store)


def _hold_alert(held: HeldWork, workers: Sequence[Worker]) -> Alert:
    model, hold, items = held.model, held.hold, count_of(held.items, "item")
    work = f"{items} for {model} {'is' if held.items == 1 else 'are'}"
    if hold.cause == "over_budget":
        return Alert(False, f"{work} held by a spent budget.", "keys", {}, model, hold)
    if hold.cause == "no_worker" and not any(
        each.model == model and each.live and not each.draining for each in workers
    ):
        message = f"No worker serves {model}, which has {items} queued."
    elif hold.cause == "not_due" and hold.until:
        message = f"{work} not yet due."
    else:
        message = f"{work} held. {hold.message}"
    return Alert(hold.cause == "no_worker", message, "batches", {"status": "open", "model": model}, model, hold)


def _budget_alerts(store: Store) -> Iterator[Alert]:
    for key in store.accounts.spent_keys():
        message = f"The key {key.name or key.id} of {key.account} has spent its token budget."
        yield Alert(False, message, "keys", {"budget": key.id})
    for account in store.accounts.all():
        spent, budget = account.spent_this_month, account.monthly_budget
        if budget is not None and round(100 * spent - WARNING_PERCENT * budget, 9) >= 0:
            share = "all" if spent >= budget else f"{int(round(100 * spent / budget, 6))}%"
            dollars = f"{budget:,.2f}" if budget >= 1 else f"{budget:.9f}".rstrip("0").ljust(4, "0")
            message = f"The account {account.name} has spent {share} of its monthly budget of ${dollars}."
            yield Alert(spent >= budget, message, "keys", {"account": account.name})


def _role_alerts(serving: Sequence[Worker]) -> Iterator[Alert]:
    for model in sorted({worker.model for worker in serving}):
        roles = {worker.role for worker in serving if worker.model == model}
        if "decode" in roles and "prefill" not in roles:
            yield Alert(False, f"{model} has no prefill replica, so long prompts slow its streams.", "workers")
        elif "prefill" in roles and "decode" not in roles:
            yield Alert(False, f"{model} has a prefill replica, but no decode replica to use it.", "workers")
