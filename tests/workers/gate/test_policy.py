import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.models import Controls
from slackwater.workers.gate.policy import CLOSE_AFTER_S, SAMPLE_S, Gate, Reading, State

QUIET, BUSY = Reading(0.0, 0.0), Reading(0.5, 0.5)
HIDDEN = Reading(0.0, 1.0, full=True)


class World:
    """A clock and a probe, both moved by hand."""

    def __init__(self, **controls):
        self.now, self.reading, self.controls = 0.0, QUIET, Controls(**controls)
        self.gate = Gate(lambda: self.now, "m")

    def run(self, seconds, reading, *, once_paused=...):
        """The gate's state after each sample. `once_paused` is what the probe sees without our load."""
        states = []
        for _ in range(round(seconds / SAMPLE_S)):
            self.now += SAMPLE_S
            self.reading = reading if self.gate.open or once_paused is ... else once_paused
            self.gate.update(self.reading, self.controls)
            states.append(self.gate.state)
        return states


def test_it_closes_within_two_seconds_opens_within_three_and_says_so(caplog):
    caplog.set_level(logging.INFO)
    world = World()
    assert world.run(2 - SAMPLE_S, BUSY)[-1] is State.CLOSED
    assert world.run(3 - SAMPLE_S, QUIET)[-1] is State.OPEN
    assert caplog.messages == [
        "Queued work for m is paused: other programs are using 50% of the device.",
        "Queued work for m resumes: other programs have left the device.",
    ]


def test_blips_do_not_close_it_and_lulls_do_not_open_it():
    world = World()
    for _ in range(5):
        assert set(world.run(1.25, Reading(1.0, 1.0)) + world.run(0.25, QUIET)) == {State.OPEN}
    world.run(2, BUSY)
    for _ in range(5):
        assert set(world.run(1.5, QUIET) + world.run(0.25, BUSY)) == {State.CLOSED}


def test_load_between_the_thresholds_changes_nothing():
    world, between = World(gate_close=0.4, gate_open=0.1), Reading(0.25, 0.25)
    assert set(world.run(30, between)) == {State.OPEN}
    world.run(2, BUSY)
    assert set(world.run(30, between)) == {State.CLOSED}


def test_a_missing_figure_is_not_quiet_but_cannot_hold_the_queue_for_ever():
    world = World()
    assert set(world.run(30, None)) == {State.OPEN}
    world.run(2, BUSY)
    assert set(world.run(9, None)) == {State.CLOSED}
    assert world.run(2, None)[-1] is State.OPEN


def test_a_threshold_of_one_opens_it_at_once_and_it_never_even_looks():
    world = World()
    world.run(2, BUSY)
    world.controls = Controls(gate_close=1)
    assert set(world.run(5, Reading(1.0, 1.0)) + world.run(30, HIDDEN)) == {State.OPEN}


def test_a_pause_to_look_finds_a_hidden_neighbour_and_queued_work_stays_paused():
    states = World().run(10, HIDDEN, once_paused=BUSY)
    assert State.OPEN not in states[round(2 / SAMPLE_S) - 2 :]
    assert states[-1] is State.CLOSED


@pytest.mark.parametrize(("once_paused", "most_lost"), [(QUIET, 0.02), (HIDDEN, 0.045), (None, 0.02)])
def test_looks_that_find_nobody_are_brief_and_rare(once_paused, most_lost):
    states = World().run(300, HIDDEN, once_paused=once_paused)
    assert State.CLOSED not in states
    assert 0 < states.count(State.LOOKING) / len(states) <= most_lost


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 12), st.floats(0, 1)), max_size=30))
def test_whatever_the_load_it_never_flaps(spells):
    world, changed_at, was_open = World(), 0.0, True
    for samples, load in spells:
        for _ in range(samples):
            world.run(SAMPLE_S, Reading(load, load))
            if world.gate.open != was_open:
                assert world.now - changed_at >= CLOSE_AFTER_S
                changed_at, was_open = world.now, world.gate.open
