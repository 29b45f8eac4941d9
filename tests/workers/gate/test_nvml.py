import os
from types import SimpleNamespace

import pynvml
import pytest

from slackwater.core.models import Controls
from slackwater.workers.gate import nvml
from slackwater.workers.gate.family import Family
from slackwater.workers.gate.policy import SAMPLE_S, Gate, State

UUID = "GPU-second"
OURS, THEIRS, OURS_ON_THE_HOST = os.getpid(), 2**30, 2**30 + 1


class FakeNvml:
    """The pynvml module over one time-sliced GPU, whose figure is renewed once a `period_s`."""

    NVMLError = pynvml.NVMLError

    def __init__(self, period_s):
        self.period_s, self.now, self.busy_s = period_s, 1000.0, 0.0
        self.pids, self.supported, self.per_process = [OURS], True, True
        self.figure, self.their_share, self._totals = 0, 0.0, []

    def advance(self, ours, theirs):
        """A neighbour's time slices stretch our kernels, so we count the time as ours all the same."""
        self.now += SAMPLE_S
        self.busy_s += ours * SAMPLE_S
        self.their_share = theirs / max(ours + theirs, 1)
        self._totals.append(min(ours + theirs, 1))
        if len(self._totals) * SAMPLE_S >= self.period_s:
            self.figure, self._totals = round(100 * sum(self._totals) / len(self._totals)), []

    def nvmlInit(self):
        pass

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid != UUID:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def nvmlDeviceGetUtilizationRates(self, handle):
        if not self.supported:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=self.figure, memory=0)

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [SimpleNamespace(pid=pid) for pid in self.pids]

    def nvmlDeviceGetProcessUtilization(self, handle, since_us):
        if not self.per_process:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        shares = zip(self.pids, (1 - self.their_share, self.their_share), strict=False)
        return [SimpleNamespace(pid=pid, timeStamp=since_us + 1, smUtil=round(100 * share)) for pid, share in shares]


@pytest.fixture(params=[0.25, 1.0], ids=["quick figure", "slow figure"])
def gpu(request, monkeypatch):
    monkeypatch.setattr(nvml, "pynvml", fake := FakeNvml(request.param))
    return fake


def probe_of(gpu, uuid=UUID):
    return nvml.NvmlProbe(uuid, lambda: gpu.busy_s, Family(OURS), lambda: gpu.now)


def play(gpu, *spells):
    """Each spell is seconds, our queued load and the neighbour's. Gives the gate's states in each."""
    gate, played = Gate(probe_of(gpu), lambda: gpu.now, "m"), []
    for seconds, ours, theirs in spells:
        played.append([])
        for _ in range(round(seconds / SAMPLE_S)):
            gpu.advance(ours if gate.open else 0, theirs)
            gate.update(Controls())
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


def test_per_process_samples_show_a_neighbour_behind_our_full_load(gpu):
    gpu.pids = [OURS, THEIRS]
    idle, busy, after = play(gpu, (20, 1, 0), (10, 1, 1), (10, 1, 0))
    assert set(idle) == {State.OPEN}
    assert set(busy[round(2 / SAMPLE_S) - 1 :]) == {State.CLOSED}
    assert set(after[round(3 / SAMPLE_S) - 1 :]) == {State.OPEN}


@pytest.mark.parametrize("doubt", ["host pids", "no samples"])
def test_without_trustworthy_samples_a_pause_shows_the_neighbour(gpu, doubt):
    gpu.pids = [OURS_ON_THE_HOST if doubt == "host pids" else OURS, THEIRS]
    gpu.per_process = doubt != "no samples"
    (states,) = play(gpu, (10, 1, 1))
    assert State.OPEN not in states[round(2 / SAMPLE_S) - 1 :]
    assert states[-1] is State.CLOSED


def test_an_idle_neighbour_in_a_container_costs_only_brief_looks(gpu):
    gpu.pids = [OURS_ON_THE_HOST, THEIRS]
    (states,) = play(gpu, (120, 1, 0))
    assert State.CLOSED not in states
    assert states.count(State.OPEN) / len(states) > 0.85


def test_a_gpu_that_gives_no_figure_or_cannot_be_found_reads_as_unknown(gpu, caplog):
    gpu.supported = False
    assert probe_of(gpu).sample() is None
    assert probe_of(gpu, "MIG-slice").sample() is None
    assert caplog.text.count("no utilization figure") == 2
