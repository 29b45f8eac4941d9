from collections import Counter

import pytest

from slackwater.cli.on_demand.turns import WINDOW_S, Need, Turns
from slackwater.core.on_demand import WorkerUse

LOAD_S, TURN_S, DAY_S = 10, 300, 86_400
BACKLOG, CALL = Need(items=True), Need(sync=True)


def simulate(needs, use, seconds=DAY_S // 4):
    """Every model always has its need while it is not loaded. Gives each turn's model and length."""
    turns, history, now = Turns(idle_s=60, turn_s=TURN_S), [], 0
    turns.set_waiting(now, needs)
    while now < seconds:
        turns.take(model := turns.next_model())
        turn = turns.begin(now := now + LOAD_S, LOAD_S, needs[model])
        while True:
            now += 1
            turns.set_waiting(now, {other: need for other, need in needs.items() if other != model})
            turn.observe(now, use(model, now - turn.ready_at), has_ready_items=needs[model].items, may_run_queued=True)
            if turns.must_give_way(now, turn, shared=False):
                break
        history.append((model, now - turn.ready_at))
    return history


def working(_model, ran_s):
    return WorkerUse(has_items=True, finished_items=ran_s, queued_tokens=ran_s)


def one_call(_model, _ran_s):
    return WorkerUse(accepted_calls=1)


def test_models_with_endless_backlogs_take_whole_turns_in_order():
    history = simulate(dict.fromkeys("abc", BACKLOG), working)
    assert history[:7] == [(model, TURN_S) for model in "abcabca"]


def test_endless_live_calls_to_the_loaded_model_do_not_starve_a_backlog():
    def use(model, ran_s):
        return WorkerUse(sync_requests=5, accepted_calls=ran_s) if model == "live" else working(model, ran_s)

    history = simulate({"live": CALL, "queued": BACKLOG}, use)
    assert history[:4] == [("live", TURN_S), ("queued", 4 * LOAD_S)] * 2


def test_alternating_live_calls_spend_a_fifth_of_the_device_on_loading_after_a_first_burst():
    history = simulate(dict.fromkeys("ab", CALL), one_call)
    assert all(ran_s < LOAD_S for _, ran_s in history[:5])
    assert len(history) * LOAD_S <= (DAY_S / 4 + WINDOW_S) / 5 * 1.1


def test_alternating_live_calls_leave_a_backlog_every_second_turn():
    def use(model, ran_s):
        return (working if model == "queued" else one_call)(model, ran_s)

    history = simulate({"a": CALL, "b": CALL, "c": CALL, "queued": BACKLOG}, use)
    turns, seconds = Counter(model for model, _ in history), sum(ran_s for model, ran_s in history if model == "queued")
    assert turns["queued"] == len(history) // 2
    assert min(turns.values()) >= len(history) // 6
    assert seconds > DAY_S / 4 * 0.4


def test_a_live_call_goes_ahead_of_a_backlog_but_not_twice_in_a_row():
    turns = Turns(60, TURN_S)
    turns.set_waiting(0, {"queued": BACKLOG, "a": CALL, "b": CALL})
    order = []
    while model := turns.next_model():
        turns.take(model)
        order.append(model)
    assert order == ["a", "queued", "b"]


@pytest.mark.parametrize(("moving", "ran_s"), [(True, 1000), (False, TURN_S)])
def test_a_turn_lasts_until_an_item_has_finished_unless_the_items_stand_still(moving, ran_s):
    def use(_model, ran_s):
        return WorkerUse(has_items=True, finished_items=ran_s >= 1000, queued_tokens=ran_s * moving)

    assert simulate(dict.fromkeys("ab", BACKLOG), use, seconds=1)[0] == ("a", ran_s)


def test_a_model_waits_for_the_caller_that_was_told_to_come_back():
    history = simulate(dict.fromkeys("ab", CALL), lambda *_: WorkerUse(), seconds=1)
    assert history == [("a", 4 * LOAD_S)]


def test_a_backlog_does_not_take_the_device_in_the_pauses_of_a_conversation():
    def use(_model, ran_s):
        return WorkerUse(accepted_calls=1 + min(ran_s, 100) // 5)

    assert simulate({"chat": CALL, "queued": BACKLOG}, use, seconds=1) == [("chat", 100 + LOAD_S)]


def test_work_that_is_paused_does_not_keep_a_model_loaded():
    turns = Turns(idle_s=60, turn_s=TURN_S)
    turn, use = turns.begin(0, LOAD_S, BACKLOG), WorkerUse(has_items=True, flex_requests=1)
    turn.observe(50, use, has_ready_items=True, may_run_queued=True)
    turn.observe(100, use, has_ready_items=True, may_run_queued=False)
    assert (turns.is_unused(109, turn), turns.is_unused(110, turn)) == (False, True)
