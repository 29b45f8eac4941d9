import os
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from slackwater.core.models import Controls
from slackwater.workers.gate.cpu import CpuProbe
from slackwater.workers.gate.policy import SAMPLE_S, Gate, State
from slackwater.workers.gate.processes import OwnProcesses

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")


@contextmanager
def spinning(cpu):
    code = f"import os, time\nos.sched_setaffinity(0, [{cpu}])\nprint(flush=True)\nwhile time.process_time() < 90: pass"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.fixture
def cpu(monkeypatch):
    """The one CPU that the probe believes it may run on."""
    first = min(os.sched_getaffinity(0))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {first})
    return first


def reaches(probe, state):
    gate = Gate(time.monotonic, "m")
    for _ in range(round(60 / SAMPLE_S)):
        time.sleep(SAMPLE_S)
        gate.update(probe.sample(), Controls())
        if gate.state is state:
            return True
    return False


def test_a_real_busy_process_closes_the_gate(cpu):
    with spinning(cpu) as neighbour:
        own = OwnProcesses(os.getpid())
        del own.members[neighbour.pid]
        assert reaches(CpuProbe(own), State.CLOSED)


def test_a_busy_descendant_that_starts_later_is_not_a_neighbour(cpu):
    probe = CpuProbe(OwnProcesses(os.getpid()))
    with spinning(cpu) as ours:
        time.sleep(SAMPLE_S)
        probe.sample()
        process, started = psutil.Process(ours.pid), time.monotonic()
        used_s = process.cpu_times().user + process.cpu_times().system
        time.sleep(1)
        reading = probe.sample()
        share = (process.cpu_times().user + process.cpu_times().system - used_s) / (time.monotonic() - started)
    # The rest of its CPU may well be going to other programs on a busy machine.
    assert reading.full
    assert reading.least <= 1 - share * 0.7


def test_our_own_processes_are_a_process_its_descendants_and_the_named_servers(redis_server):
    with spinning(min(os.sched_getaffinity(0))) as child:
        assert {os.getpid(), child.pid} <= OwnProcesses(os.getpid()).members.keys()
        assert OwnProcesses(child.pid).members.keys() == {child.pid}
        assert redis_server.process.pid in OwnProcesses(child.pid, ["redis-server", "valkey-server"]).members


def test_steal_time_and_other_cpus_are_not_a_neighbour(monkeypatch):
    def times(user=0.0, idle=0.0, steal=0.0):
        return SimpleNamespace(user=user, nice=0.0, system=0.0, idle=idle, iowait=0.0, steal=steal)

    script = iter([[times(), times()], [times(user=100), times(user=10, idle=40, steal=50)]])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1})
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: next(script))
    assert CpuProbe(OwnProcesses(os.getpid())).sample().least == pytest.approx(0.2, abs=0.01)
