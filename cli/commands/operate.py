"""What an operator asks of a running fleet, through its store: `workers`, `drain` and `health`.

None of them migrates, so in the middle of an upgrade they work from either release.
"""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from slackwater.cli.commands.status import describe_layout, describe_outcomes
from slackwater.core.activity import Snapshot
from slackwater.core.errors import SlackwaterError
from slackwater.core.on_demand import OnDemandDevice
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.store.types import Worker

_POLL_S = 0.2


@contextmanager
def _existing(settings: Settings) -> Iterator[Store]:
    with Store(settings.store_url) as store, store.database.explain_errors("read"):
        yield store


def list_workers(settings: Settings) -> None:
    with _existing(settings) as store:
        workers, devices = store.workers.known(), _on_demand_devices(store)
    width = max((len(worker.name) for worker in workers), default=0)
    lines = (f"{each.name:{width}}  {_state(each):11}  {each.url}  {_layout(each)}".rstrip() for each in workers)
    empty = (f"{each.name}  no model is loaded" for each in devices if each.holder is None)
    print("\n".join([*lines, *empty]) or "No worker is up.")


def _on_demand_devices(store: Store) -> list[OnDemandDevice]:
    """A database that has not been migrated yet has none."""
    return store.on_demand.devices() if store.on_demand.has_tables() else []


def _layout(worker: Worker) -> str:
    snapshot = worker.snapshot or Snapshot("")
    layout = describe_layout(worker.role, snapshot.ranks, snapshot.expert_parallel)
    outcomes = snapshot.transfers and snapshot.transfers.outcomes
    return f"{layout}; {describe_outcomes(outcomes)}" if outcomes else layout


def _state(worker: Worker) -> str:
    if not worker.live:
        return "silent"
    return "draining" if worker.draining else "gate closed" if worker.gate_closed else "serving"


def drain(settings: Settings, names: Sequence[str], *, wait: bool) -> None:
    with _existing(settings) as store:
        live, devices = store.workers.live(), [each.name for each in _on_demand_devices(store)]
        leaving: dict[str, str] = {}
        for name in names or [socket.gethostname()]:
            found = {worker.id: worker.name for worker in live if _is_under(worker.name, name)}
            if not (found := found | {device: device for device in devices if _is_under(device, name)}):
                raise SlackwaterError(f"No worker is named {name} or lies under it; `slackwater workers` lists them.")
            leaving |= found
        store.workers.drain(list(leaving))
        if devices:
            store.on_demand.drain(list(leaving))
        store.audit.record("the command line", f"Drained the workers {', '.join(leaving.values())}")
        print("\n".join(f"Draining {name}" for name in leaving.values()), flush=True)
        while wait and (
            any(worker.id in leaving for worker in store.workers.live())
            or any(device.name in leaving for device in _on_demand_devices(store))
        ):
            time.sleep(_POLL_S)
    if wait:
        print("Drained.")


def check_health(settings: Settings, role: str) -> None:
    """A worker renews its lease only while its engine works, and the tasks report only after a whole round."""
    with _existing(settings) as store:
        if role == "worker":
            names = [worker.name for worker in store.workers.live()]
            names += [device.name for device in _on_demand_devices(store)]
        else:
            names = store.overview.task_loops()
    if not any(_is_under(name, socket.gethostname()) for name in names):
        raise SlackwaterError(f"No {role} process on this machine is making progress.")


def _is_under(name: str, prefix: str) -> bool:
    return f"{name}/".startswith(prefix.rstrip("/") + "/")
