import math

import pytest
import torch
from safetensors.torch import save_file

from slackwater.core.errors import StartupError
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import StoredTensor, WeightLoader
from slackwater.engine.models.weights import load_model
from slackwater.kernels import weights
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.reference import ReferenceKernels
from tests.engine.tiny import TINY, save_tiny


def test_a_slice_of_rows_and_columns_is_read_under_the_decoders_name(tmp_path):
    save_file({"model.text.w": (whole := torch.arange(24.0).reshape(4, 6))}, tmp_path / "model.safetensors")
    loader = WeightLoader(tmp_path, "text.")
    assert loader["model.w"].shape == (4, 6)
    assert torch.equal(loader["model.w"][1:3, 2:4], whole[1:3, 2:4])
    with pytest.raises(StartupError, match=r"lack model\.v"):
        loader["model.v"]


@pytest.mark.parametrize("kernels", [lambda: CpuKernels(1), lambda: ReferenceKernels("cpu", torch.float32)])
def test_a_model_loads_whole_from_slices_smaller_than_its_tensors(tmp_path, monkeypatch, kernels):
    checkpoint = fetch(save_tiny(tmp_path, *TINY["llama-llama3"][:2], {"vocab_size": 999, "intermediate_size": 400}))
    sizes, read = [], StoredTensor.__getitem__

    def recorded(self, index):
        sizes.append(math.prod((part := read(self, index)).shape))
        return part

    monkeypatch.setattr(weights, "SLICE_VALUES", 13_000)
    monkeypatch.setattr(StoredTensor, "__getitem__", recorded)
    load_model(checkpoint.config, WeightLoader(tmp_path), kernels())
    assert max(sizes) <= 13_000 and sum(sizes) >= checkpoint.config.parameters
