"""Reads between two workers' staging buffers with NIXL, which uses RDMA where the network has it."""

import asyncio
import ctypes
import importlib
import importlib.util
import logging
import os
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from slackwater.protocol.kv_transfer import NixlLease

log = logging.getLogger(__name__)

T = TypeVar("T")

READ_S = 3.0
"""How long a read may take. The prefill replica keeps the blocks for twice as long."""
_POLL_S, _OVERDUE_POLL_S = 0.001, 0.25
_BUILDS = ("nixl_cu13", "nixl_cu12")  # The `nixl` package, which chooses between them, may import torch to do so.


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class NixlAgent:
    """All calls into NIXL run in one thread. Its progress thread would spin, so it is polled during a read instead."""

    def __init__(self, api: Any, memory: memoryview) -> None:
        self.reads = 0
        """How many reads have not ended, including those that nobody waits for any more."""
        self._agent = api.nixl_agent(uuid.uuid4().hex, api.nixl_agent_config(enable_prog_thread=False))
        self._agent.register_memory([(address_of(memory), len(memory), 0, "")], "DRAM")
        self.metadata: bytes = self._agent.get_agent_metadata()
        self._peers: dict[bytes, str] = {}  # agent names by their metadata
        self._thread = ThreadPoolExecutor(1, "nixl")

    @classmethod
    def open(cls, memory: memoryview) -> "NixlAgent | None":
        """None if NIXL is not installed, or does not start on this host."""
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        for build in filter(importlib.util.find_spec, _BUILDS):
            try:
                agent = cls(importlib.import_module(build), memory)
            except Exception as error:  # NIXL's errors have no base class of their own.
                log.warning("%s is installed but does not start: %s", build, error)
            else:
                log.info("KV transfers can use NIXL.")
                return agent
        return None

    def read(self, lease: NixlLease, into: memoryview) -> asyncio.Task[bool]:
        """The task says whether the read succeeded. Until it ends, the peer's bytes may still arrive in `into`."""
        self.reads += 1
        return asyncio.create_task(self._read(lease, into))

    async def serve_until(self, released: asyncio.Event) -> None:
        """Without RDMA, a peer's read advances only while this agent is polled."""
        while not released.is_set():
            await self._call(self._agent.get_new_notifs)
            await asyncio.sleep(_POLL_S)

    async def _read(self, lease: NixlLease, into: memoryview) -> bool:
        now = asyncio.get_running_loop().time
        overdue_at = now() + READ_S
        try:
            handle = await self._call(self._prepare_read, lease, address_of(into))
            state = await self._call(self._agent.transfer, handle)
            while state == "PROC":
                await asyncio.sleep(_POLL_S if now() < overdue_at else _OVERDUE_POLL_S)
                state = await self._call(self._agent.check_xfer_state, handle)
            await self._call(handle.release)
        except Exception as error:
            log.warning("A NIXL read failed: %s", error)
            self._peers.pop(lease.agent_metadata, None)
            return False
        finally:
            self.reads -= 1
        return bool(state == "DONE")

    def _prepare_read(self, lease: NixlLease, address: int) -> Any:
        if (peer := self._peers.get(lease.agent_metadata)) is None:
            peer = self._peers[lease.agent_metadata] = self._agent.add_remote_agent(lease.agent_metadata)
        local, remote = (self._agent.get_xfer_descs([(at, lease.size, 0)], "DRAM") for at in (address, lease.address))
        return self._agent.initialize_xfer("READ", local, remote, peer)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
