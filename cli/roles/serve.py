"""A whole server, for one job of `slackwater run`."""

import os
import sys
from pathlib import Path

from slackwater.cli.child import Report
from slackwater.cli.serve import serve
from slackwater.core.settings import Settings


def run(report: Report, settings: Settings, log: Path) -> None:
    os.setsid()  # Ctrl-C is for the command, which then stops this in good order.
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    serve(settings)
