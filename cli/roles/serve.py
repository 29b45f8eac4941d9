"""A whole server, for one job of `slackwater run`."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from slackwater.cli.child import SendToParent
from slackwater.cli.commands.serve import serve
from slackwater.core.settings import Settings


def run(report: SendToParent, settings: Settings, log: Path) -> None:
    os.setsid()  # Ctrl-C must reach only `slackwater run`, which then stops this server cleanly.
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    serve(replace(settings, on_demand=()), with_loader=False)
