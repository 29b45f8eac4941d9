"""The fleet's commands that run in one process: `gateway`, `tasks`, `migrate` and `copy-database`."""

import logging
import signal
from dataclasses import replace

from slackwater.cli import data_dir, network
from slackwater.cli.keys import save_admin_key
from slackwater.core.errors import SlackwaterError
from slackwater.core.local_server import admin_key_path, local_url, read_admin_key
from slackwater.core.logs import start_logging
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.store.accounts.keys import new_key_secret
from slackwater.store.copy import copy_database

log = logging.getLogger(__name__)


def gateway(settings: Settings) -> None:
    from slackwater.cli.roles.gateway import run

    start_logging(settings.log_format, "gateway")
    listener = network.bind(settings)
    with Store.open(settings) as store:
        _set_up_admin_key(settings, store)
    network.listen(listener, settings)
    url = local_url(replace(settings, port=listener.getsockname()[1]))
    # uvicorn raises the signal again once it has drained. Ignoring it lets the command exit with status 0.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    run(lambda _: log.info("The gateway is ready at %s", url), settings, listener.detach())


def _set_up_admin_key(settings: Settings, store: Store) -> None:
    """Of several gateways that were given no key, only the first makes one."""
    if settings.admin_key:
        store.keys.set_admin(settings.admin_key)
        return
    data_dir.create(settings)
    key = read_admin_key(settings) or new_key_secret()
    if store.keys.set_first_admin(key):
        save_admin_key(settings, key)
        log.info("This installation had no admin key. It has one now, in %s", admin_key_path(settings))


def tasks(settings: Settings) -> None:
    from slackwater.cli.roles.tasks import run

    start_logging(settings.log_format, "tasks")
    Store.open(settings).close()
    signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    run(lambda _: log.info("The tasks are running."), settings)


def migrate(settings: Settings) -> None:
    with Store(settings.store_url, settings.redis_url) as store:
        before = store.migrate()
    if before.found is None:
        print("The database was empty, so a new installation was created in it, with no keys or batches.")
    elif before.found != before.newest:
        print(f"The schema was upgraded from {before.found} to {before.newest}. The database is up to date.")
    else:
        print("The database is up to date.")


def copy(settings: Settings) -> None:
    here = replace(settings, database_url=None)
    if not (settings.data_dir / "slackwater.db").is_file():
        raise SlackwaterError(f"There is no slackwater.db in {settings.data_dir}; name its folder with --data-dir.")
    if not (settings.database_url or "").startswith("postgres"):
        raise SlackwaterError("The copy goes into PostgreSQL; set SLACKWATER_DATABASE_URL to an empty database.")
    with Store(here.store_url) as source:
        if source.schema().found is None:
            raise SlackwaterError(f"The slackwater.db in {settings.data_dir} is empty, so there is nothing to copy.")
    with (
        data_dir.lock(settings),
        Store.open(here) as source,
        Store.open(settings) as target,
        target.database.explain_errors("copy into"),
    ):
        copy_database(source.database, target.database, lambda table, count: print(f"{count:>12,} {table}", flush=True))
    print("Copied. Start Slackwater with this database URL; the SQLite file is no longer needed.")
