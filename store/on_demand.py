"""On-demand models: which were added or removed at run time, which are called, and what each loader's devices hold."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from slackwater.core.models import Controls
from slackwater.core.on_demand import OnDemandDevice
from slackwater.core.requests import Tier
from slackwater.store.codec import decode_controls
from slackwater.store.database import Database, Now, advisory_lock, upsert
from slackwater.store.tables import HAS_OPEN_BATCH, models, on_demand_devices, on_demand_models

_FORGET_AFTER_S = 3600.0
_IS_UP = on_demand_devices.c.expires_at > Now()


class Listing(NamedTuple):
    """What an operator has done with a model's name at run time."""

    added_at: float | None = None
    removed: bool = False


class Demand(NamedTuple):
    """What a loader needs to know about a model of the catalogue."""

    controls: Controls
    has_batches: bool
    sync_called_at: float | None
    """When a gateway last had a sync request for the model, and no worker to send it to."""
    flex_called_at: float | None
    read_at: float


class OnDemand:
    def __init__(self, database: Database) -> None:
        self._database = database

    def has_tables(self) -> bool:
        with self._database.read() as connection:
            return sa.inspect(connection).has_table(on_demand_devices.name)

    def listings(self) -> dict[str, Listing]:
        query = sa.select(on_demand_models.c.name, on_demand_models.c.added_at, on_demand_models.c.removed)
        with self._database.read() as connection:
            return {name: Listing(*rest) for name, *rest in connection.execute(query)}

    def add(self, model: str) -> None:
        """Ask every loader to offer the model. The first that finds it can run puts it in the catalogue."""
        self._set(model, added_at=Now(), removed=False)

    def remove(self, model: str) -> None:
        """The model takes no new requests. It stays in the catalogue until its last batch has ended."""
        self._set(model, removed=True)

    def set_listing(self, model: str, listing: Listing) -> None:
        self._set(model, **listing._asdict())

    def note_call(self, model: str, tier: Tier) -> None:
        self._set(model, **{"flex_called_at" if tier is Tier.FLEX else "sync_called_at": Now()})

    def _set(self, model: str, **values: object) -> None:
        with self._database.write() as connection:
            insert = upsert(connection, on_demand_models).values(name=model, **values)
            connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values))

    def demand(self, names: Collection[str]) -> dict[str, Demand]:
        called = on_demand_models.c.sync_called_at, on_demand_models.c.flex_called_at
        query = (
            sa.select(models.c.name, models.c.controls, HAS_OPEN_BATCH, *called, Now())
            .select_from(models.outerjoin(on_demand_models, on_demand_models.c.name == models.c.name))
            .where(models.c.name.in_(names))
        )
        with self._database.read() as connection:
            rows = connection.execute(query)
            return {row.name: Demand(decode_controls(row.controls), *row[2:]) for row in rows}

    def devices(self) -> list[OnDemandDevice]:
        """The devices whose loaders are up."""
        with self._database.read() as connection:
            return live_devices(connection)

    def publish(self, device: OnDemandDevice, lease_s: float, *, exclusive: bool = False) -> bool:
        """Store the device's state for `lease_s`. With `exclusive`, only if no other device has the same holder."""
        values = {"state": msgspec.json.encode(device), "expires_at": Now() + lease_s}
        with self._database.write() as connection:
            if exclusive:
                advisory_lock(connection, "on-demand devices")
                if any(each.name != device.name and each.holder == device.holder for each in live_devices(connection)):
                    return False
            insert = upsert(connection, on_demand_devices).values(name=device.name, **values)
            connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values))
        return True

    def withdraw(self, name: str) -> None:
        """Forget the device, and any whose loader died long ago."""
        stale = on_demand_devices.c.expires_at < Now() - _FORGET_AFTER_S
        with self._database.write() as connection:
            connection.execute(on_demand_devices.delete().where((on_demand_devices.c.name == name) | stale))

    def drain(self, names: Collection[str]) -> None:
        """Each of these devices unloads its model, and loads no other until its command is started again."""
        with self._database.write() as connection:
            connection.execute(
                on_demand_devices.update().where(on_demand_devices.c.name.in_(names)), {"draining": True}
            )

    def draining(self) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(sa.select(on_demand_devices.c.name).where(on_demand_devices.c.draining)))


def live_devices(connection: sa.Connection) -> list[OnDemandDevice]:
    states = connection.scalars(sa.select(on_demand_devices.c.state).where(_IS_UP).order_by(on_demand_devices.c.name))
    return [msgspec.json.decode(state, type=OnDemandDevice) for state in states]
