"""Starts a child process, and is that process's entry point.

A child's standard input is a two-way pipe to its parent. Its arguments arrive there, which keeps secrets out of process
listings, and it reports back on it. The child exits when the pipe closes, so no death of a parent leaves an orphan, and
the parent learns of the child's exit the same way.
"""

import importlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from slackwater.core.errors import SlackwaterError
from slackwater.core.logs import start_logging
from slackwater.core.settings import Settings

SendToParent = Callable[[object], None]
"""Sends a message from a child, which its parent reads with `Child.receive`."""


class Child:
    """Runs `run(report, settings, *arguments)` of the module `slackwater.cli.roles.<role>`."""

    def __init__(
        self,
        role: str,
        settings: Settings,
        *arguments: object,
        fds: Collection[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            # -P keeps files in the working folder from shadowing packages.
            command = [sys.executable, "-P", "-m", "slackwater.cli.child", role]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=fds, env=environment)
        with suppress(OSError):  # The child has died already, which `receive` will show.
            self.pipe.send((settings, arguments))

    def receive(self) -> object | None:
        """The child's next message, the `SlackwaterError` that ended it, or None once it has exited."""
        try:
            message: object = self.pipe.recv()
        except (EOFError, OSError):
            return None
        return message

    def terminate(self) -> None:
        self.process.terminate()

    def reap(self, wait_s: float = 0.0) -> str:
        """Kill the child unless it exits within `wait_s`, and describe how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(wait_s)
        self.process.kill()
        status = self.process.wait()
        self.pipe.close()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _exit_with_parent(parent: Connection) -> None:
    parent.poll(None)
    os._exit(1)


def _raise_open_file_limit() -> None:
    """Under the usual 1,024, one account's streams or hanging webhooks could leave no socket for another's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65_536, hard, 10_240):  # macOS refuses more than the last, whatever its hard limit says.
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _main(role: str) -> None:
    # A terminal sends Ctrl-C to every process. The supervisor alone acts on it, and stops the others properly.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = Connection(os.dup(sys.stdin.fileno()))
    try:
        settings, arguments = parent.recv()
    except EOFError:
        return
    threading.Thread(target=_exit_with_parent, args=(parent,), name="parent-watcher", daemon=True).start()
    start_logging(settings.log_format, role)
    _raise_open_file_limit()
    try:
        importlib.import_module(f"slackwater.cli.roles.{role}").run(parent.send, settings, *arguments)
    except SlackwaterError as error:
        parent.send(SlackwaterError(str(error)))
        sys.exit(1)


if __name__ == "__main__":
    _main(sys.argv[1])
