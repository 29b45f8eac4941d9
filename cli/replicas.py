"""The replicas that one command runs: their names, devices, ports and shares of memory."""

import itertools
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from slackwater.cli.data_dir import try_lock
from slackwater.cli.roles import Replica
from slackwater.core.attachments import attachments
from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings


@contextmanager
def instance_name(settings: Settings) -> Iterator[str]:
    """A name that no other running command has, and that this command gets again after a restart.

    It is the host's name and a few random digits. The digits are kept in numbered files, and each command locks the
    first file that is free.
    """
    folder = settings.data_dir / "seats"
    folder.mkdir(exist_ok=True)
    for number in itertools.count():
        with (folder / str(number)).open("a+") as file:
            if not try_lock(file):
                continue
            file.seek(0)
            if not (digits := file.read()):
                file.write(digits := secrets.token_hex(3))
                file.flush()
            yield f"{socket.gethostname()}/{digits}"
            return


def plan_replicas(settings: Settings, instance_name: str) -> list[Replica]:
    """Every model on every device, and then each attached server."""
    pairs = list(itertools.product(devices_of(settings), _memory_shares(settings).items()))
    attached = attachments(settings)
    if settings.worker_port + (count := len(pairs) + len(attached)) - 1 > 65535:
        raise StartupError(f"--worker-port must leave room for {count} ports in a row.")
    replicas = []
    for at, (device, (model, share)) in enumerate(pairs):
        name = f"{instance_name}/{model}" if device == "auto" else f"{instance_name}/{device}/{model}"
        replicas.append(Replica(name, model, device, settings.worker_port and settings.worker_port + at, share))
    for at, each in enumerate(attached, len(pairs)):
        name = f"{instance_name}/{each.root.partition('://')[2]}/{each.name}"
        replicas.append(
            Replica(name, each.name, settings.device, settings.worker_port and settings.worker_port + at, 1.0, each)
        )
    return replicas


def devices_of(settings: Settings) -> list[str]:
    if settings.devices and settings.device != "auto":
        raise StartupError("Give --device or --devices, not both.")
    return list(dict.fromkeys(f"cuda:{int(each.removeprefix('cuda:'))}" for each in settings.devices)) or [
        settings.device
    ]


def _memory_shares(settings: Settings) -> dict[str, float]:
    """The models that were given no share split the rest equally."""
    given: dict[str, float] = {}
    for entry in settings.memory_share:
        model, _, share = entry.rpartition("=")
        if model not in settings.model:
            raise StartupError(f"--memory-share names {model}, which is not a --model.")
        given[model] = float(share)
    rest, others = round(1 - sum(given.values()), 9), len(settings.model) - len(given)
    if rest < 0 or (others and not rest) or not all(given.values()):
        raise StartupError("Each --memory-share must be above 0, and together they must leave every model a part of 1.")
    return {model: given.get(model) or rest / others for model in settings.model}
