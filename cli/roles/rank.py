"""A rank other than 0: it holds a part of the model, and computes that part of each step."""

import signal

from slackwater.cli.child import SendToParent
from slackwater.cli.rank_monitor import ParentReporter
from slackwater.cli.ranks import LOADED
from slackwater.core.settings import Settings
from slackwater.engine.config import EngineConfig


def run(report: SendToParent, settings: Settings, config: EngineConfig, root_pid: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # As the engine does, so that the worker can drain.
    from slackwater.engine.execution.distributed import follower

    assert config.parallel is not None, "a single rank is the engine itself"
    first_on_host = config.parallel.rank % config.parallel.ranks_on_host == 0
    monitor = ParentReporter(report, settings, root_pid, measures_cpu=first_on_host)
    follower.run(config, monitor, lambda: monitor.send(LOADED))
