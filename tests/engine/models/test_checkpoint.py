"""What is refused, and when: `serve`, `models add` and `doctor` must agree. A folder plays the hub."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slackwater.cli.commands import doctor
from slackwater.cli.on_demand.checks import fetch_on_demand
from slackwater.cli.roles import prepare
from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings
from slackwater.engine.models.registry import parse_config
from slackwater.kernels.reference import ReferenceKernels
from tests.engine.models.test_parity import PROMPTS, assert_parity
from tests.engine.tiny import save_tiny

SHARD = "model-00001-of-00001.safetensors"
KINDS = ["full_attention", "sliding_attention", "full_attention"]


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def rename_tensors(folder, rename):
    tensors = load_file(folder / "model.safetensors")
    save_file({new: each for name, each in tensors.items() if (new := rename(name))}, folder / "model.safetensors")


def without_head(folder):
    rename_tensors(folder, lambda name: name.removeprefix("model.") if name.startswith("model.") else None)


def sharded_without_head(folder):
    without_head(folder)
    index = {"weight_map": dict.fromkeys(load_file((folder / "model.safetensors").rename(folder / SHARD)), SHARD)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def renamed(old, new):
    return lambda folder: (folder / old).rename(folder / new)


# Each fault, its refusal, and whether that comes before any weights are downloaded.
FAULTS = {
    "tekken": (renamed("tokenizer.json", "tekken.json"), "has only a tekken.json", True),
    "sentencepiece": (renamed("tokenizer.json", "tokenizer.model"), "has only a tokenizer.model", True),
    "tokenizer": (lambda folder: (folder / "tokenizer.json").write_text("{"), "no readable tokenizer.json", True),
    "tiktoken": (renamed("tokenizer.json", "tiktoken.model"), "tiktoken.model that is not Kimi's", True),
    "consolidated": (renamed("model.safetensors", "consolidated.safetensors"), "no model*.safetensors", True),
    "no head, in shards": (sharded_without_head, "without its output layer", True),
    "no head": (without_head, "without its output layer", False),
    "a layer short": (lambda folder: change_config(folder, num_hidden_layers=4), "lack model.layers.3", False),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_tiny(folder, "Mistral", torch.float16, {})
    tensors = {}
    for path in folder.glob("model*"):
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def cache(folder, tmp_path, monkeypatch):
    """Where downloads from the hub arrive."""

    def download(_, allow_patterns):
        for path in folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return cache

    def header(_, file):
        return SimpleNamespace(tensors=load_file(folder / file))

    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda _, file: (folder / file).exists())
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    return cache


def doctors_failures(settings):
    findings = doctor._or_failure(doctor._model(settings.model[0], settings))
    return [text for verdict, text in findings if verdict == "FAIL"]


def serves_refusal(settings):
    with pytest.raises(StartupError) as refusal:
        prepare._fetch(settings)
    return str(refusal.value)


@pytest.mark.parametrize("on_hub", [False, True], ids=["folder", "hub"])
@pytest.mark.parametrize("fault", FAULTS)
def test_serve_models_add_and_doctor_give_the_same_refusal(folder, cache, fault, on_hub):
    damage, sentence, before_download = FAULTS[fault]
    damage(folder)
    settings = Settings(model=(name := "maker/model" if on_hub else str(folder),), device="cpu")
    (failure,) = doctors_failures(settings)
    assert sentence in failure and not any(cache.glob("*.safetensors"))
    assert serves_refusal(settings) == failure
    with pytest.raises(StartupError) as refusal:
        fetch_on_demand(settings, name, None)
    assert str(refusal.value) == failure
    assert any(cache.glob("*.safetensors")) == (on_hub and not before_download)


def test_doctor_passes_a_good_model_without_a_download_and_fails_one_that_is_cut_short(folder, cache):
    assert doctors_failures(Settings(model=("maker/model",), device="cpu")) == []
    assert not any(cache.glob("*.safetensors"))
    assert doctors_failures(local := Settings(model=(str(folder),), device="cpu")) == []
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    assert doctors_failures(local) == [refusal := serves_refusal(local)] and "damaged" in refusal


def test_a_missing_shard_is_refused_and_an_index_beside_one_whole_file_is_ignored(folder):
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), SHARD)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert doctors_failures(settings := Settings(model=(str(folder),), device="cpu")) == []
    (folder / "model.safetensors").rename(folder / "model-other.safetensors")
    assert doctors_failures(settings) == [refusal := serves_refusal(settings)] and SHARD in refusal


@pytest.mark.parametrize(
    ("changes", "settings", "sentence"),
    [
        ({}, {"tensor_parallel": 2}, "an encoder runs on one device"),
        ({}, {"role": "prefill"}, "needs a model that generates text"),
        ({"hidden_size": 72 * 10**8}, {}, "for its weights in float32"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "a decoder that is quantized"),
    ],
)
def test_an_embedding_model_is_refused_alike(folder, changes, settings, sentence):
    change_config(folder, model_type="qwen3", architectures=["Qwen3ForCausalLM"], **changes)
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling", "path": "p"}]))
    (folder / "p").mkdir()
    (folder / "p/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    settings = Settings(model=(str(folder),), device="cpu", **settings)
    assert doctors_failures(settings) == [refusal := serves_refusal(settings)] and sentence in refusal


@pytest.mark.parametrize("family", ["Mistral", "Ministral"])
def test_layer_types_give_the_window_only_to_the_layers_that_they_name(tmp_path, family):
    name = save_tiny(tmp_path, "Ministral", torch.float32, {"sliding_window": 20, "head_dim": 32, "layer_types": KINDS})
    change_config(tmp_path, model_type=family.lower(), architectures=[f"{family}ForCausalLM"])
    assert_parity(name, ReferenceKernels("cpu", torch.float32), PROMPTS, 5e-4)


@pytest.mark.parametrize("family", ["Mistral", "Mixtral"])
def test_a_config_without_a_window_gets_transformers_default(family):
    theirs = getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"])
    raw = {key: value for key, value in theirs.to_dict().items() if key != "sliding_window"}
    assert {spec.sliding_window for spec in parse_config("m", raw).kv_cache} == {theirs.sliding_window}
