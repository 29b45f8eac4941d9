"""Every family of encoder, with random weights, against transformers on one text at a time."""

import numpy as np
import pytest
import torch
import transformers

from slackwater.core.models import Device
from slackwater.core.requests import Tier
from slackwater.engine.execution.encoder_runner import EncoderRunner
from slackwater.engine.execution.executor import run_to_end
from slackwater.engine.execution.uniproc_executor import UniProcExecutor
from slackwater.engine.inputs import TokenizedText
from slackwater.engine.models.encoder_checkpoint import ENCODERS, read_encoder
from slackwater.engine.scheduling.encoder_scheduler import EncoderSchedulerOutput
from slackwater.engine.scheduling.policy import StepKind

LAYERS = 2
# A head is no multiple of a panel, and the weights are large enough for every layer to matter.
SIZES = {"hidden_size": 192, "num_hidden_layers": LAYERS, "num_attention_heads": 8, "initializer_range": 0.1}
OWN_SIZES = {
    "distilbert": {"hidden_dim": 72},
    "electra": {"intermediate_size": 64, "embedding_size": 24},
    "modernbert": {"intermediate_size": 72, "local_attention": 8, "pad_token_id": 0},
}
FAMILIES = [pytest.param(each, marks=() if each == "bert" else pytest.mark.slow) for each in ENCODERS]


def saved(folder, family, scores, **changes):
    torch.manual_seed(0)
    sizes = SIZES | OWN_SIZES.get(family, {"intermediate_size": 64}) | changes
    config = transformers.AutoConfig.for_model(family, vocab_size=99, num_labels=1, **sizes)
    model = (transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    return model.eval(), read_encoder(family, folder, model.config.to_dict())


def step(lengths, poolings):
    dice = np.random.default_rng(sum(lengths))
    texts = [TokenizedText(dice.integers(3, 99, length).tolist(), [0] * length) for length in lengths]
    return EncoderSchedulerOutput(0, StepKind.QUEUED, Tier.BATCH, [], texts, poolings)


def theirs(model, output, scores):
    for text, pooling in zip(output.texts, output.poolings, strict=True):
        result = model(torch.tensor([text.token_ids]))[0][0]
        yield result.sigmoid() if scores else result[0] if pooling == "cls" else result.mean(0)


@pytest.mark.parametrize("scores", [False, True], ids=["embed", "rerank"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_gives_transformers_results_although_another_runs_after_each_segment(tmp_path, family, scores):
    model, checkpoint = saved(tmp_path, family, scores)
    queued, sync = step([1, 7, 33, 300], ["mean", "cls", "mean", "cls"]), step([5], ["mean"])
    with torch.inference_mode():
        executor = UniProcExecutor(EncoderRunner(checkpoint, Device("cpu")))
        execution, between = executor.submit(queued), []
        while execution.run_segment():
            between.append(run_to_end(executor.submit(sync)))
        np.testing.assert_allclose(execution.result(), np.stack(list(theirs(model, queued, scores))), atol=1e-4)
        np.testing.assert_allclose(between, [list(theirs(model, sync, scores))] * len(between), atol=1e-4)
    assert len(between) >= 4 * LAYERS


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"hidden_act": "relu"}, {"intermediate_size": 50}, {"intermediate_size": 2304}, {"max_position_embeddings": 1200}],
    ids=["another activation", "an odd width", "a deep product", "long texts"],
)
def test_unusual_berts_give_transformers_results(tmp_path, changes):
    model, checkpoint = saved(tmp_path, "bert", False, **changes)
    output = step([3, checkpoint.context_length - 70, checkpoint.context_length], ["mean", "cls", "mean"])
    with torch.inference_mode():
        result = run_to_end(UniProcExecutor(EncoderRunner(checkpoint, Device("cpu"))).submit(output))
        np.testing.assert_allclose(result, np.stack(list(theirs(model, output, False))), atol=1e-4)


def test_a_berts_tokens_do_not_depend_on_what_they_are_batched_with(tmp_path):
    _, checkpoint = saved(tmp_path, "bert", False)
    together = step([3, 9, 130], ["cls"] * 3)
    with torch.inference_mode():
        executor = UniProcExecutor(EncoderRunner(checkpoint, Device("cpu")))
        steps = [together._replace(texts=[text], poolings=["cls"]) for text in together.texts]
        alone = np.concatenate([run_to_end(executor.submit(each)) for each in steps])
        np.testing.assert_array_equal(run_to_end(executor.submit(together)), alone)
