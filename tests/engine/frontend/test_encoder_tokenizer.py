"""Which saved prompt goes before a text, from a request's fields to its tokens."""

import json

import pytest
from tokenizers import Tokenizer

from slackwater.core.errors import RequestError, StartupError
from slackwater.engine.frontend.encoder_tokenizer import EncoderTokenizer
from slackwater.engine.models.encoder_checkpoint import read_encoder
from slackwater.protocol.openai.embeddings import parse_embedding, parse_rerank
from tests.support.models import EMBEDDING_MODEL, folder_of

SAVED = {"query": "ask ", "document": "", "passage": "read ", "topic": "sort ", "plain": ""}


@pytest.fixture(scope="module")
def vocabulary():
    return folder_of(EMBEDDING_MODEL) / "tokenizer.json"


@pytest.fixture
def read(tmp_path, vocabulary):
    """Gives the texts that a model with these prompts reads for a request about "fig"."""
    (tmp_path / "tokenizer.json").symlink_to(vocabulary)
    (tmp_path / "1_Pooling").mkdir()

    def read(fields, prompts=SAVED, default="topic", *, scores=False, include_prompt=True):
        saved = {"prompts": prompts, "default_prompt_name": default}
        (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(saved))
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"include_prompt": include_prompt}))
        head = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": ""}} if scores else {}
        checkpoint = read_encoder("m", tmp_path, {"model_type": "bert", "max_position_embeddings": 64} | head)
        assert checkpoint.info.capabilities.prompt_names == tuple(prompts)
        parse = parse_rerank if "query" in fields else parse_embedding
        _, request = parse({"model": "m", "input": "fig", "documents": ["fig"]} | fields)
        tokenized = EncoderTokenizer(checkpoint, 64).texts(request)
        return Tokenizer.from_file(str(vocabulary)).decode_batch([each.token_ids for each in tokenized])

    return read


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({}, ["sort fig"]),
        ({"prompt_name": "plain"}, ["fig"]),
        ({"prompt_name": "query", "input_type": "document"}, ["ask fig"]),
        ({"input_type": "search_query"}, ["ask fig"]),
        ({"input_type": "document"}, ["read fig"]),
        ({"input_type": "passage"}, ["read fig"]),
        ({"input_type": "clustering"}, ["sort fig"]),
        ({"query": "pear"}, ["ask pear", "read fig"]),
        ({"query": "pear", "prompt_name": "topic"}, ["sort pear", "read fig"]),
    ],
)
def test_a_request_chooses_a_prompt(read, fields, texts):
    assert read(fields) == texts


def test_a_model_without_a_prompt_for_queries_or_documents_takes_those_names(read):
    assert read({"input_type": "search_document"}, {}, None) == ["fig"]
    assert read({"input_type": "query"}, {"topic": "sort "}) == ["fig"]
    assert read({"query": "pear"}, {"topic": "sort "}) == ["sort pear", "sort fig"]


def test_a_cross_encoders_prompt_goes_before_the_query(read):
    assert read({"query": "pear"}, scores=True) == ["sort pear fig"]


def test_a_prompt_that_cannot_be_applied_is_refused_by_name(read):
    with pytest.raises(RequestError, match="use one of: query, document, passage, topic, plain"):
        read({"prompt_name": "qeury"})
    with pytest.raises(RequestError, match="include_prompt"):
        read({}, include_prompt=False)
    assert read({"prompt_name": "plain"}, include_prompt=False) == ["fig"]
    with pytest.raises(StartupError, match="default_prompt_name"):
        read({}, default="gone")
