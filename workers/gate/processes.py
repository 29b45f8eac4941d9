"""Which processes on this machine are ours, so that their load never counts as a neighbour's."""

from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from slackwater.core.settings import Settings

THIS_MACHINE = (None, "localhost", "127.0.0.1", "::1")


def service_names(settings: Settings) -> list[str]:
    """The process names of Slackwater itself, and of PostgreSQL and Redis if they run on this machine."""
    servers = [(settings.database_url, ["postgres"]), (settings.redis_url, ["redis-server", "valkey-server"])]
    return [
        "slackwater",
        *(name for url, names in servers if url and urlsplit(url).hostname in THIS_MACHINE for name in names),
    ]


class OwnProcesses:
    """The processes `root_pid` and `server_pid`, every process with one of `names`, and their descendants."""

    def __init__(self, root_pid: int, names: Collection[str] = (), server_pid: int | None = None) -> None:
        self._roots = root_pid, server_pid
        self._names = names
        self._checked: set[int] = set()
        self.members: dict[int, psutil.Process] = {}
        self.refresh()

    def refresh(self) -> None:
        """Each process is checked once, so this costs one listing of process ids."""
        alive = set(psutil.pids())
        for pid in self._checked - alive:
            self.members.pop(pid, None)
        for pid in alive - self._checked:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if self._is_ours(process):
                    self.members[pid] = process
        self._checked = alive

    def _is_ours(self, process: psutil.Process) -> bool:
        return any(each.pid in self._roots or each.name() in self._names for each in (process, *process.parents()))
