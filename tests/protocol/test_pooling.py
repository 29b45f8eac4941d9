"""Jina's and Cohere's rerank shapes, and a chosen prompt on an attached server."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from slackwater.core.errors import RequestError
from slackwater.core.models import Capabilities
from slackwater.core.results import PoolingOutput, Usage
from slackwater.protocol.openai.embeddings import parse_embedding, parse_rerank, ranking
from slackwater.workers.backends.attached.embeddings import encode

DOCUMENTS = ["car", {"text": "pear", "id": 7}, {"text": "fig"}]


def rerank(**fields):
    return parse_rerank({"model": "m", "query": "fruit", "documents": DOCUMENTS} | fields)


@pytest.mark.parametrize(
    ("fields", "documents"),
    [({"return_documents": True}, [{"document": DOCUMENTS[1]}, {"document": {"text": "car"}}]), ({}, [{}, {}])],
)
def test_documents_may_be_objects_and_come_back_when_asked_for(fields, documents):
    body, request = rerank(**fields)
    assert (request.texts, request.forwarded.fields) == (("car", "pear", "fig"), {})
    results = msgspec.to_builtins(ranking(body, PoolingOutput(Usage(), scores=((1, 0.9), (0, 0.1)))))["results"]
    scores = [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0.1}]
    assert results == [score | document for score, document in zip(scores, documents, strict=True)]


def test_rank_fields_choose_what_is_scored():
    documents = [{"title": "Pears", "body": "They ripen.", "url": "x"}]
    assert rerank(documents=documents, rank_fields=["body"])[1].texts == ("They ripen.",)
    assert rerank(documents=documents, rank_fields=["title", "body"])[1].texts == ("title: Pears\nbody: They ripen.",)


@pytest.mark.parametrize("document", [{"image": "https://example.test/a.png"}, {"text": 1}, 1, None])
def test_a_document_without_text_is_refused(document):
    with pytest.raises(RequestError, match="`documents"):
        rerank(documents=["car", document])


def test_an_attached_server_is_sent_the_input_type_and_a_prompt_name_is_refused():
    sent = []

    async def ask(_, body):
        sent.append(body)
        return {"data": [{"index": 0, "embedding": [1.0]}]}

    def embed(**fields):
        _, request = parse_embedding({"model": "m", "input": "fig"} | fields)
        asyncio.run(encode(request, SimpleNamespace(kind=None, capabilities=Capabilities("embed")), ask, queued=False))

    embed(input_type="passage")
    with pytest.raises(RequestError, match="takes no `prompt_name`"):
        embed(prompt_name="query")
    assert sent == [{"input": ("fig",), "input_type": "passage"}]
