"""What `doctor` says of a GPU host. Stand-in programs play the process that opens the device, and the compiler."""

import sys

import pytest

from slackwater.cli import toolchain
from slackwater.cli.commands import doctor
from slackwater.core.settings import Settings
from tests.support.nvml import FakeLibrary


def findings(monkeypatch, opened, **settings):
    monkeypatch.setattr(doctor, "_OPEN_DEVICE", f"print({opened!r})")
    return list(doctor._devices(Settings(model=("m",), **settings)))


def failures(monkeypatch, opened="cuda GPU 0", **settings):
    return [text for verdict, text in findings(monkeypatch, opened, **settings) if verdict == "FAIL"]


@pytest.fixture
def host(monkeypatch, tmp_path):
    """One folder is the PATH and the include folder of a host that has all that Triton needs."""
    (tmp_path / "Python.h").touch()
    (tmp_path / "gcc").write_text("#!/bin/sh\n")
    (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(toolchain, "_python_include_dir", lambda: tmp_path)
    return tmp_path


def test_a_gpu_that_torch_cannot_use_fails_unless_the_cpu_was_chosen(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    FakeLibrary("GPU-0", []).install(monkeypatch.setattr)
    (failure,) = failures(monkeypatch, "cpu the CPU")
    assert "torch cannot use this machine's NVIDIA H100" in failure
    assert not failures(monkeypatch, "cpu the CPU", device="cpu")


def test_a_complete_host_passes(monkeypatch, host):
    assert [verdict for verdict, _ in findings(monkeypatch, "cuda GPU 0")] == ["ok", "ok"]


@pytest.mark.parametrize(("file", "package"), [("Python.h", f"python3.{sys.version_info.minor}-dev"), ("gcc", "gcc")])
def test_the_package_that_triton_lacks_is_named_only_where_triton_runs(monkeypatch, host, file, package):
    (host / file).unlink()
    (failure,) = failures(monkeypatch)
    assert f"install {package}" in failure
    assert not failures(monkeypatch, gpu_kernels="reference")
    assert not failures(monkeypatch, "cpu the CPU", device="cpu")


def test_a_compiler_without_the_c_library_or_a_wrong_cc_is_named(monkeypatch, host):
    (host / "gcc").write_text("#!/bin/sh\necho 'stdlib.h: No such file' >&2; exit 1\n")
    assert "(stdlib.h: No such file): install libc6-dev" in failures(monkeypatch)[0]
    monkeypatch.setenv("CC", "gone")
    assert "CC is 'gone'" in failures(monkeypatch)[0]
