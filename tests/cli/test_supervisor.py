import pytest

from slackwater.cli import supervisor
from slackwater.cli.child import Child
from slackwater.cli.supervisor import Service, Supervisor
from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings


def crashing():
    return Child("no_such_role", Settings())


def test_a_child_that_never_comes_up_is_given_up(monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_DELAY_S", 0.01)
    watching = Supervisor([Service("gateway", crashing)])
    with pytest.raises(StartupError, match="The gateway cannot start: it exited with status 1"):
        for _ in range(20):
            watching.watch()


def test_a_child_that_has_run_is_retried_with_longer_and_longer_delays(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "FIRST_DELAY_S", 0.01)
    monkeypatch.setattr(supervisor, "LONGEST_DELAY_S", 0.05)
    watching = Supervisor([Service("gateway", crashing, has_run=True)])
    while len(caplog.records) < 5:
        watching.watch()
    assert [message.split()[-2] for message in caplog.messages] == ["0.01", "0.02", "0.04", "0.05", "0.05"]
