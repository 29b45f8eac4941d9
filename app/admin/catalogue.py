"""Adds and removes models while the server runs, and says which are loaded."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from slackwater.app.admin.support import Id, admin_spec, audit_source, audited_response, store_of
from slackwater.app.bodies import read_json
from slackwater.app.http_io import Caller, json_response
from slackwater.core.errors import Kind, RequestError
from slackwater.core.on_demand import LoadState, best_status
from slackwater.protocol.common.body import Body, required, validated_fields
from slackwater.protocol.common.field_errors import printable
from slackwater.store import Store
from slackwater.store.catalogue import by_name
from slackwater.store.on_demand import Listing

router = APIRouter(prefix="/models")

MAX_ADDED = 256
_POLL_S = 0.2
_UNUSABLE = (LoadState.DOWNLOADING, LoadState.FAILED)


class NewModel(Body, extra="forbid"):
    name: str = required(
        "a Hugging Face name, or a folder on the workers' hosts, of at most 300 characters",
        max_length=300,
        pattern=r"^[^\x00-\x1f\x7f-\x9f\s]([^\x00-\x1f\x7f-\x9f]*[^\x00-\x1f\x7f-\x9f\s])?$",
    )


class ModelState(Struct):
    name: str
    on_demand: bool
    state: str
    """`loaded`, `loading`, `waiting` for its turn, `unloaded`, `downloading`, `failed`, or `no_worker`."""
    since: float | None
    error: str | None
    """Why its last download or load failed."""
    removed: bool
    """It takes no new requests, and is listed until its last batch has ended."""
    pending_items: int


def _always_on(store: Store) -> set[str]:
    devices = store.on_demand.devices()
    return {
        worker.model
        for worker in store.workers.live()
        if not worker.draining and all(worker.name != each.worker_name(worker.model) for each in devices)
    }


def model_states(store: Store) -> dict[str, ModelState]:
    devices, always_on, listings = store.on_demand.devices(), _always_on(store), store.on_demand.listings()
    backlogs, names = store.overview.backlogs(), {model.name for model in store.catalogue.models()}
    states = {}
    for name in sorted(names | {name for name, each in listings.items() if each.added_at and not each.removed}):
        listing, pending = listings.get(name, Listing()), backlogs[name].items if name in backlogs else 0
        state = states[name] = ModelState(name, False, "no_worker", None, None, listing.removed, pending)
        if name in always_on:
            state.state = LoadState.LOADED
        elif status := best_status(devices, name):
            state.on_demand, state.state, state.since, state.error = True, status.state, status.since, status.error
        elif listing.added_at:
            state.on_demand, state.state = True, LoadState.DOWNLOADING if devices else "no_worker"
    return states


@router.get("/states", openapi_extra=admin_spec(list[ModelState]))
def list_model_states(request: Request) -> Response:
    return json_response(list(model_states(store_of(request)).values()))


@router.post("", openapi_extra=admin_spec(ModelState, NewModel))
async def add_model(
    request: Request,
    wait_s: Annotated[float, Query(ge=0, le=600, description="How long to wait for the download and checks.")] = 30,
) -> Response:
    """Offer a model on demand. One that cannot run is refused. The status is 202 if it is still downloading."""
    store, deadline = store_of(request), time.monotonic() + wait_s
    name = (await read_json(request, lambda value: validated_fields(NewModel, value)))["name"]
    source = audit_source(request)
    if not (ready := await asyncio.to_thread(_restore_always_on, store, name, source)):
        before, added_at = await asyncio.to_thread(_add, store, name, source)
        while not (ready := await asyncio.to_thread(_is_offered, store, name, added_at, before, source)):
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(_POLL_S)
    await Caller.of(request).gateway.directory.refresh()
    if (state := (await asyncio.to_thread(model_states, store)).get(name)) is None:
        raise RequestError(Kind.CONFLICT, f"{name} was removed while it was being added.")
    return json_response(state, 200 if ready else 202)


def _restore_always_on(store: Store, name: str, source: str) -> bool:
    """An always-on model can have been removed while its worker was restarting. Adding it lists it again."""
    if name not in _always_on(store):
        return False
    if not store.on_demand.listings().get(name, Listing()).removed:
        raise RequestError(Kind.CONFLICT, f"{name} is always on here, so it need not be added.", "name")
    store.on_demand.set_listing(name, Listing())
    store.audit.record(source, f"Took back the removal of {name}")
    return True


def _add(store: Store, name: str, source: str) -> tuple[Listing, float | None]:
    """Returns the name's listing as it was, and the time of this addition."""
    listings = store.on_demand.listings()
    before = listings.get(name, Listing())
    if (named := by_name(store.catalogue.models()).get(name)) and named.name != name:
        raise RequestError(Kind.CONFLICT, f"{name} is already another name for {named.name}.", "name")
    if not store.on_demand.devices():
        message = "No device here loads models on demand; start `slackwater worker --on-demand MODEL` first."
        raise RequestError(Kind.CONFLICT, message)
    if sum(bool(each.added_at) and not each.removed for other, each in listings.items() if other != name) >= MAX_ADDED:
        raise RequestError(Kind.CONFLICT, f"At most {MAX_ADDED} models can be added; remove one first.")
    store.on_demand.add(name)
    store.audit.record(source, f"Added the on-demand model {name}")
    return before, store.on_demand.listings()[name].added_at


def _is_offered(store: Store, name: str, added_at: float | None, before: Listing, source: str) -> bool:
    """Raises, and takes the addition back, once every loader has refused the model."""
    devices = store.on_demand.devices()
    found = [each for device in devices if (each := device.models.get(name)) and each.added_at == added_at]
    if found and len(found) == len(devices) and all(each.state is LoadState.FAILED for each in found):
        store.on_demand.set_listing(name, before)
        store.audit.record(source, f"Took back the addition of {name}, which cannot run")
        raise RequestError(Kind.INVALID_REQUEST, found[0].error or f"{name} cannot run here.", "name")
    return any(each.state not in _UNUSABLE for each in found)


@router.delete("/{model:path}", openapi_extra=admin_spec(ModelState))
async def remove_model(model: Id, request: Request) -> Response:
    """The model takes no new requests. Its accepted batches still run, and its files stay on the disk."""
    store = store_of(request)
    if (state := (await asyncio.to_thread(model_states, store)).get(model)) is None:
        message = f"No model is named `{printable(model)}`; `slackwater models list` has their names."
        raise RequestError(Kind.NOT_FOUND, message, "model")
    if state.state == LoadState.LOADED and not state.on_demand:
        raise RequestError(Kind.CONFLICT, f"{model} is always on; drain its workers before you remove it.", "model")
    await asyncio.to_thread(store.on_demand.remove, model)
    await Caller.of(request).gateway.directory.refresh()
    state.removed = True
    return await audited_response(request, f"Removed the model {model}", state)
