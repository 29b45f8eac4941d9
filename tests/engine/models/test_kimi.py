"""Kimi K2.5 as it is shipped: a tiny checkpoint against transformers, and the real config without its weights."""

import gc
import json
import shutil
from dataclasses import replace
from functools import cache
from types import FunctionType, ModuleType

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import save_file

from slackwater.core.errors import StartupError
from slackwater.core.requests import GenerateRequest, Image
from slackwater.engine.execution.vision_encoder import VisionEncoder
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.inputs import ImageFile, ImageInput
from slackwater.engine.models.checkpoint import fetch, read_config
from slackwater.engine.models.vision import kimi_k25
from slackwater.engine.models.vision.kimi_k25 import KimiK25
from slackwater.engine.models.weights import load_model
from slackwater.kernels.reference import ReferenceKernels
from tests.engine import kimi
from tests.engine.harness import Rig, request
from tests.engine.models.test_parity import BLOCKS, KERNELS, RecordingRunner
from tests.support.services import wait_for
from tests.support.serving import slackwater

SIZES = [(150, 70), (30, 101)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    weights = kimi.save_tiny_kimi(folder := tmp_path_factory.mktemp("kimi"))
    return fetch(str(folder)), weights


@pytest.fixture(scope="module")
def reference(tiny, tmp_path_factory):
    """transformers renames the tensors itself. It takes the vision sizes under other names than Moonshot's."""
    folder, config = tmp_path_factory.mktemp("reference"), kimi.TINY_CONFIG
    vision = {key.removeprefix("vt_").removeprefix("init_"): value for key, value in config["vision_config"].items()}
    text = {key: value for key, value in config["text_config"].items() if key != "quantization_config"}
    sizes = {"projection_hidden_size": vision["hidden_size"], "image_token_id": config["media_placeholder_token_id"]}
    kimi.save_configs(folder, config | sizes | {"text_config": text, "vision_config": vision})
    save_file(tiny[1], folder / "model.safetensors")
    kind = transformers.Kimi_K25ForConditionalGeneration
    model, problems = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values())
    return model


@pytest.mark.parametrize("kernels", KERNELS)
@torch.inference_mode()
def test_logits_with_two_images_match_transformers(tiny, reference, kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(kimi_k25, "_BLOCK_PATCHES", 20)
    checkpoint, rng = tiny[0], np.random.default_rng(0)
    images = [rng.integers(0, 256, (height, width, 3), np.uint8) for width, height in SIZES]
    files = tuple(ImageFile(tmp_path / f"{index}.png", size, False) for index, size in enumerate(SIZES))
    for image, file in zip(images, files, strict=True):
        PIL.Image.fromarray(image).save(file.path)
    asked = GenerateRequest([{"role": "user", "content": "Same tide?"}], images=(Image("", 0, 0), Image("", 0, 4)))
    prompt = Tokenizer(checkpoint).prepare(asked, 999, [ImageInput(path.read_bytes(), *rest) for path, *rest in files])

    runner = RecordingRunner(checkpoint, KERNELS[kernels]())
    runner.vision_encoder = VisionEncoder(checkpoint, "cpu", torch.float32)
    ours = replace(request(0, prompt.token_ids, 6), images=files, tiles=prompt.tiles)
    tiles = runner.vision_encoder.preprocess(ours)
    rig = Rig(runner, blocks=BLOCKS, largest=13, prepare=lambda _: tiles)
    rig.post(ours)
    wait_for(lambda: rig.step() or rig.scheduler.queued)
    rig.drain()

    padded = [np.pad(each, [(0, -side % 28) for side in each.shape[:2]] + [(0, 0)]) for each in images]
    grids = [torch.tensor(each / 127.5 - 1).float().unfold(0, 14, 14).unfold(1, 14, 14) for each in padded]
    expected = reference(
        input_ids=torch.tensor([prompt.token_ids + rig.tokens[0][:-1]]),
        pixel_values=torch.cat([grid.flatten(0, 1) for grid in grids]),
        image_grid_thw=torch.tensor([[1, *grid.shape[:2]] for grid in grids]),
    ).logits[0, len(prompt.token_ids) - 1 :]
    np.testing.assert_allclose(np.stack(list(runner.seen[0].values())), expected, atol=5e-4)


@torch.inference_mode()
def test_no_segment_of_a_large_image_takes_more_than_one_block_through_one_product(tiny, monkeypatch):
    monkeypatch.setattr(kimi_k25, "_BLOCK_PATCHES", 20)
    encoder, products = VisionEncoder(tiny[0], "cpu", torch.float32), []
    monkeypatch.setattr(encoder._vision, "largest_tile", (84, 168))
    for layer in encoder._module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, inputs, output: products.append(len(output)))
    for segment in encoder.segments(tile := encoder.dummy_tile()):
        products.clear()
        segment()
        assert len(products) <= 1 and sum(products) <= 20
    assert len(tile.embeddings) == 18


