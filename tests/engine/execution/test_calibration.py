from statistics import mean

import pytest

from slackwater.core.models import Device
from slackwater.engine.execution import calibration
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.weights import load_model
from slackwater.kernels.cpu.backend import CpuKernels
from tests.engine.tiny import TINY, save_tiny
from tests.support.models import MIXTURE_OF_EXPERTS, download


@pytest.fixture
def experts_touched(monkeypatch):
    """Calibrates a model, and gives the mean number of experts that a layer read, by the tokens in the step."""
    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    touched = {}

    class Counting(CpuKernels):
        def route(self, x, router):
            assignment = super().route(x, router)
            touched.setdefault(len(x), []).append(int((assignment.starts[1:] > assignment.starts[:-1]).sum()))
            return assignment

    def calibrate(name):
        checkpoint, kernels = fetch(name), Counting(1)
        model = load_model(checkpoint.config, WeightLoader(checkpoint.folder), kernels)
        calibration.measure(ModelRunner(model, kernels, 64, Device("cpu")), slots=64)
        return {tokens: mean(counts) for tokens, counts in touched.items()}

    return calibrate


def test_the_steps_that_are_timed_touch_more_experts_as_they_grow(tmp_path, experts_touched):
    touched = experts_touched(save_tiny(tmp_path, *TINY["granite-moe"]))
    assert touched[1] == 3 and touched[24] > 5


@pytest.mark.slow
def test_the_steps_that_are_timed_spread_over_a_trained_models_experts(experts_touched):
    """Eight sequences touch about 10 of its 32 experts with their first tokens, and over 20 with later ones."""
    download(MIXTURE_OF_EXPERTS)
    touched = experts_touched(MIXTURE_OF_EXPERTS)
    assert touched[1] == 8 and touched[8] > 18
