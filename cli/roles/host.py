"""The ranks of a host other than 0. It exits when one of them does, and the supervisor then starts it again."""

import logging
import os
import pickle
import signal
import sys

from slackwater.cli.child import SendToParent
from slackwater.cli.ranks import LOADED, RankProcesses, rank_configs
from slackwater.cli.roles import Replica
from slackwater.core.settings import Settings

log = logging.getLogger(__name__)


def run(report: SendToParent, settings: Settings, replica: Replica, checkpoint: bytes) -> None:
    configs, ranks = rank_configs(settings, replica), RankProcesses(replica.model)
    loading = {each.rank for each in configs}

    def on_message(rank: int, message: object) -> None:
        if message == LOADED:
            loading.remove(rank)
            if not loading:
                log.info("This host's ranks of %s are ready.", replica.model)
                report("ready")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    log.info("Joining host 0 at %s:%d.", settings.master_addr, settings.master_port)
    try:
        ranks.start_followers(settings, replica, pickle.loads(checkpoint), configs, os.getppid())
        ranks.watch(on_message, silence_s=settings.hang_s + 2)
    finally:
        ranks.reap()
    if ranks.startup_error:
        raise ranks.startup_error
    sys.exit(1)
