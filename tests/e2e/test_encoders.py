"""Real encoder models through the real service, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from openai import BadRequestError, OpenAI

from slackwater.engine.models.checkpoint import fetch_any
from tests.support.serving import Serve

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Paris is the capital of France.", "", "The tide turns twice a day. " * 20, "Pears ripen off the tree."]
LONG = "fig " * 600


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--model", EMBEDDER, "--model", RANKER, "--alias", f"first={EMBEDDER}?pooling=cls"]
    with Serve(tmp_path_factory.mktemp("serve"), *flags) as server:
        server.start()
        yield server


def theirs(name, kind, *texts, longest):
    folder = fetch_any(name).folder
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *texts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
    )
    with torch.inference_mode():
        return kind.from_pretrained(folder)(**inputs), inputs["attention_mask"][..., None]


def test_embeddings_follow_the_pooling_and_are_cut_only_when_asked(server):
    output, mask = theirs(EMBEDDER, transformers.AutoModel, [*TEXTS, LONG], longest=256)
    mean, first = (torch.nn.functional.normalize(x) for x in ((output[0] * mask).sum(1), output[0][:, 0]))
    with OpenAI(api_key=server.key, base_url=f"{server.url}/v1") as client:
        answer = client.embeddings.create(model=EMBEDDER, input=TEXTS)
        with pytest.raises(BadRequestError, match="Text 1 is past") as refused:
            client.embeddings.create(model=EMBEDDER, input=["a", LONG])
        assert client.models.retrieve(EMBEDDER).context_length == 256
    assert refused.value.code == "context_length_exceeded"
    np.testing.assert_allclose([each.embedding for each in answer.data], mean[:-1], atol=1e-4)
    assert answer.usage.prompt_tokens == mask[:-1].sum()

    batch = server.submit([{"text": text, "truncate_inputs": True} for text in [*TEXTS, LONG]], model="first")
    np.testing.assert_allclose([each["result"]["data"][0] for each in server.responses(batch)], first, atol=1e-4)


def test_scores_are_the_cross_encoders_and_an_embedder_ranks_by_cosine(server):
    query, texts = "What is the capital of France?", [*TEXTS[2:], TEXTS[0], LONG]
    output, _ = theirs(RANKER, transformers.AutoModelForSequenceClassification, [query] * 4, texts, longest=512)
    ask = {"query": query, "contexts": [{"text": text} for text in texts], "truncate_inputs": True}
    scores = server.run(ask, model=RANKER).json()["result"]["response"]
    assert {each["id"]: each["score"] for each in scores} == pytest.approx(
        dict(enumerate(output[0][:, 0].tolist())), abs=1e-3
    )
    assert scores[0]["id"] == server.run(ask, model=EMBEDDER).json()["result"]["response"][0]["id"] == 2
