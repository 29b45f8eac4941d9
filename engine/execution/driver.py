"""Explains why torch cannot use a GPU that the machine has. It does not load torch, so any process may ask."""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import pynvml

_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


def explain_unused_gpu() -> str | None:
    """The cause and the fix, for when torch finds no GPU. None if there is none, or the operator has hidden them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        pynvml.nvmlInit()
        if not pynvml.nvmlDeviceGetCount():
            return None
        product = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return None
        return "torch cannot use this machine's GPU: the NVIDIA driver has changed since it was loaded. Reboot."
    return f"torch cannot use this machine's {product}: {_cause_and_fix(driver, _torch_cuda_version())}."


def _cause_and_fix(driver: str, cuda: str | None) -> str:
    if cuda is None:
        return "it is a build without CUDA. Install a CUDA build of the same version of torch"
    driver_major, oldest = int(driver.partition(".")[0]), _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)
    if driver_major < oldest:
        supported = [major for major, needed in _OLDEST_DRIVER.items() if needed <= driver_major]
        other_build = f", or install a CUDA {max(supported)} build of the same version of torch" if supported else ""
        return f"its CUDA {cuda} needs driver {oldest} or later, and this is {driver}. Update the driver{other_build}"
    return (
        f"CUDA {cuda} does not start on driver {driver}. Check CUDA_VISIBLE_DEVICES, and that a container has the "
        "driver's `compute` capability. `python -c 'import torch; torch.cuda.init()'` prints CUDA's own error"
    )


def _torch_cuda_version() -> str | None:
    spec = find_spec("torch")
    assert spec and spec.origin, "torch is a dependency"
    version: str | None = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return version
