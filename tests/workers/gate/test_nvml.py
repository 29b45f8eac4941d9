import os
from types import SimpleNamespace

import pynvml
import pytest

from slackwater.core.models import Controls
from slackwater.workers.gate import nvml
from slackwater.workers.gate.policy import SAMPLE_S, Gate, Reading, State
from slackwater.workers.gate.processes import OwnProcesses
from slackwater.workers.gate.ranks import ReplicaProbe, to_load
from tests.support.nvml import FakeLibrary

UUID = "GPU-second"
OURS, THEIRS, OURS_ON_THE_HOST = os.getpid(), 2**30, 2**30 + 1
GB = 1 << 30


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


def as_another_rank(gpu):
    """The probe of a replica whose first GPU is quiet, and whose second is `gpu`."""
    second = probe_of(gpu)
    return ReplicaProbe(SimpleNamespace(sample=lambda: Reading(0.0, 0.0)), lambda: [to_load(second.sample())])


def play(gpu, *spells, open_probe=probe_of):
    """Each spell is seconds, our queued load, the neighbour's, and optionally the memory that NVML's list leaves out.

    Gives the gate's states in each.
    """
    probe, gate, played = open_probe(gpu), Gate(lambda: gpu.now, "m"), []
    for seconds, ours, theirs, *unlisted_bytes in spells:
        gpu.unlisted_bytes = sum(unlisted_bytes)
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


@pytest.mark.parametrize(
    ("pids", "unlisted_bytes"),
    [([OURS_ON_THE_HOST, THEIRS], 0), ([OURS], GB), ([], 70 * GB)],
    ids=["an idle neighbour with a host pid", "an idle, unlisted neighbour", "an unlisted attached server"],
)
def test_looks_that_find_nobody_cost_at_most_a_twentieth(gpu, pids, unlisted_bytes):
    gpu.pids = pids
    (states,) = play(gpu, (600, 1, 0, unlisted_bytes))
    assert State.CLOSED not in states
    assert 0.95 < states.count(State.OPEN) / len(states) < 1


@pytest.mark.parametrize("open_probe", [probe_of, as_another_rank])
@pytest.mark.parametrize("theirs", [0.5, 1])
@pytest.mark.parametrize("pid", [OURS, OURS_ON_THE_HOST], ids=["own pid", "host pid"])
def test_a_neighbour_in_another_container_gets_a_gpu_that_we_keep_full(gpu, pid, theirs, open_probe):
    gpu.pids = [pid]
    alone, shared, after = play(gpu, (60, 1, 0), (14, 1, theirs, GB), (60, 1, 0), open_probe=open_probe)
    assert set(alone) == {State.OPEN}
    assert State.OPEN not in shared[round(2 / SAMPLE_S) - 1 :]
    assert shared[-1] is State.CLOSED
    assert set(after[round(4 / SAMPLE_S) - 1 :]) == {State.OPEN}


@pytest.mark.parametrize("open_probe", [probe_of, as_another_rank])
@pytest.mark.parametrize("loading_s", [0, 2, 5, 9])
@pytest.mark.parametrize(("pids", "server_bytes"), [([OURS], 0), ([], 70 * GB)], ids=["native", "unlisted server"])
def test_an_unlisted_neighbour_that_loads_before_it_computes_is_found_about_as_long_after(
    gpu, pids, server_bytes, loading_s, open_probe
):
    gpu.pids, both = pids, server_bytes + GB
    *_, busy = play(gpu, (20, 1, 0, server_bytes), (loading_s, 1, 0, both), (30, 1, 1, both), open_probe=open_probe)
    assert State.OPEN not in busy[round(max(loading_s, 4) / SAMPLE_S) :]


def test_an_unlisted_neighbour_that_has_long_been_idle_is_found_by_the_next_look(gpu):
    _, busy = play(gpu, (300, 1, 0, GB), (70, 1, 1, GB))
    assert State.OPEN not in busy[round((15 if gpu.period_s < 1 else 60) / SAMPLE_S) :]


@pytest.mark.parametrize("doubt", ["one pid for all", "no memory by process", "no memory in all"])
def test_a_list_that_cannot_be_checked_is_not_taken_for_complete(gpu, doubt):
    gpu.pids, gpu.per_process = [OURS] * (1 + (doubt == "one pid for all")), False
    if doubt == "no memory by process":
        gpu.process_bytes = pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
    if doubt == "no memory in all":
        gpu.memory_status = pynvml.NVML_ERROR_NOT_SUPPORTED
    assert play(gpu, (10, 1, 1))[0][-1] is State.CLOSED


def test_a_process_that_computes_and_renders_does_not_hide_anothers_memory(gpu):
    gpu.graphics_pids = [OURS]
    assert play(gpu, (10, 1, 1, GB))[0][-1] is State.CLOSED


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
