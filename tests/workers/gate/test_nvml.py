import os

import pynvml
import pytest

from slackwater.core.models import Controls
from slackwater.workers.gate import nvml
from slackwater.workers.gate.policy import SAMPLE_S, Gate, State
from slackwater.workers.gate.processes import OwnProcesses
from tests.support.nvml import FakeLibrary

UUID = "GPU-second"
OURS, THEIRS, OURS_ON_THE_HOST = os.getpid(), 2**30, 2**30 + 1


class FakeGpu(FakeLibrary):
    """One time-sliced GPU, whose figure is renewed once a `period_s`."""

    def __init__(self, period_s):
        self.period_s, self.now, self.busy_s = period_s, 1000.0, 0.0
        super().__init__(UUID, [OURS])
        self.per_process, self._totals = True, []

    def advance(self, ours, theirs):
        """A neighbour's time slices stretch our kernels, so we count the time as ours all the same."""
        self.now += SAMPLE_S
        self.busy_s += ours * SAMPLE_S
        percent = round(100 * theirs / max(ours + theirs, 1))
        if self.per_process:
            self.samples = list(zip(self.pids + self.graphics_pids, (100 - percent, percent), strict=False))
        self._totals.append(min(ours + theirs, 1))
        if len(self._totals) * SAMPLE_S >= self.period_s:
            self.figure, self._totals = round(100 * sum(self._totals) / len(self._totals)), []


@pytest.fixture(params=[0.25, 1.0], ids=["quick figure", "slow figure"])
def gpu(request, monkeypatch):
    return FakeGpu(request.param).install(monkeypatch.setattr)


def probe_of(gpu, uuid=UUID):
    return nvml.NvmlProbe(uuid, lambda: gpu.busy_s, OwnProcesses(OURS), lambda: gpu.now)


def play(gpu, *spells):
    """Each spell is seconds, our queued load and the neighbour's. Gives the gate's states in each."""
    probe, gate, played = probe_of(gpu), Gate(lambda: gpu.now, "m"), []
    for seconds, ours, theirs in spells:
        played.append([])
        for _ in range(round(seconds / SAMPLE_S)):
            gpu.advance(ours if gate.open else 0, theirs)
            gate.update(probe.sample(), Controls())
            played[-1].append(gate.state)
    return played


def test_our_busy_time_is_taken_off_the_figure(gpu):
    probe = probe_of(gpu)
    for _ in range(12):
        gpu.advance(0.3, 0.4)
        reading = probe.sample()
    assert reading.least == pytest.approx(0.4)


@pytest.mark.parametrize("pid", [OURS, OURS_ON_THE_HOST], ids=["own pid", "host pid"])
def test_our_own_work_never_closes_the_gate_however_it_starts_and_stops(gpu, pid):
    gpu.pids = [pid]
    for states in play(gpu, (20, 1, 0), (3.25, 0, 0), (0.5, 1, 0), (2, 0, 0), (1.25, 1, 0), (5, 0.4, 0), (5, 0, 0)):
        assert set(states) == {State.OPEN}


@pytest.mark.parametrize("kind", ["pids", "graphics_pids"])
def test_per_process_samples_show_a_neighbour_behind_our_full_load(gpu, kind):
    getattr(gpu, kind).append(THEIRS)
    idle, busy, after = play(gpu, (20, 1, 0), (10, 1, 1), (10, 1, 0))
    assert set(idle) == {State.OPEN}
    assert set(busy[round(2 / SAMPLE_S) - 1 :]) == {State.CLOSED}
    assert set(after[round(3 / SAMPLE_S) - 1 :]) == {State.OPEN}


@pytest.mark.parametrize("doubt", ["host pids", "no samples", "none, and no error", "nonsense"])
def test_without_trustworthy_samples_a_pause_shows_the_neighbour(gpu, doubt):
    gpu.pids = [OURS_ON_THE_HOST if doubt == "host pids" else OURS, THEIRS]
    gpu.per_process = doubt == "host pids"
    gpu.no_samples_status = pynvml.NVML_ERROR_NOT_FOUND if doubt == "no samples" else pynvml.NVML_SUCCESS
    gpu.samples = [(0, 0), (THEIRS, 2**32 - 1)] * (doubt == "nonsense")
    (states,) = play(gpu, (10, 1, 1))
    assert State.OPEN not in states[round(2 / SAMPLE_S) - 1 :]
    assert states[-1] is State.CLOSED


def test_an_idle_neighbour_in_a_container_costs_only_brief_looks(gpu):
    gpu.pids = [OURS_ON_THE_HOST, THEIRS]
    (states,) = play(gpu, (120, 1, 0))
    assert State.CLOSED not in states
    assert states.count(State.OPEN) / len(states) > 0.85


def test_a_gpu_that_gives_no_figure_or_cannot_be_found_reads_as_unknown(gpu, caplog):
    gpu.figure_status = pynvml.NVML_ERROR_NOT_SUPPORTED
    assert probe_of(gpu).sample() is None
    assert probe_of(gpu, "MIG-slice").sample() is None
    assert caplog.text.count("no utilization figure") == 2


def test_a_mig_slice_is_found_by_the_uuid_that_cuda_gives_and_has_memory_but_no_load(gpu):
    gpu.uuid, gpu.figure_status = "MIG-second", pynvml.NVML_ERROR_NOT_SUPPORTED
    probe = probe_of(gpu)
    assert (probe.sample(), probe.memory()) == (None, (1, 10))


def test_a_lost_gpu_reads_as_unknown_and_is_logged_once(gpu, caplog):
    probe, gpu.figure_status = probe_of(gpu), pynvml.NVML_ERROR_GPU_IS_LOST
    for _ in range(3):
        gpu.advance(0, 0)
        assert probe.sample() is None
    assert caplog.text.count("lost the GPU") == 1


@pytest.mark.parametrize(("counted", "shown"), [(None, None), (42.0, 0.42), (float("nan"), None)])
def test_sm_activity_is_read_where_the_gpu_offers_it(gpu, counted, shown):
    gpu.sm_activity = counted
    probe = probe_of(gpu)
    gpu.advance(0, 0)
    assert probe.sample().sm_activity == shown
