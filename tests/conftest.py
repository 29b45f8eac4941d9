"""Fixtures for real services. Imports are inside them, so the engine's tests run on a host with only torch."""

import os
import shutil
from contextlib import ExitStack

import pytest

from tests.support.services import Postgres, Receiver, Redis

os.environ.setdefault("GOMP_SPINCOUNT", "4000")  # Threads that spin at a barrier take the cores of other tests.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it loads.
# The SDKs would send loopback calls through a proxy that the environment names.
os.environ["no_proxy"] = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), "127.0.0.1"]))


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """A new, empty database of each kind."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'slackwater.db'}"
    else:
        with request.getfixturevalue("postgres").database() as url:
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
def start(tmp_path):
    """Starts a site with the given settings, on SQLite unless they say otherwise."""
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
