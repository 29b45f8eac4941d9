"""The models that can be asked for, whether or not a worker is up, with their aliases, controls and prices."""

from collections.abc import Callable, Collection, Mapping

import sqlalchemy as sa

from slackwater.core.errors import Kind, RequestError, StartupError
from slackwater.core.models import Controls, ModelInfo, Prices
from slackwater.store.codec import (
    decode_capabilities,
    decode_controls,
    decode_prices,
    encode_capabilities,
    encode_controls,
    encode_prices,
)
from slackwater.store.database import Database, Now, advisory_lock, upsert
from slackwater.store.tables import HAS_OPEN_BATCH, aliases, models, on_demand_models
from slackwater.store.types import Model

_REMOVED = sa.exists().where(on_demand_models.c.name == models.c.name, on_demand_models.c.removed)
_MODELS = sa.select(models, _REMOVED.label("removed")).where(~_REMOVED | HAS_OPEN_BATCH).order_by(models.c.name)


class Catalogue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def register(self, model: ModelInfo) -> None:
        """Add the model, or update its context length and capabilities. Its controls and aliases stay."""
        with self._database.write() as connection:
            register_model(connection, model)

    def set_aliases(
        self, targets: Mapping[str, str], *, of: Collection[str] | None = None, pooling: Mapping[str, str] | None = None
    ) -> None:
        """Replace every alias, or only those `of` these models. `targets` maps each to a registered model's name."""
        with self._database.write() as connection:
            advisory_lock(connection, "aliases")
            known = set(connection.scalars(sa.select(models.c.name)))
            replaced = sa.true() if of is None else aliases.c.model.in_(of) | aliases.c.name.in_(targets)
            connection.execute(aliases.delete().where(replaced))
            for name, model in targets.items():
                if model not in known:
                    raise StartupError(f"The alias {name} points to {model}, which is not a served model.")
                connection.execute(aliases.insert().values(name=name, model=model, pooling=(pooling or {}).get(name)))

    def models(self) -> list[Model]:
        with self._database.read() as connection:
            names = connection.execute(sa.select(aliases).order_by(aliases.c.name)).all()
            rows = connection.execute(_MODELS).all()
        return [
            Model(
                name=row.name,
                context_length=row.context_length,
                aliases=tuple(alias.name for alias in names if alias.model == row.name),
                controls=decode_controls(row.controls),
                created_at=row.created_at,
                prices=decode_prices(row.prices),
                capabilities=decode_capabilities(row.abilities),
                alias_pooling={
                    alias.name: alias.pooling for alias in names if alias.model == row.name and alias.pooling
                },
                removed=row.removed,
            )
            for row in rows
        ]

    def controls(self, model: str) -> Controls:
        with self._database.read() as connection:
            stored = connection.scalar(sa.select(models.c.controls).where(models.c.name == model))
        if stored is None:
            raise _unknown(model)
        return decode_controls(stored)

    def set_controls(self, model: str, controls: Controls) -> None:
        self.change_controls(model, lambda _: controls)

    def change_controls(self, model: str, change: Callable[[Controls], Controls]) -> Controls:
        """Apply `change` under a row lock, so that no concurrent change is lost. Workers get it by heartbeat."""
        with self._database.write() as connection:
            row = sa.select(models.c.controls).where(models.c.name == model).with_for_update(key_share=True)
            if (stored := connection.scalar(row)) is None:
                raise _unknown(model)
            changed = change(before := decode_controls(stored))
            update = models.update().where(models.c.name == model).values(controls=encode_controls(changed))
            connection.execute(update.values(paused_at=Now()) if changed.paused and not before.paused else update)
        return changed

    def set_prices(self, model: str, prices: Prices | None) -> None:
        self.change_prices(model, lambda _: prices)

    def change_prices(
        self, model: str, change: Callable[[Prices | None], Prices | None]
    ) -> tuple[Prices | None, Prices | None]:
        """Apply `change` under a row lock, and return the prices before and after. Earlier usage keeps its cost."""
        with self._database.write() as connection:
            row = sa.select(models.c.prices).where(models.c.name == model).with_for_update(key_share=True)
            if (found := connection.execute(row).first()) is None:
                raise _unknown(model)
            after = change(before := decode_prices(found.prices))
            connection.execute(models.update().where(models.c.name == model), {"prices": encode_prices(after)})
        return before, after


def by_name(served: Collection[Model]) -> dict[str, Model]:
    """The models by name, by alias, and by the name of each LoRA adapter that is not also one of those."""
    named = {model.name: model for model in served} | {alias: model for model in served for alias in model.aliases}
    return named | {name: model for model in served for name in model.capabilities.adapters if name not in named}


def register_model(connection: sa.Connection, model: ModelInfo) -> None:
    # Controls start empty, so a model that no operator has tuned follows the defaults of each release.
    columns = {"context_length": model.context_length, "abilities": encode_capabilities(model.capabilities)}
    connection.execute(
        upsert(connection, models)
        .values(name=model.name, controls=b"{}", created_at=Now(), **columns)
        .on_conflict_do_update(index_elements=["name"], set_=columns)
    )


def _unknown(model: str) -> RequestError:
    return RequestError(Kind.UNKNOWN_MODEL, f"No model is named {model}; list the models to see their names.", "model")
