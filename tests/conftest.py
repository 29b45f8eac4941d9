"""Fixtures for real services. Imports are inside them, so the engine's tests run on a host with only torch."""

import gc
import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.services import Postgres, Receiver, Redis
from tests.support.startup import sitecustomize

os.environ.setdefault("GOMP_SPINCOUNT", "4000")  # Threads that spin at a barrier take the cores of other tests.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it loads.
# The SDKs would send loopback calls through a proxy that the environment names.
os.environ["no_proxy"] = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), "127.0.0.1"]))
_STARTUP = Path(sitecustomize.__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.getenv("PYTHONPATH")]))
# A shell makes its background jobs ignore Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Long files start first, and those that mostly wait run beside those that compute, so that no core idles at the end.
# The engine's tests come well after the kernels' tests, and so find every kernel compiled.
_FIRST = ("fleet/", "e2e/", "kernels/", "engine/models/test_vision", "workers/", "cli/", "app/", "engine/models/")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(f"tests/{prefix}") for prefix in _FIRST])


def pytest_collection_finish():
    gc.freeze()  # Later collections need not walk through everything that the test files have imported.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


def _migrate(url):
    from slackwater.core.settings import Settings
    from slackwater.store import Store

    Store.open(Settings(database_url=url)).close()


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    """The file of a migrated database. Copying it is quicker than migrating another."""
    path = tmp_path_factory.mktemp("template") / "slackwater.db"
    _migrate(f"sqlite:///{path}")
    return path


@pytest.fixture(scope="session")
def postgres_template(postgres):
    """The name of a migrated database."""
    with postgres.database() as url:
        _migrate(url)
        yield url.rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """A new database of each kind. It has no tables, unless the test also uses a fixture that would migrate it."""
    migrated = not {"store", "start"}.isdisjoint(request.fixturenames)
    if request.param == "sqlite":
        if migrated:
            shutil.copy(request.getfixturevalue("sqlite_template"), tmp_path)
        yield f"sqlite:///{tmp_path / 'slackwater.db'}"
    else:
        template = [request.getfixturevalue("postgres_template")] if migrated else []
        with request.getfixturevalue("postgres").database(*template) as url:
            yield url


@pytest.fixture
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture
def store(database_url):
    from slackwater.core.settings import Settings
    from slackwater.store import Store

    with Store.open(Settings(database_url=database_url)) as opened:
        yield opened


@pytest.fixture
def receiver():
    with Receiver() as listening:
        yield listening


@pytest.fixture
def quick_reports(monkeypatch):
    monkeypatch.setattr("slackwater.workers.reporter.REPORT_S", 0.1)


def _start_site(stack, **settings):
    from slackwater.core.settings import Settings
    from tests.support.sites import Site

    return Site(Settings(**settings), stack)


@pytest.fixture
def start(tmp_path, sqlite_template):
    """Starts a site with the given settings, on SQLite unless they say otherwise."""
    if not (tmp_path / sqlite_template.name).exists():
        shutil.copy(sqlite_template, tmp_path)
    with ExitStack() as stack:
        yield lambda **settings: _start_site(stack, data_dir=tmp_path, **settings)


@pytest.fixture
def site(start):
    return start()


@pytest.fixture
def site_on_each_database(database_url, start):
    return start(database_url=database_url)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One site with a worker for a whole module, for tests that leave nothing behind."""
    with ExitStack() as stack:
        site = _start_site(stack, data_dir=tmp_path_factory.mktemp("site"))
        site.backend = site.worker()
        yield site
