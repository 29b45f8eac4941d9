"""The gate of a replica with several devices."""

import threading
from types import SimpleNamespace

import pytest

from slackwater.core.models import Controls
from slackwater.workers.gate import ranks
from slackwater.workers.gate.policy import SAMPLE_S, Gate, Reading, State
from slackwater.workers.gate.ranks import BackgroundProbe, ReplicaProbe, to_load
from tests.support.services import wait_for

QUIET, TAKEN = Reading(0.0, 0.0, total=0.5), Reading(0.9, 0.9, full=True)


@pytest.mark.parametrize(
    ("readings", "state"),
    [
        ([QUIET, QUIET, None], State.OPEN),
        ([TAKEN, QUIET, QUIET], State.CLOSED),
        ([QUIET, None, TAKEN], State.CLOSED),
        ([None, TAKEN, QUIET], State.CLOSED),
    ],
)
def test_a_neighbour_on_any_device_closes_the_gate(readings, state):
    own, *others = readings
    probe, now = ReplicaProbe(SimpleNamespace(sample=lambda: own), lambda: list(map(to_load, others))), 0.0
    gate = Gate(lambda: now, "m")
    for step in range(20):
        now = step * SAMPLE_S
        gate.update(probe.sample(), Controls())
    assert gate.state is state


def test_devices_without_a_figure_are_unknown_and_not_idle():
    assert ReplicaProbe(SimpleNamespace(sample=lambda: None), lambda: [to_load(None)]).sample() is None


def test_a_probe_that_hangs_gives_no_figure_and_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(ranks, "_FRESH_S", 0.5)
    hangs = threading.Event()
    probe = BackgroundProbe(
        lambda: SimpleNamespace(sample=lambda: threading.Event().wait() if hangs.is_set() else TAKEN)
    )
    wait_for(lambda: probe.latest() == TAKEN)
    hangs.set()
    wait_for(lambda: probe.latest() is None)
