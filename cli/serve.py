"""`slackwater serve`. This process lives as long as the service does, so it imports nothing heavy."""

import fcntl
import http.client
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import quote, urlsplit

from slackwater.cli import network
from slackwater.cli.banner import banner
from slackwater.cli.child import Child, start_logging
from slackwater.cli.roles import Prepared
from slackwater.cli.supervisor import Service, Supervisor
from slackwater.core.errors import SlackwaterError, StartupError
from slackwater.core.settings import Settings

log = logging.getLogger(__name__)

_READY_POLL_S = 0.1


def run(settings: Settings) -> None:
    start_logging()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    # A second Ctrl-C cuts the orderly stop short. The children then end because their pipes close.
    with suppress(KeyboardInterrupt), network.bind(settings) as listener, _sole_use_of_data_dir(settings):
        settings = replace(settings, port=listener.getsockname()[1])
        prepared = _prepare(settings)
        network.listen(listener, settings)
        supervisor = Supervisor(_services(settings, prepared, listener))
        try:
            while not (supervisor.ready and all(_answers(settings, model) for model in prepared.checkpoints)):
                supervisor.watch(_READY_POLL_S)
            print(banner(settings, list(prepared.checkpoints), prepared.admin_key), flush=True)
            while True:
                supervisor.watch()
        except KeyboardInterrupt:
            log.info("Stopping. Unfinished queued work resumes at the next start.")
        finally:
            supervisor.stop()


@contextmanager
def _sole_use_of_data_dir(settings: Settings) -> Iterator[None]:
    folder = settings.data_dir
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder / "serve.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"Another Slackwater is using {folder}; stop it, or choose another --data-dir."
            ) from None
        except OSError as error:
            raise StartupError(f"Cannot use {folder} for data ({error.strerror}); choose another --data-dir.") from None
        yield


def _prepare(settings: Settings) -> Prepared:
    child = Child("prepare", settings)
    try:
        message = child.receive()
    except KeyboardInterrupt:
        child.reap()
        raise
    ending = child.reap(wait_s=5)
    if isinstance(message, Prepared):
        return message
    raise message if isinstance(message, SlackwaterError) else StartupError(f"The start-up checks {ending}.")


def _services(settings: Settings, prepared: Prepared, listener: socket.socket) -> list[Service]:
    # The listener stays open here, so while a gateway restarts, clients wait instead of being refused.
    return [
        *(
            Service(f"worker for {model}", partial(Child, "worker", settings, checkpoint, os.getpid()))
            for model, checkpoint in prepared.checkpoints.items()
        ),
        Service("gateway", partial(Child, "gateway", settings, listener.fileno(), fds=[listener.fileno()])),
        Service("tasks process", partial(Child, "tasks", settings)),
    ]


def _answers(settings: Settings, model: str) -> bool:
    address = urlsplit(network.local_url(settings)).netloc
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(address, timeout=2)) as gateway,
    ):
        gateway.request("GET", f"/health/ready?model={quote(model, safe='')}")
        return gateway.getresponse().status == http.HTTPStatus.OK
    return False
