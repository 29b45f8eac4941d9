import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.workers.backends.attached.admission import AdmissionController
from slackwater.workers.backends.attached.gauges import Load
from slackwater.workers.backends.attached.tracking import TrackedRequest


class Rig:
    """A server whose step takes `gap_s(requests)`, and gives each of them a token."""

    def __init__(self, gap_s=lambda requests: 0.01 * requests, slots=16, gauges=True, **controls):
        self.now, self.direct, self.kv_share, self.requests = 0.0, 0, 0.0, []
        self.gap_s, self.gauges = gap_s, gauges
        self.admission = AdmissionController(slots, lambda: self.now)
        self.admission.controls = Controls(**controls)

    def add(self, tier=Tier.BATCH, count=1, **fields):
        for _ in range(count):
            self.requests.append(request := TrackedRequest(tier, **fields))
            self.admission.add(request)
        return request

    def end(self, request):
        self.requests.remove(request)
        self.admission.remove(request)

    def running(self, *tiers):
        return [request for request in self.requests if request.running and request.tier in (tiers or Tier)]

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            running = self.running()
            self.now += self.gap_s(max(len(running) + self.direct, 1))
            for request in running:
                if request.running:
                    self.admission.on_tokens(request, 1)
            self.admission.observe(
                self.now, Load(len(self.running()) + self.direct, self.kv_share) if self.gauges else None
            )

    def learn(self):
        for count in (1, 1, 2, 4, 8):
            self.add(count=count)
            self.run(5)


def test_queued_work_is_piggybacked_only_as_far_as_it_is_measured_to_be_free():
    for gap_s, piggybacked in ((lambda n: 0.03 * n, 0), (lambda n: 0.03 * max(n / 8, 1), 7)):
        (rig := Rig(gap_s)).learn()
        assert len(rig.running()) == 16
        live = rig.add(Tier.SYNC)
        assert len(rig.running(Tier.BATCH)) == piggybacked
        rig.end(live)
        rig.run(1)
        assert piggybacked + 1 <= len(rig.running()) <= piggybacked + 3  # Steps stay short for a minute.
        rig.run(60)
        assert len(rig.running()) == 16


class SteadyRig(Rig):
    """Live streams that never stop, and an endless backlog. A request's first step also takes its prefill's time."""

    def __init__(self, streams, direct=0, queued_tokens=40, live_prefill_s=0.0, **controls):
        super().__init__(lambda requests: 0.02 + 0.002 * requests, slots=64, min_share=0, **controls)
        self.direct, self.left = direct, {}
        self.tokens = {Tier.SYNC: 50, Tier.BATCH: queued_tokens}
        self.prefill_s = {Tier.SYNC: live_prefill_s, Tier.BATCH: 0.05}
        self.admission.observe(0, Load(direct, 0))
        for stream in range(streams):
            self.left[self.add(Tier.SYNC)] = 50 * (stream + 1) // streams
        self.add(count=40)

    def measure(self, seconds):
        """Milliseconds per live token, and queued tokens a second."""
        began, steps, queued_tokens = self.now, 0, 0
        while self.now < began + seconds:
            running, steps = self.running(), steps + 1
            self.now += self.gap_s(len(running) + self.direct)
            self.now += sum(self.prefill_s[each.tier] for each in running if each.token_at is None)
            for request in running:
                if request.running and request.started_at < self.now:
                    self.admission.on_tokens(request, 1)
                    queued_tokens += request.queued
                    self.left[request] = self.left.get(request, self.tokens[request.tier]) - 1
                    if not self.left[request]:
                        self.end(request)
                        self.add(request.tier)
            self.admission.observe(self.now, Load(len(self.running()) + self.direct, 0))
        return 1000 * (self.now - began) / steps, queued_tokens / (self.now - began)


@pytest.mark.parametrize(
    "traffic",
    [
        {"streams": 4},
        {"streams": 1, "slack": 0},
        {"streams": 0, "direct": 4, "slack": 0},
        {"streams": 4, "queued_tokens": 10_000, "live_prefill_s": 0.15},
    ],
    ids=["short items", "one stream", "direct traffic", "live prefills beside long items"],
)
def test_queued_work_fills_the_time_of_steady_live_tokens_up_to_the_target(traffic):
    (rig := SteadyRig(token_target_ms=70, **traffic)).measure(15)
    token_ms, queued_per_s = rig.measure(20)
    assert 0.9 * 70 <= token_ms <= 1.05 * 70 and queued_per_s > 150


def test_the_target_follows_a_server_that_slows_down_and_leaves_no_debt_when_it_is_cleared():
    (rig := SteadyRig(4, token_target_ms=70, slack=0.3)).measure(15)
    rig.gap_s = lambda requests: 0.03 + 0.004 * requests
    rig.measure(15)
    assert rig.measure(15)[0] <= 1.05 * 70
    rig.admission.controls = Controls(slack=0.3, min_share=0)
    rig.measure(5)
    assert rig.measure(10)[1] > 0


