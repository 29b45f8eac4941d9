"""The engine process, which is also rank 0. It and the other ranks are the only ones that load torch."""

import signal

from slackwater.cli.child import SendToParent
from slackwater.cli.rank_monitor import ParentReporter
from slackwater.core.errors import RankLost
from slackwater.core.settings import Settings


def run(report: SendToParent, settings: Settings, worker_fd: int, root_pid: int) -> None:
    # A service manager signals every process at once. Dying first would look like a crash, and cost items an attempt.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from slackwater.engine import process

    monitor = ParentReporter(report, settings, root_pid)
    try:
        process.run(worker_fd, monitor)
    except RankLost as error:
        monitor.on_rank_lost(error)
