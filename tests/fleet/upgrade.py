"""A fleet that starts on an earlier commit, and is upgraded one process at a time."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.revisions import Code
from tests.fleet.processes import Fleet, Member
from tests.support.serving import SLACKWATER


class OldFleet(Fleet):
    """Its members run `code` until they are upgraded. `command` runs the working tree."""

    def __init__(self, folder: Path, code: Code, **settings: object) -> None:
        super().__init__(folder, **settings)
        self._code = code
        self._successors: dict[Path, Member] = {}

    def start(self, member: Member) -> None:
        self._successors[member.log] = replace(member)
        if member.command[0] == SLACKWATER:
            member.command = [sys.executable, "-P", "-c", self._code.console_script(), *member.command[1:]]
        else:  # A worker gets that commit's own scripted backend, wherever the commit kept it.
            path = next(self._code.tree.glob("tests/**/scripted.py")).relative_to(self._code.tree)
            member.command = [sys.executable, "-m", ".".join(path.with_suffix("").parts)]
        member.cwd, member.variables = self._code.tree, member.variables | self._code.environment
        member.launch()

    def upgrade(self, member: Member) -> None:
        """Stop the member as an operator would, and start the working tree in its place."""
        member.process.send_signal(signal.SIGTERM)
        member.process.wait(120)
        successor = self._successors.pop(member.log)
        member.command, member.cwd, member.variables = successor.command, successor.cwd, successor.variables
        member.launch()
        member.wait()
