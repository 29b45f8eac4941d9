import pytest

from slackwater.cli.on_demand.checks import fetch_on_demand
from slackwater.core.errors import StartupError
from slackwater.core.settings import FIRST_RUN_MODEL, Settings
from tests.support.models import folder_of


@pytest.fixture
def folder(tmp_path):
    for file in folder_of(FIRST_RUN_MODEL).iterdir():
        (tmp_path / file.name).symlink_to(file)
    return tmp_path


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_file_that_is_cut_short_is_refused(folder, name):
    fetch_on_demand(Settings(device="cpu"), str(folder), None)
    with (folder / name).open("rb") as file:
        start = file.read(100_000 if name.startswith("model") else 100)
    (folder / name).unlink()
    (folder / name).write_bytes(start)
    with pytest.raises(StartupError, match=name):
        fetch_on_demand(Settings(device="cpu"), str(folder), None)


@pytest.mark.parametrize(("share", "message"), [(None, "no GPU memory left"), (0.1, "have 0.1 GB of the GPU")])
def test_on_a_gpu_a_model_must_fit_in_what_the_always_on_models_leave(folder, monkeypatch, share, message):
    monkeypatch.setattr("slackwater.engine.models.fit.available_bytes", lambda _: 10**9)
    fetch_on_demand(Settings(device="cuda"), str(folder), 0.5)
    with pytest.raises(StartupError, match=message):
        fetch_on_demand(Settings(device="cuda"), str(folder), share)
