"""Real encoder models through the real service, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from openai import BadRequestError, OpenAI

from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.models.checkpoint import fetch_any
from tests.support.models import folder_of
from tests.support.serving import Serve

pytestmark = pytest.mark.slow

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


def test_rerank_returns_the_documents_best_first(server):
    ask = {"model": RANKER, "query": "fruit", "documents": ["A car.", {"text": "A pear is a fruit."}]}
    with OpenAI(api_key=server.key, base_url=f"{server.url}/v1") as client:
        answer = client.post("/rerank", body=ask | {"return_documents": True}, cast_to=object)
    assert [each["document"] for each in answer["results"]] == [{"text": "A pear is a fruit."}, {"text": "A car."}]


def save_qwen3_embedding(folder):
    """Laid out as Qwen3-Embedding is: a causal model's config, the base model's tensors, and last-token pooling."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(FIRST_RUN_MODEL), add_eos_token=True)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    model = transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=len(tokenizer), **sizes, **heads))
    model.save_pretrained(folder)
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    (folder / "1_Pooling").mkdir()
    for file, content in {
        "config.json": json.loads((folder / "config.json").read_text()) | {"architectures": ["Qwen3ForCausalLM"]},
        "modules.json": [
            {"name": kind, "type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in modules.items()
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True},
        "config_sentence_transformers.json": {"prompts": {"query": "Instruct: Find it.\nQuery:", "document": ""}},
    }.items():
        (folder / file).write_text(json.dumps(content))
    return tokenizer, model.eval()


def test_qwen3_embedding_pools_by_the_last_token_with_its_saved_prompts(tmp_path):
    tokenizer, model = save_qwen3_embedding(folder := tmp_path / "model")
    with torch.inference_mode():
        documents, queries = (
            torch.nn.functional.normalize(
                torch.stack([model(**tokenizer(prompt + text, return_tensors="pt"))[0][0, -1] for text in TEXTS])
            )
            for prompt in ("", "Instruct: Find it.\nQuery:")
        )
    (tmp_path / "data").mkdir()
    with Serve(tmp_path / "data", "--model", str(folder), "--alias", f"q={folder}") as server:
        server.start()
        with OpenAI(api_key=server.key, base_url=f"{server.url}/v1") as client:
            answer = client.embeddings.create(model="q", input=TEXTS)
            np.testing.assert_allclose([each.embedding for each in answer.data], documents, atol=1e-4)
            for field, value in (("pooling", "mean"), ("prompt_name", "title")):
                with pytest.raises(BadRequestError, match=field):
                    client.embeddings.create(model="q", input="a", extra_body={field: value})
        batch = server.submit([{"text": text, "input_type": "query"} for text in TEXTS], model="q")
        np.testing.assert_allclose([each["result"]["data"][0] for each in server.responses(batch)], queries, atol=1e-4)
