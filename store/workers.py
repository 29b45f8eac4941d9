"""Who is serving which model. One row per worker carries the expiry of all its leases."""

import uuid
from collections.abc import Collection

import sqlalchemy as sa

from slackwater.core.models import Device, ModelInfo
from slackwater.store.catalogue import register_model
from slackwater.store.codec import REQUEST_VERSION, decode_controls, decode_snapshot
from slackwater.store.database import Database, Now, upsert
from slackwater.store.queue.items import Queue
from slackwater.store.queue.losses import DEAD_LEASES, DELETE_OBSOLETE
from slackwater.store.tables import IS_LEASED, IS_LIVE, IS_OPEN, PENDING, batches, items, lost_leases, models, workers
from slackwater.store.types import Heartbeat, Lease, Worker

# A heartbeat only reads until this share of the lease is used, so it can run often to hear of cancellations.
_RENEW_AFTER = 0.2

_FORGET_AFTER_S = 3600.0

_LEFT_S = (workers.c.expires_at - Now()).label("left_s")
_WAS_LOST = sa.exists().where(lost_leases.c.worker == sa.bindparam("worker")).label("was_lost")
_FORGET_LOSSES = lost_leases.delete().where(lost_leases.c.worker == sa.bindparam("returned"))
_WORKER_STATE = (
    sa.select(models.c.controls, workers.c.id, workers.c.draining, workers.c.gate_closed, _LEFT_S, _WAS_LOST)
    .select_from(models.outerjoin(workers, workers.c.name == sa.bindparam("name")))
    .where(models.c.name == sa.bindparam("model"))
)
_GONE = sa.select(items.c.worker).where(IS_LEASED, items.c.worker.not_in(sa.select(workers.c.id)))
_LEASED = sa.select(items.c.batch, items.c.position, items.c.token, (Now() - items.c.claimed_at).label("age_s")).where(
    items.c.worker == sa.bindparam("worker")
)


