"""The connections between a replica's ranks, on torch.distributed.

Activations go by NCCL between GPUs and by Gloo between CPUs. Steps, agreements and heartbeats always go by Gloo. Only
tensors and plain text are sent, so nothing that arrives is unpickled.
"""

import logging
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slackwater.core.errors import RankLost, StartupError
from slackwater.engine.config import ParallelConfig

log = logging.getLogger(__name__)

dist: Any = torch.distributed  # Its stores and Gloo's options have no public type annotations.

_NO_TIMEOUT = timedelta(days=3650)
"""A rank may wait long for a step, or for another to load. The heartbeat finds one that has stopped."""
_CONNECT = timedelta(seconds=60)
_POLL_S = 0.02
_EXCHANGE_BYTES = 512 << 10  # Up to this, sending a tensor to every rank is quicker than Gloo's ring.


class GlooGroup:
    """For tensors on the host. Only one thread of each rank may use it."""

    def __init__(self, store: Any, name: str, config: ParallelConfig) -> None:
        self.rank, self.size = config.rank, config.ranks
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        with ThreadPoolExecutor(1, initializer=_never_preempt) as thread, _as_rank_lost():
            self._gloo = thread.submit(_connect, dist.PrefixStore(name, store), config).result()
        self._sum = dist.AllreduceOptions()
        self._sum.timeout = _NO_TIMEOUT

    def start_send(self, x: Tensor, rank: int) -> Any:
        with _as_rank_lost(rank):
            return self._gloo.send([x], rank, 0)

    def start_receive(self, into: Tensor, rank: int) -> Any:
        with _as_rank_lost(rank):
            return self._gloo.recv([into], rank, 0)

    def wait(self, transfer: Any, rank: int, timeout_s: float | None = None) -> None:
        with _as_rank_lost(rank):
            transfer.wait(timedelta(seconds=timeout_s) if timeout_s else _NO_TIMEOUT)

    def send(self, x: Tensor, *ranks: int, timeout_s: float | None = None) -> None:
        for rank, transfer in [(rank, self.start_send(x, rank)) for rank in ranks]:
            self.wait(transfer, rank, timeout_s)

    def receive(self, into: Tensor, rank: int, timeout_s: float | None = None) -> Tensor:
        self.wait(self.start_receive(into, rank), rank, timeout_s)
        return into

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [x if rank == self.rank else torch.empty_like(x) for rank in range(self.size)]
        arriving = [(rank, self.start_receive(parts[rank], rank)) for rank in self.others]
        self.send(x, *self.others)
        for rank, transfer in arriving:
            self.wait(transfer, rank)
        return parts

    def all_reduce(self, x: Tensor) -> None:
        """Sums in place. Every rank gets the same bits, so that all route a token to the same experts."""
        if x.nbytes * len(self.others) > _EXCHANGE_BYTES:
            with _as_rank_lost():
                self._gloo.allreduce([x], self._sum).wait()
        else:
            first, *middle, last = self.all_gather(x)
            torch.add(sum(middle, first), last, out=x)

    def gather(self, parts: Tensor) -> None:
        """`parts` is [ranks, ...], and has this rank's entry. Rank 0 gets the others."""
        if self.rank:
            return self.send(parts[self.rank], 0)
        for rank, transfer in [(rank, self.start_receive(parts[rank], rank)) for rank in self.others]:
            self.wait(transfer, rank)


class NcclGroup:
    """For tensors on torch's current GPU. The calls only launch work, so a CUDA graph can capture them."""

    def __init__(self, store: Any, config: ParallelConfig) -> None:
        self._rank, device = config.rank, torch.device("cuda", torch.cuda.current_device())
        dist.init_process_group(
            "nccl", store=dist.PrefixStore("nccl", store), rank=config.rank, world_size=config.ranks, device_id=device
        )

    def all_reduce(self, x: Tensor) -> None:
        dist.all_reduce(x)

    def gather(self, parts: Tensor) -> None:
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before 2.13
        all_gather(parts.flatten(0, 1), parts[self._rank])


def rendezvous(config: ParallelConfig, identity: str, label: str) -> tuple[Any, tuple[str, ...]]:
    """Wait for every rank, for as long as that takes. Returns a store that all of them share, and their labels.

    `identity` describes what this rank is about to load, which must be the same on all.
    """
    with _as_rank_lost():
        store = _open_store(config)
        store.set_timeout(_CONNECT)
        store.set(f"identity/{config.rank}", identity)
        store.set(f"label/{config.rank}", label)
        _await_all(store, "label", config.ranks)
        labels = tuple(store.get(f"label/{rank}").decode() for rank in range(config.ranks))
        identities = [store.get(f"identity/{rank}").decode() for rank in range(config.ranks)]
        store.set(f"read/{config.rank}", "")
        if config.rank == 0:  # The store ends with rank 0.
            _await_all(store, "read", config.ranks)
    for rank, theirs in enumerate(identities):
        if theirs != identities[0]:
            fix = "give every host the same model, release and flags"
            raise StartupError(f"Rank {rank} has {theirs}, but rank 0 has {identities[0]}: {fix}.")
    return store, labels


def _await_all(store: Any, key: str, ranks: int) -> None:
    """It polls, because a rank that only listened would never learn that rank 0's host has restarted."""
    while not store.check([f"{key}/{rank}" for rank in range(ranks)]):
        time.sleep(_POLL_S)


def _open_store(config: ParallelConfig) -> Any:
    if isinstance(config.rendezvous, Path):
        return dist.FileStore(str(config.rendezvous), config.ranks)
    host, port = config.rendezvous
    if config.rank:
        return dist.TCPStore(host, port, timeout=_NO_TIMEOUT)
    try:  # Left to itself, torch would listen on every address.
        family = socket.AF_INET6 if ":" in config.address else socket.AF_INET
        listener = socket.create_server((config.address, port), family=family).detach()
    except OSError as error:
        where = f"{config.address}:{port} ({os.strerror(error.errno or 0)})"
        raise StartupError(f"Rank 0 cannot listen on {where}: check --master-addr and --master-port.") from None
    log.info("Waiting at %s:%d for the ranks of the other hosts.", host, port)
    return dist.TCPStore(host, port, None, True, _NO_TIMEOUT, wait_for_workers=False, master_listen_fd=listener)


def _connect(store: Any, config: ParallelConfig) -> Any:
    gloo = dist.ProcessGroupGloo
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(config.address)]
    options._timeout, options._threads = _CONNECT, 1
    return gloo(store, config.rank, config.ranks, options)


def _never_preempt() -> None:
    """Gloo's threads inherit this. Its socket thread spins on a lock, so if it preempts the thread that holds the lock,
    it burns a whole time slice: on busy cores an all-reduce then takes 2 ms in place of 0.2."""
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _as_rank_lost(rank: int | None = None) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        how = "has stopped answering" if "timed out" in str(error).lower() else "has gone"
        raise RankLost(f"{'A rank' if rank is None else f'Rank {rank}'} {how}.") from error
