import pytest

from tests.store.clock import Clock, at


@pytest.fixture
def clock(store, monkeypatch):
    """The store's clock, stopped at noon on a Monday."""
    return Clock(store, monkeypatch, at("2027-03-01T12:00:00Z"))
