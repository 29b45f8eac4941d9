"""The gateway's cache of the models and of the workers that serve them."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from slackwater.core.errors import Kind, RequestError
from slackwater.core.on_demand import OnDemandDevice
from slackwater.protocol.common.field_errors import printable
from slackwater.store import Store, StoreUnavailable
from slackwater.store.catalogue import by_name
from slackwater.store.types import Key, Model, Worker

_NAMES_IN_ERROR = 5


class Directory:
    """While the store is down, the cache keeps what it last read, so that sync requests go on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading = asyncio.Lock()
        self._read_at = -1.0
        self.models: dict[str, Model] = {}
        """By name, by alias and by LoRA adapter."""
        self.workers: list[Worker] = []
        self.devices: list[OnDemandDevice] = []

    async def refresh(self, max_age_s: float = 0.0) -> None:
        """Concurrent callers share one read of the store, if it began at most `max_age_s` before the call."""
        asked_at = time.monotonic() - max_age_s
        async with self._reading:
            if self._read_at > asked_at:
                return
            self._read_at = time.monotonic()
            with suppress(StoreUnavailable):
                models, self.workers, self.devices = await asyncio.to_thread(self._read)
                self.models = by_name(models)

    def _read(self) -> tuple[list[Model], list[Worker], list[OnDemandDevice]]:
        return self._store.catalogue.models(), self._store.workers.known(), self._store.on_demand.devices()

    def models_for(self, key: Key) -> dict[str, Model]:
        return {name: model for name, model in self.models.items() if _allows(key, model) and not model.removed}

    async def model(self, name: str, key: Key, *, removed_too: bool = False) -> Model:
        if name not in self.models or self.models[name].removed:
            await self.refresh()
        if removed_too and name in self.models:
            return self.models[name]
        return choose_model(self.models, name, key)


def choose_model(models: Mapping[str, Model], name: str, key: Key) -> Model:
    if (model := models.get(name)) and _allows(key, model):
        if model.removed:
            message = f"The model `{printable(name)}` has been removed, and only finishes its batches; use another."
            raise RequestError(Kind.UNKNOWN_MODEL, message, "model")
        return model
    allowed = [other for other, model in models.items() if _allows(key, model) and not model.removed]
    more = " (/v1/models lists the rest)" if len(allowed) > _NAMES_IN_ERROR else ""
    fix = (
        f"use one of {', '.join(allowed[:_NAMES_IN_ERROR])}{more}"
        if allowed
        else "this server has none yet, so start a worker"
    )
    if key.models is not None:
        raise RequestError(Kind.FORBIDDEN, f"This key may not use `{printable(name)}`; {fix}.", "model")
    raise RequestError(Kind.UNKNOWN_MODEL, f"No model is named `{printable(name)}`; {fix}.", "model")


def _allows(key: Key, model: Model) -> bool:
    return key.models is None or model.name in key.models
