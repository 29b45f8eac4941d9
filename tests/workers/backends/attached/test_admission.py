from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.workers.backends.attached.admission import AdmissionController
from slackwater.workers.backends.attached.discovery import Load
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
