"""Fixtures for real services. Imports are inside them, so the engine's tests run on a host with only torch."""

import os
import shutil

import pytest

from tests.services import Postgres, Receiver, Redis

os.environ.setdefault("GOMP_SPINCOUNT", "4000")  # Threads that spin at a barrier take the cores of other tests.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it loads.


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
