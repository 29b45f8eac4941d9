import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from slackwater.client import Client, SlackwaterError

PROMPTS = ["one two", "three four"]
FRAMES = [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch]


@pytest.fixture
def client(shared):
    with Client(shared.url, shared.secret) as client:
        yield client


def answers(client, requests):
    results = sorted(client.results(client.submit("m", requests)), key=lambda result: result.index)
    return [(result.external_reference, result.answer.text) for result in results]


def test_a_column_of_any_kind_is_its_prompts(client):
    columns = [pd.Series(PROMPTS, index=[7, 3]), pd.Series(PROMPTS, name="text", dtype="category"), pd.Index(PROMPTS)]
    columns += [pl.Series(PROMPTS), pa.array(PROMPTS), pa.chunked_array([PROMPTS]), np.array(PROMPTS)]
    columns += [pd.DataFrame({"body": PROMPTS}), pd.DataFrame(PROMPTS), dict.fromkeys(PROMPTS).keys()]
    batches = [client.submit("m", column) for column in columns]
    for batch in batches:
        assert sorted((each.index, each.answer.text) for each in client.results(batch)) == list(enumerate(PROMPTS))


@pytest.mark.parametrize("make", FRAMES)
def test_a_frames_rows_are_requests_and_a_gap_is_a_field_left_out(client, make):
    frame = make({"prompt": PROMPTS, "max_tokens": [1, None], "external_reference": [None, 17]})
    assert answers(client, frame) == [(None, "one"), ("17", "three four")]


def test_messages_that_pandas_read_from_parquet_are_sent(client):
    frame = pa.table({"messages": [[{"role": "user", "content": "hello"}]]}).to_pandas()
    assert answers(client, frame) == [(None, "hello")]


def test_numbers_of_any_kind_are_references_and_field_values(client):
    references = [7, np.int64(8), 9.0, np.float32(1.5), np.str_("a"), "1.0", float("nan")]
    requests = [{"prompt": "a b", "max_tokens": np.int32(1), "external_reference": each} for each in references]
    assert answers(client, requests) == [(each, "a") for each in ("7", "8", "9", "1.5", "a", "1.0", None)]


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        (pd.Series(["a", np.nan]), "Row 1 .* is empty"),
        (pd.Series(["a", pd.NA], dtype="string"), "Row 1 .* is empty"),
        (pl.Series(["a", None]), "Row 1 .* is empty"),
        (pa.array(["a", None]), "Row 1 .* is empty"),
        (["a", float("nan")], "Row 1 .* is empty"),
        (["a", 5], "Row 1 .* has the type int"),
        (["a", {"prompt": pd.NA}], "Row 1 .* cannot be sent: .* NAType"),
        (["a", "\ud800"], "Row 1 .* cannot be sent"),
        (pd.DataFrame({"prompt": ["a", None], "seed": [1, 2]}), "Item 1 .* neither"),
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "Two columns have one name"),
        *[(make({"subject": ["a"], "body": ["b"]}), "no column named prompt.*run_frame") for make in FRAMES],
    ],
)
def test_what_is_no_request_is_named_and_nothing_is_queued(client, shared, requests, message):
    before = len(shared.batches())
    with pytest.raises(SlackwaterError, match=message):
        client.submit("m", requests)
    assert len(shared.batches()) == before
