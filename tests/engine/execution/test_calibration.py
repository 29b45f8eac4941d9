from slackwater.core.models import Device
from slackwater.engine.execution import calibration
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.weights import load_model
from slackwater.kernels.cpu.backend import CpuKernels
from tests.engine.tiny import TINY, save_tiny


def test_the_steps_that_are_timed_touch_more_experts_as_they_grow(tmp_path, monkeypatch):
    checkpoint, touched = fetch(save_tiny(tmp_path, *TINY["granite-moe"])), {}

    class Counting(CpuKernels):
        def route(self, x, router):
            assignment = super().route(x, router)
            touched[len(x)] = int((assignment.starts[1:] > assignment.starts[:-1]).sum())
            return assignment

    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    kernels = Counting(1)
    model = load_model(checkpoint.config, WeightLoader(tmp_path), kernels)
    calibration.measure(ModelRunner(model, kernels, 64, Device("cpu")), slots=64)
    assert touched[1] == 3 and touched[24] > 5