class Workers:
    def __init__(self, database: Database, queue: Queue) -> None:
        self._database = database
        self._queue = queue

    def register(
        self, name: str, model: ModelInfo, url: str, device: Device, lease_s: float, slots: int = 64, role: str = "both"
    ) -> Worker:
        """Announce a worker and its model. A predecessor under the same name loses its leases at once."""
        worker = Worker(uuid.uuid4().hex, name, model.name, url, device, lease_s, slots, role=role)
        with self._database.write() as connection:
            register_model(connection, model)
            _save(connection, worker, take_over=True)
            gone = set(connection.scalars(_GONE))
        self._queue.release_dead_leases(gone)
        return worker

    def heartbeat(self, worker: Worker, held: Collection[Lease] = ()) -> Heartbeat:
        """Renew the worker's leases, and tell it which of `held` it has lost. It is cheap enough for every second.

        `held` is every lease that the worker has not yet completed or given back. This call locks no batch, so it never
        waits behind a write of results on PostgreSQL.
        A worker whose lease ran out is registered again. A change of its gate, or its own draining, is stored at once.
        """
        with self._database.read() as connection:
            names = {"name": worker.name, "model": worker.model, "worker": worker.id}
            stored = connection.execute(_WORKER_STATE, names).one()
        if stored.was_lost:  # It is alive, so its items did not kill it.
            with self._database.write() as connection:
                connection.execute(_FORGET_LOSSES, {"returned": worker.id})
        superseded = stored.id not in (None, worker.id)
        stale = stored.id is None or stored.left_s < worker.lease_s * (1 - _RENEW_AFTER)
        changed = worker.gate_closed != stored.gate_closed or (worker.draining and not stored.draining)
        if not superseded and (stale or changed):
            with self._database.write() as connection:
                superseded = not _save(connection, worker, take_over=False)
        age_s = self._lease_ages(worker)
        unnamed = frozenset(lease for lease in age_s.keys() - held if age_s[lease] > worker.lease_s)
        revoked = frozenset(held).difference(age_s)
        return Heartbeat(revoked, decode_controls(stored.controls), superseded, bool(stored.draining), unnamed)

    def _lease_ages(self, worker: Worker) -> dict[Lease, float]:
        with self._database.read() as connection:
            rows = connection.execute(_LEASED, {"worker": worker.id})
            return {Lease(row.batch, row.position, row.token): row.age_s for row in rows}

    def silent(self) -> set[str]:
        """The ids of the workers that hold items, and have expired or been replaced.

        If there are any, it returns only once the store takes writes: until then, they could not have renewed.
        """
        with self._database.read() as connection:
            if not connection.execute(DEAD_LEASES).all():
                return set()
        with self._database.write() as connection:
            return {row.worker for row in connection.execute(DEAD_LEASES)}

    def fair_share(self, worker: Worker, most: int) -> int:
        """The model's unfinished items divided among its available workers, and at most `most`."""
        available = (workers.c.model == worker.model) & IS_LIVE & ~workers.c.draining & ~workers.c.gate_closed
        with self._database.read() as connection:
            count = connection.execute(sa.select(sa.func.count()).where(available)).scalar_one()
            if count < 2:
                return most
            unheld = (IS_OPEN, batches.c.model == worker.model, batches.c.held_at.is_(None))
            enough = sa.select(PENDING).where(*unheld).limit(most * count)
            pending: int = sum(connection.scalars(enough))
        return min(most, -(-pending // count))

    def drain(self, ids: Collection[str]) -> None:
        """Each of these workers hears of it at its next heartbeat, finishes its sync requests, and leaves."""
        with self._database.write() as connection:
            connection.execute(workers.update().where(workers.c.id.in_(ids)).values(draining=True))

    def deregister(self, worker: Worker) -> None:
        """Leave cleanly: whatever the worker still holds goes back to the queue."""
        self._queue.give_back(self._lease_ages(worker))
        with self._database.write() as connection:
            connection.execute(models.update().where(models.c.name == worker.model).values(worker_left_at=Now()))
            connection.execute(_FORGET_LOSSES, {"returned": worker.id})
            connection.execute(workers.delete().where(workers.c.id == worker.id))

    def forget_under(self, prefix: str) -> None:
        """Delete the workers whose names are `prefix`, a slash and more. The caller knows that they are dead."""
        under = sa.func.substr(workers.c.name, 1, len(prefix) + 1) == f"{prefix}/"
        with self._database.write() as connection:
            dead = set(connection.scalars(workers.delete().where(under).returning(workers.c.id)))
        if dead:
            self._queue.release_dead_leases(dead)

    def known(self) -> list[Worker]:
        """Every registered worker, whether its lease is current or not."""
        with self._database.read() as connection:
            rows = connection.execute(sa.select(workers, _LEFT_S).order_by(workers.c.name))
            return [
                Worker(
                    id=row.id,
                    name=row.name,
                    model=row.model,
                    url=row.url,
                    device=Device(row.device_kind, row.device_uuid),
                    lease_s=row.lease_s,
                    slots=row.slots,
                    draining=row.draining,
                    gate_closed=row.gate_closed,
                    live=row.left_s > 0,
                    snapshot=decode_snapshot(row.snapshot),
                    role=row.role,
                )
                for row in rows
            ]

    def live(self) -> list[Worker]:
        return [worker for worker in self.known() if worker.live]

    def delete_stale(self) -> None:
        with self._database.write() as connection:
            connection.execute(workers.delete().where(workers.c.expires_at < Now() - _FORGET_AFTER_S))
        with self._database.write() as connection:
            connection.execute(DELETE_OBSOLETE)


def _save(connection: sa.Connection, worker: Worker, *, take_over: bool) -> bool:
    values = {
        "id": worker.id,
        "model": worker.model,
        "url": worker.url,
        "device_kind": worker.device.kind,
        "device_uuid": worker.device.uuid,
        "lease_s": worker.lease_s,
        "expires_at": Now() + worker.lease_s,
        "slots": worker.slots,
        "role": worker.role,
        "gate_closed": worker.gate_closed,
        "gate_closed_at": Now() if worker.gate_closed else None,
        "request_version": REQUEST_VERSION,
    }
    if take_over or worker.draining:  # A renewal must not undo an operator's `drain`.
        values["draining"] = worker.draining
    if take_over:
        values["snapshot"] = None
    still_closed = {"gate_closed_at": sa.func.coalesce(workers.c.gate_closed_at, Now())} if worker.gate_closed else {}
    statement = (
        upsert(connection, workers)
        .values(name=worker.name, **values)
        .on_conflict_do_update(
            index_elements=["name"], set_=values | still_closed, where=None if take_over else workers.c.id == worker.id
        )
    )
    return connection.scalar(statement.returning(workers.c.id)) is not None
