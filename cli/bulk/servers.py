"""The server for a job: the one that is running, or one of the job's own."""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit

from slackwater.cli.client import connect
from slackwater.client import ApiError, Client, Unreachable
from slackwater.client.jobs.job import OWN_SERVER
from slackwater.core.errors import SlackwaterError
from slackwater.core.local_server import local_url
from slackwater.core.settings import FIRST_RUN_MODEL, Settings

FIRST_RUN_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ATTACH_S = 60.0


def running_server(settings: Settings) -> Client | None:
    """A client for the running server, or None. With SLACKWATER_URL set, there is no fallback to a local server."""
    if not os.environ.get("SLACKWATER_URL"):
        try:
            socket.create_connection((urlsplit(local_url(settings)).hostname, settings.port), 5).close()
        except OSError:
            return None
    return connect(settings)


def choose_model(
    client: Client | None, settings: Settings, requested: str | None, capability: str | None, earlier: str | None
) -> str:
    """`earlier` is the model that the same command used before. A server being down must not change the choice."""
    if client is None:
        if not (requested or earlier) and len(settings.served) > 1:
            raise SlackwaterError(f"Choose a --model: {', '.join(settings.served)}.")
        if settings.served != [FIRST_RUN_MODEL]:
            return requested or (earlier if earlier in settings.served else None) or settings.served[0]
        return requested or earlier or (FIRST_RUN_MODEL if capability == "text_generation" else FIRST_RUN_ENCODER)
    capable = [model.name for model in client.models() if capability in model.capabilities]
    requested = requested or (earlier if earlier in capable else None)
    if requested in capable or (requested is None and len(capable) == 1):
        return requested or capable[0]
    need = str(capability).replace("_", " ")
    if not capable:
        raise SlackwaterError(f"The server at {client.url} has no model for {need}; serve one there.")
    problem = (
        f"The server has no model {requested!r} for {need}" if requested else f"The server has several names for {need}"
    )
    raise SlackwaterError(f"{problem}; give --model one of {', '.join(capable[:20])}.")


def own_origin(settings: Settings, model: str) -> str:
    """Where the answers of a job's own server come from: the model's files, or the server that is attached."""
    attach = _attachments(settings, model)
    return f"{OWN_SERVER} {hashlib.sha256(repr(attach).encode()).hexdigest()}" if attach else OWN_SERVER


def _attachments(settings: Settings, model: str) -> tuple[str, ...]:
    return tuple(entry for entry in settings.attach if entry.partition("=")[0] == model)


class OwnServer:
    """A server for one job. It has its own data folder, and exits with this process however that ends."""

    def __init__(self, settings: Settings, model: str, folder: Path) -> None:
        from slackwater.cli.child import Child  # It works only where the server does.

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        attach = _attachments(settings, model)
        own_settings = replace(
            settings,
            data_dir=folder / "server",
            database_url=None,
            redis_url=None,
            model=() if attach else (model,),
            attach=attach,
            alias=(),
            memory_share=(),
            drain_s=1,
            host="127.0.0.1",
            port=port,
            admin_key=secrets.token_hex(),
            worker_host=None,
            advertise_host=None,
            worker_port=0,
        )
        self._model, self._attached, self._log = model, bool(attach), folder / "server.log"
        self._child = Child("serve", own_settings, self._log)
        self.client = Client(f"http://127.0.0.1:{port}", own_settings.admin_key, retry_s=0)

    def check(self) -> None:
        if self._child.pipe.poll():
            raise SlackwaterError(f"{self._child.receive() or 'The server stopped.'} Its log is {self._log}.")

    def wait_until_ready(self) -> None:
        model, began = quote(self._model, safe=""), time.monotonic()
        while True:
            self.check()
            with suppress(Unreachable, ApiError):
                self.client.call("GET", f"/health/ready?model={model}")
                # The user is waiting for this job, so the gate must not pause it for their other programs.
                self.client.call("PATCH", f"/admin/models/{model}/controls", {"gate_close": 1})
                return
            if self._attached and time.monotonic() - began > _ATTACH_S:
                raise SlackwaterError("The attached server does not answer; `slackwater doctor` says why.")
            time.sleep(0.2)

    def stop(self) -> None:
        self._child.process.terminate()
        self._child.reap(wait_s=20)


@contextmanager
def own_server(settings: Settings, model: str, folder: Path) -> Iterator[OwnServer]:
    server = OwnServer(settings, model, folder)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()
