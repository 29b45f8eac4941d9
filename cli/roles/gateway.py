"""The gateway, on a socket that is already listening."""

import math
import socket

import uvicorn

from slackwater.app.connection import Connection
from slackwater.app.main import create_app
from slackwater.cli.child import SendToParent
from slackwater.core.settings import Settings
from slackwater.store import Store

_KEEP_ALIVE_S = 75
"""Longer than the 60 s for which common proxies keep a connection."""


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, report: SendToParent) -> None:
        super().__init__(config)
        self._report = report

    async def main_loop(self) -> None:
        self._report("ready")
        await super().main_loop()


def run(report: SendToParent, settings: Settings, listener_fd: int) -> None:
    with Store(settings.store_url, settings.redis_url) as store:
        config = uvicorn.Config(
            create_app(settings, store),
            lifespan="on",
            http=Connection.with_timeout(settings.client_timeout_s),
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(settings.drain_s),
        )
        _Server(config, report).run([socket.socket(fileno=listener_fd)])
