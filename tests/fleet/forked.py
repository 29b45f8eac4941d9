"""A fleet whose members are forked from one process that has done their imports, which are most of a start's cost."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from dataclasses import replace

from tests.fleet.processes import Fleet, Member

_PRELOAD = [
    "slackwater.cli.main",
    "slackwater.cli.commands.fleet",
    "slackwater.cli.roles.gateway",
    "slackwater.cli.roles.tasks",
    "slackwater.migrations",
    "sqlalchemy.dialects.postgresql.psycopg",
    "psycopg",
    "tests.support.scripted",
    __name__,
]


class ForkedProcess:
    """The part of `subprocess.Popen` that the fleet's tests use."""

    def __init__(self, member: Member) -> None:
        multiprocessing.set_forkserver_preload(_PRELOAD)
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_run, args=(replace(member, process=None),))
        self._process.start()

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if (status := self.poll()) is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _run(member: Member) -> None:
    with member.log.open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.chdir(member.cwd)
    os.environ.clear()
    os.environ.update(member.variables)
    match list(map(str, member.command)):
        case [_, "-m", module]:
            sys.modules.pop(module, None)  # runpy warns of a module that is already imported.
            runpy.run_module(module, run_name="__main__")
        case command:
            sys.argv = command
            runpy.run_path(command[0], run_name="__main__")


class ForkedFleet(Fleet):
    def start(self, member: Member) -> None:
        member.spawn = ForkedProcess
        member.launch()
