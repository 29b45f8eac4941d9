"""Keeps a set of child processes running."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait

from slackwater.cli.child import Child
from slackwater.cli.roles import DRAINED, Ready
from slackwater.core.errors import SlackwaterError, StartupError

log = logging.getLogger(__name__)

FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 30.0
STEADY_AFTER_S = 30.0
"""After a child has been ready for this long, its restart backoff goes back to `FIRST_DELAY_S`."""
FIRST_START_TRIES = 3


@dataclass(eq=False)
class Service:
    """A supervised service, and the child that runs it now. A child's first message means that it is ready."""

    name: str
    spawn: Callable[[], Child]
    child: Child | None = None
    ready_at: float | None = None
    has_run: bool = False
    failures: int = 0
    start_at: float = 0.0
    warning: str | None = None


class Supervisor:
    def __init__(self, services: Sequence[Service]) -> None:
        self.services = list(services)
        """The services that have not drained."""

    @property
    def ready(self) -> bool:
        return all(service.ready_at is not None for service in self.services)

    def watch(self, timeout_s: float | None = None) -> None:
        """Start the services that are due, then wait for a message from a child and handle it.

        Raises `StartupError` for a service that cannot start for the first time. One that has run is retried for ever.
        """
        waits_s = [] if timeout_s is None else [timeout_s]
        for service in self.services:
            if service.child is None and (left_s := service.start_at - time.monotonic()) > 0:
                waits_s.append(left_s)
            elif service.child is None:
                service.child = service.spawn()
        running = [(service, service.child) for service in self.services if service.child]
        readable = wait([child.pipe for _, child in running], min(waits_s, default=None))
        for service, child in running:
            if child.pipe in readable:
                self._handle_message(service, child)

    def _handle_message(self, service: Service, child: Child) -> None:
        message = child.receive()
        if message == DRAINED:
            child.reap(wait_s=5)
            self.services.remove(service)
            log.info("The %s has drained.", service.name)
            return
        if message is not None and not isinstance(message, SlackwaterError):
            if service.has_run:
                log.info("The %s is running again.", service.name)
            service.ready_at, service.has_run = time.monotonic(), True
            service.warning = message.warning if isinstance(message, Ready) else None
            return
        exit_text = child.reap(wait_s=1)
        steady = service.ready_at is not None and time.monotonic() - service.ready_at > STEADY_AFTER_S
        service.child, service.ready_at, service.failures = None, None, 1 if steady else service.failures + 1
        if not service.has_run and (message is not None or service.failures >= FIRST_START_TRIES):
            raise StartupError(message or f"The {service.name} cannot start: it {exit_text}.")
        delay_s = min(FIRST_DELAY_S * 2 ** min(service.failures - 1, 16), LONGEST_DELAY_S)
        service.start_at = time.monotonic() + delay_s
        log.warning(
            "The %s %s and starts again in %g s.%s", service.name, exit_text, delay_s, f" {message}" * bool(message)
        )

    def stop(self, wait_s: float) -> None:
        children = [service.child for service in self.services if service.child]
        for child in children:
            child.terminate()
        deadline = time.monotonic() + wait_s
        for child in children:
            child.reap(wait_s=max(deadline - time.monotonic(), 0))
