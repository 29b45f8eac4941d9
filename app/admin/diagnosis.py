"""Status messages for operators: what each replica is doing, and alerts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from slackwater.core.activity import Snapshot
from slackwater.core.models import Controls
from slackwater.core.settings import Settings
from slackwater.protocol.common.limits import MB
from slackwater.store import Store
from slackwater.store.types import Worker

Tone = Literal["working", "idle", "held", "broken"]

_LOW_DISK_BYTES = 2000 * MB
_SATURATED_SYNC_SHARE = 0.9


class Alert(Struct):
    urgent: bool
    message: str
    page: Literal["workers", "webhooks", "keys", "batches"]
    """The dashboard page on which to fix it."""


def describe_replica(worker: Worker, controls: Controls, backlog: int, leased: int) -> tuple[Tone, str]:
    snapshot = worker.snapshot or Snapshot("the device")
    live = f" beside {_count_of(snapshot.sync_requests, 'live request')}" if snapshot.sync_requests else ""
    if not worker.live:
        return "broken", "Silent: its lease ran out, so its items go to other replicas"
    if snapshot.unreachable:
        return "broken", "Waiting: its attached server does not answer"
    if snapshot.stuck:
        return "broken", "Stalled: the engine has work and is making no progress"
    if worker.draining:
        unfinished = _count_of(snapshot.sync_requests + snapshot.flex_requests, "request")
        return "held", f"Draining: finishing {unfinished}, then leaving"
    if controls.paused:
        return "held", "Paused by an operator: live requests are still served"
    if worker.gate_closed:
        # The gate can have closed since the last report, and stays closed for a moment after the load has gone.
        uses = f"uses {snapshot.others:.0%} of" if (snapshot.others or 0) > controls.gate_open else "has been using"
        return "held", f"Holding: another process {uses} {snapshot.device_label}"
    if not (leased or snapshot.flex_requests):
        if snapshot.sync_requests:
            return "idle", f"Serving {_count_of(snapshot.sync_requests, 'live request')}, with no queued work in hand"
        return "idle", "Idle: no item is free to claim just now" if backlog else "Idle: the queue is empty"
    if snapshot.sync_share > _SATURATED_SYNC_SHARE:
        return "held", f"Yielding: live traffic takes {min(snapshot.sync_share, 1):.0%} of {snapshot.device_label}"
    work = [
        _count_of(number, noun)
        for number, noun in ((leased, "queued item"), (snapshot.flex_requests, "flex call"))
        if number
    ]
    capped = ", at the operator's cap" if controls.max_queued is not None and leased >= controls.max_queued else ""
    return "working", f"Running {' and '.join(work)}{live}{capped}"


def find_alerts(
    store: Store, settings: Settings, workers: Sequence[Worker], backlogs: Mapping[str, int]
) -> Iterator[Alert]:
    for worker in workers:
        if not worker.live or (worker.snapshot and worker.snapshot.stuck):
            yield Alert(True, f"The worker {worker.name} has {'stalled' if worker.live else 'gone silent'}.", "workers")
        elif worker.snapshot and worker.snapshot.unreachable:
            yield Alert(True, f"The server that {worker.name} is attached to does not answer.", "workers")
    yield from _role_alerts([worker for worker in workers if worker.live and not worker.draining])
    for model, items in backlogs.items():
        if not any(worker.model == model and worker.live and not worker.draining for worker in workers):
            yield Alert(True, f"No worker serves {model}, which has {_count_of(items, 'item')} queued.", "workers")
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
        yield Alert(False, f"{_count_of(retrying, 'webhook')} failed, and will be tried again.", "webhooks")
    if given_up:
        yield Alert(False, f"{_count_of(given_up, 'recent webhook')} could not be delivered at all.", "webhooks")
    for key in store.accounts.spent_keys():
        yield Alert(False, f"The key {key.name or key.id} of {key.account} has spent its token budget.", "keys")


def _role_alerts(serving: Sequence[Worker]) -> Iterator[Alert]:
    for model in sorted({worker.model for worker in serving}):
        roles = {worker.role for worker in serving if worker.model == model}
        if "decode" in roles and "prefill" not in roles:
            yield Alert(False, f"{model} has no prefill replica, so long prompts slow its streams.", "workers")
        elif "prefill" in roles and "decode" not in roles:
            yield Alert(False, f"{model} has a prefill replica, but no decode replica to use it.", "workers")


def _count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
