"""`slackwater serve` and `slackwater worker`: they live as long as the service, so they import nothing heavy."""

import http.client
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import quote, urlsplit

from slackwater.cli import data_dir, network
from slackwater.cli.banner import banner
from slackwater.cli.child import Child
from slackwater.cli.replicas import instance_name, plan_on_demand, plan_replicas, with_torchrun_variables
from slackwater.cli.roles import EXIT_GRACE_S, Prepared, Replica
from slackwater.cli.supervisor import Service, Supervisor
from slackwater.core.errors import SlackwaterError, StartupError
from slackwater.core.local_server import ANY_ADDRESS, local_url
from slackwater.core.logs import start_logging
from slackwater.core.settings import Settings

log = logging.getLogger(__name__)

_READY_POLL_S = 0.1
_DRAINED_UNDER_SERVE = (
    "The %s stays down until `slackwater serve` is restarted. The gateway goes on: it answers polls and accepts "
    "submits, but a model with no other worker refuses live requests, and its batches wait."
)


def serve(settings: Settings, *, with_loader: bool = True) -> None:
    """Only `with_loader` can models be added at run time."""
    if (settings := with_torchrun_variables(settings, os.environ)).node_rank:
        return _ranks_only(settings)
    with (
        _until_stopped(settings),
        network.bind(settings) as listener,
        data_dir.lock(settings),
        instance_name(settings) as name,
    ):
        settings, replicas = replace(settings, port=listener.getsockname()[1]), plan_replicas(settings, name)
        devices = plan_on_demand(settings, name) if with_loader else []
        prepared = _prepare(settings, name, whole=True)
        network.listen(listener, settings)
        # The listener stays open here, so while a gateway restarts, clients wait instead of being refused.
        gateway = Service("gateway", partial(Child, "gateway", settings, listener.fileno(), fds=[listener.fileno()]))
        workers = _workers(settings, replicas, devices, prepared)

        def announce() -> bool:
            if ready := all(_is_ready(settings, model) for model in settings.always_on):
                assert prepared.admin_key is not None, "a whole installation has one"
                task = prepared.tasks.get(settings.served[0], "generate")
                warnings = sorted({each.warning for each in workers if each.warning})
                print(banner(settings, settings.served, prepared.admin_key, task, warnings), flush=True)
            return ready

        others = [gateway, Service("tasks process", partial(Child, "tasks", settings))]
        _supervise(settings, workers, others, announce)


def worker(settings: Settings) -> None:
    if (settings := with_torchrun_variables(settings, os.environ)).node_rank:
        return _ranks_only(settings)
    data_dir.create(settings)
    with _until_stopped(settings), instance_name(settings) as name:
        replicas = plan_replicas(settings, name)
        devices = plan_on_demand(settings, name) if settings.on_demand else []
        prepared = _prepare(settings, name, whole=False)
        settings = replace(settings, worker_host=settings.worker_host or network.address_towards_store(settings))
        _supervise(settings, _workers(settings, replicas, devices, prepared), [], lambda: True)


def _ranks_only(settings: Settings) -> None:
    """A host other than 0 has no worker, and so needs no database."""
    data_dir.create(settings)
    with _until_stopped(settings):
        (replica,) = plan_replicas(settings, name := f"host {settings.node_rank}")
        checkpoint = _prepare(settings, name, whole=False).checkpoints[replica.model]
        ranks = Service(
            f"group of ranks on host {settings.node_rank}", partial(Child, "host", settings, replica, checkpoint)
        )
        _supervise(settings, [ranks], [], lambda: True)


@contextmanager
def _until_stopped(settings: Settings) -> Iterator[None]:
    start_logging(settings.log_format, "supervisor")
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    # A second Ctrl-C cuts the orderly stop short. The children then end because their pipes close.
    with suppress(KeyboardInterrupt):
        yield


def _supervise(settings: Settings, workers: list[Service], others: list[Service], announce: Callable[[], bool]) -> None:
    """Run until a signal, or until all services have drained. Once all are ready, `announce` is tried till it works."""
    supervisor, announced = Supervisor([*workers, *others]), False
    try:
        while supervisor.services:
            announced = announced or (supervisor.ready and announce())
            before = set(supervisor.services)
            supervisor.watch(None if announced else _READY_POLL_S)
            for service in before.difference(supervisor.services) if others else ():
                log.warning(_DRAINED_UNDER_SERVE, service.name)
    except KeyboardInterrupt:
        log.info("Stopping once live requests have finished. Unfinished queued work goes back to the queue.")
    finally:
        supervisor.stop(settings.drain_s + EXIT_GRACE_S)


def _prepare(settings: Settings, instance: str, *, whole: bool) -> Prepared:
    child = Child("prepare", settings, whole, instance)
    try:
        message = child.receive()
    except KeyboardInterrupt:
        child.reap()
        raise
    exit_text = child.reap(wait_s=5)
    if isinstance(message, Prepared):
        return message
    raise message if isinstance(message, SlackwaterError) else StartupError(f"The start-up checks {exit_text}.")


def _workers(
    settings: Settings, replicas: Sequence[Replica], devices: Sequence[Replica], prepared: Prepared
) -> list[Service]:
    """A service for each always-on replica and, if on-demand models have any `devices`, their loader."""
    if settings.worker_host in ANY_ADDRESS and not settings.advertise_host:
        settings = replace(settings, advertise_host=network.address_towards_store(settings))
    workers = [
        Service(
            f"worker {each.name}",
            partial(Child, "attached", settings, each, os.getpid())
            if each.attachment
            else partial(Child, "worker", settings, each, prepared.checkpoints[each.model], os.getpid()),
        )
        for each in replicas
    ]

    def start_loader() -> Child:
        checkpoints = {model: prepared.checkpoints[model] for model in settings.on_demand}
        pairs = zip(replicas, workers, strict=True)
        starting = [replica.name for replica, worker in pairs if not (worker.has_run or replica.attachment)]
        return Child("loader", settings, devices, checkpoints, starting)

    return [*workers, Service("loader of on-demand models", start_loader)] if devices else workers


def _is_ready(settings: Settings, model: str) -> bool:
    address = urlsplit(local_url(settings)).netloc
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(address, timeout=2)) as gateway,
    ):
        gateway.request("GET", f"/health/ready?model={quote(model, safe='')}")
        return gateway.getresponse().status == http.HTTPStatus.OK
    return False
