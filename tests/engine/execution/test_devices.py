"""A GPU that NVML shows and torch cannot use."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from slackwater.core.errors import StartupError
from slackwater.engine.execution import driver
from slackwater.engine.execution.devices import open_device
from tests.support.nvml import FakeLibrary


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return FakeLibrary("GPU-0", []).install(monkeypatch.setattr)


@pytest.mark.parametrize(
    ("cuda", "version", "words"),
    [
        ("13.0", "570.86.15", "580 or later, and this is 570.86.15. Update the driver, or install a CUDA 12 build"),
        ("12.8", "470.57.02", "525 or later, and this is 470.57.02. Update the driver."),
        (None, "580.65.06", "Install a CUDA build"),
        ("13.0", "580.65.06", "Check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_log_or_the_error_names_the_gpu_the_cause_and_the_fix(gpu, monkeypatch, caplog, cuda, version, words):
    gpu.driver = version
    monkeypatch.setattr(driver, "_torch_cuda_version", lambda: cuda)
    assert open_device("auto").kind == "cpu"
    with pytest.raises(StartupError, match="cannot use this machine's NVIDIA H100") as refused:
        open_device("cuda")
    assert words in str(refused.value)
    assert caplog.messages == [f"This model runs on the CPU, because {refused.value}"]


def test_a_driver_that_was_updated_without_a_reboot_is_named(gpu):
    gpu.init_status = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    assert "Reboot" in driver.explain_unused_gpu()


@pytest.mark.parametrize("case", ["no driver", "no GPU", "hidden", "--device cpu"])
def test_a_cpu_that_is_all_there_is_or_was_chosen_gets_no_warning(gpu, monkeypatch, caplog, case):
    gpu.count = int(case != "no GPU")
    if case == "no driver":
        gpu.init_status = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    if case == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert open_device("cpu" if case == "--device cpu" else "auto").kind == "cpu"
    assert not caplog.messages


def test_torchs_cuda_version_is_read_from_its_files():
    assert driver._torch_cuda_version() == torch.version.cuda


def test_a_gpu_older_than_torchs_kernels_is_refused(monkeypatch):
    gpu = SimpleNamespace(name="Tesla V100", uuid="0", major=7, minor=0)
    answers = {"is_available": True, "device_count": 1, "get_device_properties": gpu, "set_device": None}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a", "sm_100", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(StartupError, match=r"need compute capability 7\.5, and this GPU has 7\.0"):
        open_device("auto")
    gpu.minor = 5
    assert open_device("auto").kind == "cuda"
