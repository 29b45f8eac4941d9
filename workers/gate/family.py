"""Which processes on this machine are ours, so that their load never counts as a neighbour's."""

from collections.abc import Collection
from contextlib import suppress

import psutil


class Family:
    """The process `root_pid`, every process with one of `names`, and their descendants."""

    def __init__(self, root_pid: int, names: Collection[str] = ()) -> None:
        self._root_pid = root_pid
        self._names = names
        self._judged: set[int] = set()
        self.members: dict[int, psutil.Process] = {}
        self.refresh()

    def refresh(self) -> None:
        """Each process is judged once, so this costs one listing of process ids."""
        alive = set(psutil.pids())
        for pid in self._judged - alive:
            self.members.pop(pid, None)
        for pid in alive - self._judged:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if self._is_ours(process):
                    self.members[pid] = process
        self._judged = alive

    def _is_ours(self, process: psutil.Process) -> bool:
        return any(each.pid == self._root_pid or each.name() in self._names for each in (process, *process.parents()))
