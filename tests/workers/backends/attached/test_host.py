"""Which device the gate watches for an attached server on this machine."""

import mmap
import os
import socket

import pytest

from slackwater.core.attachments import attachments
from slackwater.core.settings import Settings
from slackwater.workers.backends.attached import host
from tests.support.nvml import FakeLibrary

ON_THE_HOST = 2**30


@pytest.fixture
def open_probe(monkeypatch):
    """This process plays the server."""
    monkeypatch.setattr(host, "_ENGINES", ("",))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = Settings(attach=(f"m=http://127.0.0.1:{listener.getsockname()[1]}/v1",))
        yield lambda busy_s=lambda: 0.0: host.HostProbe(attachments(settings)[0], settings, os.getpid(), busy_s)


@pytest.mark.parametrize(
    ("pids", "gpus", "uses_cuda", "kind"),
    [
        ([os.getpid()], 2, True, "cuda"),
        ([ON_THE_HOST], 1, True, "cuda"),
        ([], 1, True, "cuda"),
        ([ON_THE_HOST], 2, True, "remote"),
        ([ON_THE_HOST], 1, False, "cpu"),
    ],
    ids=["listed", "host pid", "unlisted", "one of two GPUs", "on the CPU"],
)
def test_a_server_that_uses_cuda_is_never_taken_for_one_on_the_cpu(
    open_probe, monkeypatch, tmp_path, pids, gpus, uses_cuda, kind
):
    FakeLibrary("GPU-0", pids).install(monkeypatch.setattr).count = gpus
    (device_file := tmp_path / "nvidia-uvm").write_bytes(b"0")
    if uses_cuda:
        monkeypatch.setattr(host, "_CUDA_DEVICE_FILE", str(device_file))
    with device_file.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        assert open_probe().device.kind == kind


def test_another_containers_memory_puts_a_servers_full_gpu_in_doubt(open_probe, monkeypatch):
    gpu, busy_s = FakeLibrary("GPU-0", [os.getpid()]).install(monkeypatch.setattr), iter(range(0, 10**6, 1000))
    gpu.figure = 100
    probe = open_probe(lambda: next(busy_s))
    assert probe.sample().most == 0
    gpu.unlisted_bytes = 1 << 30
    assert probe.sample().most == 1
