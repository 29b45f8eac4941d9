"""The data of the dashboard's overview page: the current state, the last day's history, and the workers."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from slackwater.app.admin.batches import BatchSummary, summaries
from slackwater.app.admin.diagnosis import BATCH_CAUSES, Alert, Tone, describe_replica, find_alerts
from slackwater.app.admin.support import Id, Text, admin_spec, audited_response, store_of
from slackwater.app.http_io import Caller, json_response
from slackwater.core.activity import Activity, Snapshot
from slackwater.core.errors import Kind, RequestError
from slackwater.core.holds import Hold
from slackwater.store.reporting.history import MEASURES, SLOT_S, Percentiles

router = APIRouter()

_SHOWN_BATCHES = 5
_POINTS = 90


class ReplicaState(Struct):
    id: str
    name: str
    model: str
    url: str
    slots: int
    leased_items: int
    live: bool
    draining: bool
    gate_closed: bool
    tone: Tone
    sentence: str
    snapshot: Snapshot | None
    role: str
    """`both`, `prefill` or `decode`."""


class QueueState(Struct):
    model: str
    paused: bool
    backlog: int
    hold: Hold | None = None
    """What holds the whole queue, if it has work."""


class Overview(Struct):
    now: float
    queues: list[QueueState]
    replicas: list[ReplicaState]
    batches: list[BatchSummary]
    """The newest open batches, followed by the newest ended ones."""
    concerns: list[Alert]
    unused: bool
    """True until this installation has had its first request."""
    admin_key_file: str | None


class DeviceTime(Struct):
    """How a device's time was shared. If the device reports no utilization, the last three fields are null."""

    at: int
    sync: float
    queued: float
    others: float | None
    idle: float | None
    utilization: float | None
    """NVML's utilization, or on a CPU the operating system's."""


class Latency(Struct):
    model: str
    measure: str
    alone: Percentiles | None
    beside_queue: Percentiles | None


class History(Struct):
    devices: list[str]
    device: str | None
    start: int
    step_s: int
    steps: int
    points: list[DeviceTime]
    """A step in which no worker reported is left out."""
    whole: DeviceTime | None
    reported_s: float | None
    """The time that the device's reports cover. `queued_s`, `queued_tokens` and `items` are totals over that time."""
    queued_s: float | None
    queued_tokens: int | None
    items: int | None
    latency: list[Latency]


@router.get("/overview", openapi_extra=admin_spec(Overview))
def get_overview(request: Request) -> Response:
    store, settings = store_of(request), Caller.of(request).gateway.settings
    workers, models, leased = store.workers.known(), store.catalogue.models(), store.overview.leased()
    backlogs = {model: backlog.items for model, backlog in store.overview.backlogs().items()}
    now, held_work = store.history.now(), store.outlook.holds_by_model()
    holds = {each.model: each.hold for each in held_work if each.hold.cause not in BATCH_CAUSES}
    controls, replicas = {model.name: model.controls for model in models}, []
    for each in workers:
        held = leased.get(each.id, 0)
        status = describe_replica(each, controls[each.model], backlogs.get(each.model, 0), held, now)
        details = each.live, each.draining, each.gate_closed, *status, each.snapshot, each.role
        replicas.append(ReplicaState(each.id, each.name, each.model, each.url, each.slots, held, *details))
    newest = store.inspection.search(_SHOWN_BATCHES, status="open") + store.inspection.search(_SHOWN_BATCHES)
    key_file = settings.data_dir / "admin.key"
    state = Overview(
        now=now,
        queues=[
            QueueState(model.name, model.controls.paused, backlogs.get(model.name, 0), holds.get(model.name))
            for model in models
        ],
        replicas=replicas,
        batches=summaries(store, list({batch.id: batch for batch in newest}.values())[:_SHOWN_BATCHES]),
        concerns=list(find_alerts(store, settings, workers, held_work)),
        unused=store.overview.is_unused(),
        admin_key_file=str(key_file) if settings.admin_key is None and key_file.exists() else None,
    )
    return json_response(state)


@router.get("/history", openapi_extra=admin_spec(History))
def get_history(request: Request, minutes: Annotated[int, Query(ge=15, le=1440)] = 60, device: Text = "") -> Response:
    """How one device (by default the first) was used over time, and every model's sync latency."""
    history = store_of(request).history
    now, step_s = history.now(), SLOT_S * -(-minutes * 60 // (SLOT_S * _POINTS))
    start, devices = (int(now) // step_s + 1 - _POINTS) * step_s, history.devices(now)
    chosen = device or next(iter(devices), None)
    steps = history.of_device(chosen, start, step_s) if chosen else {}
    whole = Activity(*map(sum, zip(*steps.values(), strict=True))) if steps else None
    latencies = history.latency(now - 60 * minutes)
    body = History(
        devices=devices,
        device=chosen,
        start=start,
        step_s=step_s,
        steps=_POINTS,
        points=[_shares(at, activity) for at, activity in steps.items()],
        whole=_shares(start, whole) if whole else None,
        reported_s=whole.seconds if whole else None,
        queued_s=whole.queued_s if whole else None,
        queued_tokens=round(whole.queued_tokens) if whole else None,
        items=round(whole.items) if whole else None,
        latency=[
            Latency(model, measure, latencies.get((model, measure, False)), latencies.get((model, measure, True)))
            for model in sorted({model for model, _, _ in latencies})
            for measure in MEASURES
        ],
    )
    return json_response(body)


@router.post("/workers/{worker_id}/drain", openapi_extra=admin_spec(None))
async def drain_worker(worker_id: Id, request: Request) -> Response:
    """The worker gives its items back, finishes its live requests, and exits. `/admin/overview` lists the workers."""
    workers = store_of(request).workers
    if not (found := [worker for worker in await asyncio.to_thread(workers.live) if worker.id == worker_id]):
        raise RequestError(Kind.NOT_FOUND, "No live worker has this id; it may have left or restarted.")
    await asyncio.to_thread(workers.drain, [worker_id])
    worker = f"the worker {found[0].name}"
    action = f"Left {worker} to drain, as it already was" if found[0].draining else f"Told {worker} to drain"
    return await audited_response(request, action, None)


def _shares(at: int, activity: Activity) -> DeviceTime:
    """Busy times overlap when engines share a CPU or run beside another program. Slackwater's is counted first."""
    seconds = max(activity.seconds, activity.sync_s + activity.queued_s)
    sync, queued = activity.sync_s / seconds, activity.queued_s / seconds
    if not activity.probed_s:
        return DeviceTime(at, sync, queued, None, None, None)
    rest, utilization = max(1 - sync - queued, 0.0), activity.utilized_s / activity.probed_s
    # The gate does not count the gateway, the database or another Slackwater as other programs, yet they use time.
    others = min(max(activity.others_s / activity.probed_s, utilization - sync - queued), rest)
    return DeviceTime(at, sync, queued, others, rest - others, utilization)
