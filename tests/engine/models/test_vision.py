import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from slackwater.core.models import Controls
from slackwater.core.requests import GenerateRequest, Image, Tier
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.loading import load_runner
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.inputs import ImageFile, ImageInput
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.scheduling.sequence import Sequence
from slackwater.protocol.common.images import size_of
from tests.engine.harness import Rig, request
from tests.support.images import image_file
from tests.support.services import wait_for

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the circle?"


def processor_of(folder):
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)


def their_inputs(processor, data):
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=[PIL.Image.open(io.BytesIO(data))], return_tensors="pt")


def our_prompt(tokenizer, data, text=QUESTION):
    asked = GenerateRequest([{"role": "user", "content": text}], images=(Image("", 0, 0),))
    return tokenizer.prepare(asked, 8192, [ImageInput(data, size_of(data, ()), False)])


def image_request(id, prompt, new_tokens, tier=Tier.BATCH):
    one = request(id, prompt.token_ids, new_tokens, tier)
    one.tiles = prompt.tiles
    return one


def test_tokens_and_pixels_are_those_of_transformers_for_any_shape():
    checkpoint = fetch(MODEL)
    tokenizer, processor, vision = (
        Tokenizer(checkpoint),
        processor_of(checkpoint.folder),
        checkpoint.vision(checkpoint.folder),
    )
    for size in [(64, 64), (301, 77), (50, 333), (2500, 9)]:
        data = image_file(size=size)
        theirs, tiles = their_inputs(processor, data), vision.tiles(PIL.Image.open(io.BytesIO(data)), size, False)
        assert our_prompt(tokenizer, data).token_ids == theirs["input_ids"][0].tolist()
        np.testing.assert_allclose(
            np.stack(tiles) / 127.5 - 1, theirs["pixel_values"][0].permute(0, 2, 3, 1), atol=1e-5
        )

    red, blue = (
        Sequence(image_request(0, our_prompt(tokenizer, image_file(colour), "Is <image> a tag?"), 1))
        for colour in ("red", "blue")
    )
    assert red.tokens == blue.tokens
    assert all(red.block_hash(index) != blue.block_hash(index) for index in range(len(red.tokens) // 32))


@pytest.fixture
def coarse(tmp_path):
    """The real model, set to cut a wide image into two tiles and not four, because each takes seconds on a CPU."""
    for file in fetch(MODEL).folder.iterdir():
        if file.name != "preprocessor_config.json":
            (tmp_path / file.name).symlink_to(file)
        else:
            (tmp_path / file.name).write_text(
                json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 1024}})
            )
    return fetch(str(tmp_path))


@pytest.mark.slow
def test_greedy_text_matches_transformers_and_a_queued_image_is_preempted(coarse, tmp_path):
    data, tokenizer = image_file("blue"), Tokenizer(coarse)
    with torch.inference_mode():
        runner = load_runner(EngineConfig(coarse, tmp_path, "cpu", kv_cache_mb=32))
        queued = image_request(0, our_prompt(tokenizer, data), 4)
        (path := tmp_path / "image").write_bytes(data)
        queued.images = (ImageFile(path, size_of(data, ()), False),)
        tiles = runner.vision_encoder.preprocess(queued)
        assert runner.vision_encoder.dummy_tile().pixels.shape == tiles[0].pixels.shape
        rig = Rig(runner, blocks=runner.blocks, largest=100, prepare=lambda _: tiles)
        rig.post(Controls(paused=True), queued)
        wait_for(lambda: rig.step() or rig.scheduler.queued)
        rig.post(Controls(slack=100))
        rig.post(request(1, range(9), 3, Tier.SYNC), after_polls=5)
        wait_for(lambda: rig.step() or 1 in rig.finished)
        assert tiles[0].embeddings is None, "the sync request waited for the encoder, or carried it"
        rig.drain()

        model = transformers.Idefics3ForConditionalGeneration.from_pretrained(coarse.folder, dtype=torch.float32)
        theirs = model.generate(
            **their_inputs(processor_of(coarse.folder), data), max_new_tokens=4, min_new_tokens=0, do_sample=False
        )[0]
    answer = theirs[len(queued.prompt_token_ids) :].tolist()
    assert rig.tokens[0][: len(answer)] == answer and "blue" in tokenizer.decode(answer).lower()
