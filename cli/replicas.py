"""The replicas that one command runs: their names, devices, ports and shares of memory."""

import itertools
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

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
    """Every model on every group of devices, and then each attached server."""
    pairs = list(itertools.product(device_groups(settings), _memory_shares(settings).items()))
    attached = attachments(settings)
    if settings.worker_port + (count := len(pairs) + len(attached)) - 1 > 65535:
        raise StartupError(f"--worker-port must leave room for {count} ports in a row.")
    replicas = []
    for at, (group, (model, share)) in enumerate(pairs):
        device, port = group[0], settings.worker_port and settings.worker_port + at
        name = f"{instance_name}/{model}" if device == "auto" else f"{instance_name}/{device}/{model}"
        replicas.append(Replica(name, model, device, port, share, None, group if settings.tensor_parallel > 1 else ()))
    for at, each in enumerate(attached, len(pairs)):
        name = f"{instance_name}/{each.root.partition('://')[2]}/{each.name}"
        replicas.append(
            Replica(name, each.name, settings.device, settings.worker_port and settings.worker_port + at, 1.0, each)
        )
    return replicas


def plan_on_demand(settings: Settings, instance_name: str) -> list[Replica]:
    """For each group of devices, the replica that on-demand models take turns at. It has no model yet.

    There is none where the devices are those of attached servers, or of a replica on several hosts.
    """
    if not (settings.model or settings.on_demand) or settings.nnodes > 1:
        return []
    groups, share = device_groups(settings), on_demand_share(settings) or 1 / (len(settings.model) + 1)
    first = len(plan_replicas(settings, instance_name))
    if settings.worker_port + first + len(groups) - 1 > 65535:
        raise StartupError(f"--worker-port must leave room for {first + len(groups)} ports in a row.")
    replicas = []
    for at, group in enumerate(groups, first):
        device, port = group[0], settings.worker_port and settings.worker_port + at
        name = f"{instance_name}/on-demand" if device == "auto" else f"{instance_name}/{device}/on-demand"
        ranks = group if settings.tensor_parallel > 1 else ()
        replicas.append(Replica(name, "", device, port, share, None, ranks, on_demand=True))
    return replicas


def on_demand_share(settings: Settings) -> float | None:
    """What the always-on models leave of a device's memory, if anything."""
    return round(1 - sum(_memory_shares(settings).values()), 9) or None


def device_groups(settings: Settings) -> list[tuple[str, ...]]:
    """For each replica of a model, the devices of its ranks on this host."""
    if settings.devices and settings.device != "auto":
        raise StartupError("Give --device or --devices, not both.")
    size, device = _ranks_on_host(settings), settings.device
    gpus = list(dict.fromkeys(f"cuda:{int(each.removeprefix('cuda:'))}" for each in settings.devices))
    if not gpus:
        if size > 1 and ":" in device:
            raise StartupError(f"--device {device} is one GPU, but this host has {size} ranks: list them in --devices.")
        return [(device, *(device if device == "cpu" else f"{device}:{index}" for index in range(1, size)))]
    if len(gpus) % size or (settings.nnodes > 1 and len(gpus) != size):
        wanted = size if settings.nnodes > 1 else f"a multiple of {size}"
        raise StartupError(f"--devices lists {len(gpus)}, but a replica has {size} ranks on this host: list {wanted}.")
    return [tuple(gpus[first : first + size]) for first in range(0, len(gpus), size)]


def with_torchrun_variables(settings: Settings, environment: Mapping[str, str]) -> Settings:
    """Under `torchrun --nproc-per-node 1 --no-python`, the hosts are those that torchrun was given."""
    if settings.tensor_parallel == 1 or "TORCHELASTIC_RUN_ID" not in environment:
        return settings
    if environment["LOCAL_WORLD_SIZE"] != "1":
        raise StartupError("Slackwater starts each host's ranks itself: give torchrun --nproc-per-node 1.")
    return replace(
        settings,
        nnodes=int(environment["GROUP_WORLD_SIZE"]),
        node_rank=int(environment["GROUP_RANK"]),
        master_addr=environment["MASTER_ADDR"],
        master_port=int(environment["MASTER_PORT"]) + 1,  # torchrun's own store has the port itself.
    )


def _ranks_on_host(settings: Settings) -> int:
    ranks, hosts = settings.tensor_parallel, settings.nnodes
    if ranks == 1 and settings.expert_parallel:
        raise StartupError("--expert-parallel divides experts among ranks: also set --tensor-parallel above 1.")
    if ranks > 1 and not (settings.model or settings.on_demand):
        raise StartupError("--tensor-parallel divides a --model. An attached server has its own flag for that.")
    if ranks % hosts:
        raise StartupError(f"--tensor-parallel counts the ranks of all hosts, so it must be a multiple of {hosts}.")
    if settings.node_rank >= hosts:
        raise StartupError(f"--node-rank counts from 0, so it must be below --nnodes, which is {hosts}.")
    if hosts > 1 and not settings.master_addr:
        raise StartupError("With --nnodes, set --master-addr to an address of host 0 that the other hosts can reach.")
    if hosts > 1 and settings.on_demand:
        raise StartupError("--on-demand does not work with --nnodes; give the model as --model.")
    if hosts > 1 and len(settings.served) > 1:
        raise StartupError("With --nnodes, a command runs one model. Start another, with its own --master-port.")
    return ranks // hosts


def _memory_shares(settings: Settings) -> dict[str, float]:
    """The models that were given no share split the rest equally. All on-demand models together count as one."""
    given: dict[str, float] = {}
    for entry in settings.memory_share:
        model, _, share = entry.rpartition("=")
        if model in settings.on_demand:
            raise StartupError(f"--memory-share names {model}, but on-demand models get what each --model leaves.")
        if model not in settings.model:
            raise StartupError(f"--memory-share names {model}, which is not a --model.")
        given[model] = float(share)
    rest, others = round(1 - sum(given.values()), 9), len(settings.model) + bool(settings.on_demand) - len(given)
    if rest < 0 or (others and not rest) or not all(given.values()):
        raise StartupError("Each --memory-share must be above 0, and together they must leave every model a part of 1.")
    return {model: given.get(model) or rest / others for model in settings.model}