@pytest.mark.parametrize(
    ("size", "low_detail", "columns", "rows"),
    [
        ((1, 1), False, 1, 1),
        ((1920, 1080), False, 69, 39),
        ((4032, 3024), False, 74, 56),
        ((9, 65_535), False, 1, 256),
        ((1920, 1080), True, 22, 12),
    ],
)
def test_an_image_is_shrunk_only_past_a_limit(tiny, size, low_detail, columns, rows):
    vision = KimiK25(tiny[0].folder)
    assert vision.expansion(size, low_detail) == vision.placeholder * columns * rows
    (pixels,) = vision.tiles(PIL.Image.new("L", size), size, low_detail)
    assert pixels.shape == (rows * 28, columns * 28)


def test_no_image_is_larger_than_the_tile_that_memory_is_profiled_on(tiny):
    vision, sides = KimiK25(tiny[0].folder), np.geomspace(100, 20_000, 150).astype(int).tolist()
    most = max(len(vision.expansion((width, height), False)) for width in sides for height in sides)
    assert 4352 < most / len(vision.placeholder) <= np.prod(vision.largest_tile) / 28**2 == 4608


def test_a_turn_and_a_document_both_end_an_answer(tiny):
    assert tiny[0].eos_token_ids == {kimi.IDS["<|im_end|>"], kimi.IDS["[EOS]"]}
    assert tiny[0].info.capabilities.vision and tiny[0].info.capabilities.reasoning


@pytest.mark.parametrize(
    ("file", "change", "sentence"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "QWenTokenizer"}, "tiktoken.model that is not Kimi's"),
        ("preprocessor_config.json", {"media_proc_cfg": {}}, "in_patch_limit"),
        ("config.json", {"vision_config": {"mm_projector_type": "mlp"}}, "mm_projector_type to mlp"),
        ("config.json", {"vision_config": {}}, "has no 'vt_hidden_size'"),
        ("config.json", {"quantization_config": {"quant_method": "modelopt"}}, "quantized with modelopt"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_needed(tiny, tmp_path, file, change, sentence):
    shutil.copytree(tiny[0].folder, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(StartupError, match=sentence):
        fetch(str(tmp_path))


class MetaTensors:
    """Every tensor of a checkpoint, with its real shape and type and no values."""

    def __init__(self, config):
        self.stored, self.unread = {}, set()
        empty = cache(lambda dtype, *shape: torch.empty(shape, dtype=dtype, device="meta"))
        for name, shape in kimi.shapes_of(config).items():
            name = name.removeprefix(KimiK25.decoder_prefix)
            if ".experts." in name:
                self.stored[f"{name}_packed"] = empty(torch.int32, shape[0], shape[1] // 8)
                self.stored[f"{name}_scale"] = empty(torch.bfloat16, shape[0], shape[1] // 32)
                self.stored[f"{name}_shape"] = empty(torch.int32, 2)
            else:
                self.stored[name] = empty(torch.float32 if name.endswith("correction_bias") else torch.bfloat16, *shape)
        self.unread |= self.stored.keys()

    def __contains__(self, name):
        return name in self.stored

    def __getitem__(self, name):
        self.unread.discard(name)
        return self.stored[name]


class MetaKernels(ReferenceKernels):
    """Converts one of a layer's experts and repeats it, since converting all 69,120 matrices takes minutes."""

    def expert_matrices(self, weights):
        return _repeated(super().expert_matrices(weights[:1]), len(weights))

    def gated_expert_matrices(self, gates, ups):
        return _repeated(super().gated_expert_matrices(gates[:1], ups[:1]), len(gates))


def _repeated(matrix, count):
    return replace(matrix, values=matrix.values.repeat(count, 1), scales=matrix.scales.repeat(count, 1), experts=count)


def _tensor_bytes(*roots):
    """Of the tensors that these objects hold, at any depth."""
    seen, unvisited = {}, list(roots)
    while unvisited:
        if id(each := unvisited.pop()) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen[id(each)] = each
            unvisited += [] if isinstance(each, torch.Tensor) else gc.get_referents(each)
    return sum(each.nbytes for each in seen.values() if isinstance(each, torch.Tensor))


@pytest.mark.slow
def test_the_real_config_loads_every_tensor_into_the_memory_that_doctor_reports(tmp_path, monkeypatch):
    monkeypatch.setattr("slackwater.kernels.weights.SLICE_VALUES", 1 << 40)
    kimi.save_configs(tmp_path, kimi.config_of())
    config, tensors = read_config(str(tmp_path)), MetaTensors(kimi.config_of())
    decoder = load_model(config, tensors, MetaKernels("meta", torch.bfloat16))
    encoder = KimiK25(tmp_path).encoder(lambda name: tensors[name].clone())
    assert (len(tensors.stored), tensors.unread) == (208_550, set())

    assert round(config.weight_bytes / 2**30) == 554
    assert _tensor_bytes(encoder) == pytest.approx(2 * config.vision_parameters, rel=0.002)
    assert _tensor_bytes(decoder, encoder) == pytest.approx(config.weight_bytes, rel=0.002)
    done = slackwater("doctor", "--data-dir", tmp_path, "--device", "cpu", "--model", tmp_path)
    assert f"needs {config.weight_bytes / 1e9:.1f} GB" in " ".join(done.stdout.split())
