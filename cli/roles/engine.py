"""The engine process: the only one that loads torch."""

import signal

from slackwater.cli.child import SendToParent
from slackwater.core.settings import Settings


def run(report: SendToParent, settings: Settings, worker_fd: int) -> None:
    # A service manager signals every process at once. Dying first would look like a crash, and cost items an attempt.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from slackwater.engine import process

    process.run(worker_fd)