def test_a_target_that_live_traffic_alone_misses_leaves_what_slack_allows():
    for slack, piggybacked in ((0, 0), (0.05, 7)):
        (rig := Rig(lambda n: 0.03 * max(n / 8, 1), slack=slack, token_target_ms=10)).learn()
        rig.add(Tier.SYNC)
        assert len(rig.running(Tier.BATCH)) == piggybacked


def test_estimates_come_from_measured_batch_sizes_and_need_live_traffic():
    (rig := Rig(lambda requests: 0.02 + 0.01 * requests)).learn()
    assert rig.admission.target_estimates() == ()
    rig.add(Tier.SYNC)
    expected = [(30, 0), (40, 1 / 0.04), (60, 3 / 0.06), (100, 7 / 0.1), (170, 14 / 0.17)]
    assert list(rig.admission.target_estimates()) == [pytest.approx(each, rel=0.02) for each in expected]


def test_with_no_gauges_a_slowdown_stops_queued_work_until_it_has_passed():
    (rig := Rig(gauges=False)).add()
    rig.run(10)
    rig.direct = 1
    rig.run(1)
    assert not rig.running()
    rig.direct = 0
    rig.run(3)
    assert rig.running()


def test_a_full_cache_admits_nothing_more():
    (rig := Rig()).add()
    rig.kv_share = 0.95
    rig.run(1)
    rig.add(count=3)
    rig.run(1)
    assert len(rig.running()) == 1


def test_a_starved_request_runs_to_its_end_and_the_next_waits_for_its_share():
    rig = Rig(max_wait_s=5, min_share=0.1)
    rig.add(Tier.SYNC)
    first, second = rig.add(resumable=False), rig.add()
    rig.run(4.9)
    assert not first.running
    rig.run(1.1)
    rig.add(Tier.SYNC)
    assert rig.running(Tier.BATCH) == [first]
    rig.end(first)
    rig.run(8)
    assert not second.running
    rig.run(2)
    assert second.running


def test_flex_takes_a_slot_from_a_batch():
    (rig := Rig(slots=2)).add(count=2)
    rig.run(1)
    assert rig.add(Tier.FLEX).running and len(rig.running()) == 2


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from([*Tier, "end", "run", "direct", "refused"]), st.integers(0, 9)), max_size=40))
def test_strict_priority_holds_and_the_server_never_stays_idle(events):
    rig = Rig(slots=4, slack=0, min_share=0)
    for event, number in events:
        if isinstance(event, Tier):
            rig.add(event)
        elif event == "run":
            rig.run(number / 10)
        elif event == "direct":
            rig.direct = number % 2
            rig.run(1.2)
            assert not (rig.direct and rig.running(Tier.BATCH, Tier.FLEX))
        elif event == "end" and rig.requests:
            rig.end(rig.requests[number % len(rig.requests)])
        elif queued := rig.running(Tier.BATCH):
            rig.admission.on_refused(queued[0])
        assert len(rig.running(Tier.BATCH, Tier.FLEX)) <= (0 if rig.running(Tier.SYNC) else 5)
    for live in rig.running(Tier.SYNC):
        rig.end(live)
    rig.direct = 0
    rig.run(3)
    assert len(rig.running()) >= min(len(rig.requests), 1)


def test_gauges_that_follow_steps_show_a_direct_request_just_after_our_own_have_ended():
    for follow_steps in (False, True):
        rig = Rig(lambda requests: 0.03, slack=0)
        rig.admission = AdmissionController(16, lambda: rig.now, gauges_follow_steps=follow_steps)  # noqa: B023
        last = rig.add(count=4)
        rig.run(2)
        rig.end(last)
        rig.direct = 1
        rig.run(0.2)
        assert rig.admission.expects_direct == follow_steps


def test_queued_prefills_go_one_at_a_time_while_the_latest_live_requests_were_direct():
    (rig := Rig(lambda requests: 0.001)).direct = 1
    rig.run(0.1)
    rig.direct = 0

    def prefills_at_once():
        for _ in range(4):
            request = rig.add()
            rig.run(0.1)
            rig.end(request)
        rig.add(count=2)
        count = len(rig.running())
        for request in list(rig.requests):
            rig.end(request)
        return count

    rig.run(2)
    assert prefills_at_once() == 1
    for _ in range(8):
        rig.end(rig.add(Tier.SYNC))
    assert prefills_at_once() == 2


@pytest.mark.parametrize("late_s", [-0.2, 0, 0.2])
def test_direct_requests_that_the_gauges_hide_are_noticed_in_the_count_of_finished_ones(late_s):
    """One of ours ends each second, and the server counts it `late_s` later. We abort every fifth."""
    rig, counted_at = Rig(), [second + 0.5 + late_s for second in range(100) if second % 5]
    for tick in range(1000):
        rig.now = tick / 10
        if tick % 10 == 5:
            rig.end(rig.add())
        if tick % 3 == 0:
            direct = max(tick - 700, 0) // 20
            rig.admission.observe(rig.now, Load(0, 0, 900 + sum(at <= rig.now for at in counted_at) + direct))
            assert not rig.admission.expects_direct or direct
    assert rig.admission.expects_direct
