"""Large results: read from the store in pages of bounded size, and written out a vector at a time."""

import json
import socket
import struct
from dataclasses import replace

import msgspec
import pytest

from slackwater.app.json_pieces import json_pieces
from slackwater.app.routes import batches as routes
from slackwater.core.results import PoolingOutput, Usage
from slackwater.protocol.common.limits import MB
from slackwater.protocol.openai.embeddings import embedding_list
from slackwater.protocol.workers_ai.embeddings import encode_output
from slackwater.store.queue import batches
from slackwater.store.reporting import inspection
from tests.store import support as s
from tests.support import scripted
from tests.support.services import wait_for

VECTORS = PoolingOutput(Usage(40), tuple(struct.pack("<300f", *range(row, row + 300)) for row in range(40)))


@pytest.mark.parametrize("form", ["", "response", "base64"])
@pytest.mark.parametrize("render", [encode_output, lambda output: embedding_list("m\0", output)])
def test_pieces_join_to_the_whole(render, form):
    def encode(output):
        return msgspec.json.encode(render(output))

    pieces = list(json_pieces(output := replace(VECTORS, form=form), encode))
    assert b"".join(pieces) == encode(output)
    assert form == "base64" or len(pieces) == 41


def test_large_live_embedding_is_whole(site, monkeypatch):
    delta = scripted.Delta(usage=VECTORS.usage, pooling_output=VECTORS)
    monkeypatch.setattr(scripted, "encoded", lambda _: delta)
    site.worker(model="e", task="embed")
    answer = site.http.post("/v1/embeddings", json={"model": "e", "input": ["a"] * 40}).json()
    assert [each["embedding"] for each in answer["data"]] == VECTORS.floats()


def test_no_query_reads_more_than_a_page_and_no_result_is_missed(site_on_each_database, monkeypatch):
    site = site_on_each_database
    monkeypatch.setattr(batches, "PAGE_BYTES", 2500)
    monkeypatch.setattr(routes, "MAX_PAGE_BYTES", 4500)
    texts = [letter * size for letter, size in zip("abcdefgh", [1000, 1000, 1000, 9000, 1, 1000, 1, 1], strict=True)]
    batch = s.submit(site.store, site.key, texts)
    s.finish(site.store, site.store.queue.claim(s.new_worker(site.store), 6))
    site.store.batches.cancel(batch.account, batch.id)
    expected = [*texts[:6], None, None]

    assert [len(page.read()) for page in site.store.batches.pages_in_order(batch.account, batch.id)] == [2, 1, 1, 4]
    assert [each["result"].get("response") for each in site.poll(batch.id)["responses"]] == expected

    pages, page = [], {"cursor": 0, "done": False}
    while not page["done"]:
        page = site.http.get(f"{site.ai}/batches/{batch.id}/results?after={page['cursor']}").json()["result"]
        pages.append([each["result"].get("response") for each in page["responses"]])
    assert pages == [expected[:3], expected[3:4], expected[4:]]

    spans, between = [], inspection.items_between
    monkeypatch.setattr(inspection, "items_between", lambda *given: spans.append(given[1:3]) or between(*given))
    assert [item["index"] for item in site.get(f"batches/{batch.id}/items")] == list(range(8))
    assert spans[1:] == [(0, 0), (1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (6, 7)]


def test_listing_batches_leaves_the_requests_of_background_responses_unread(site):
    made = site.openai().responses.create(model="m", input="a", instructions="b" * 1000, background=True)
    assert [batch.details for batch in site.batches()] == [None]
    assert site.openai().responses.cancel(made.id).instructions == "b" * 1000


def test_unread_poll_holds_room_until_its_deadline_and_the_next_one_then_runs(start):
    site = start(buffer_mb=8, client_timeout_s=0.5)
    batch = s.submit(site.store, site.key, [letter * (MB // 2) for letter in "abcd"])
    s.drain(site.store, s.new_worker(site.store))
    body = json.dumps({"request_id": batch.id})
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", site.port))
        headers = f"authorization: Bearer {site.secret}\r\ncontent-length: {len(body)}\r\n"
        stalled.sendall(f"POST {site.ai}/run/m HTTP/1.1\r\n{headers}\r\n{body}".encode())
        wait_for(lambda: stalled.recv(1, socket.MSG_PEEK))
        assert len(site.poll(batch.id)["responses"]) == 4
        assert len(stalled.makefile("rb").read()) < 2 * MB
