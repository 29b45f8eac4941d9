"""Compressed request bodies, and calls from other origins' pages."""

import gzip
import json
import zlib

import httpx
import pytest

from slackwater.core.config import load_settings
from slackwater.core.errors import StartupError
from slackwater.protocol.common.limits import MB

CHAT = {"model": "m", "max_tokens": 2, "messages": [{"role": "user", "content": "one two " + "x" * 300_000}]}
BODY = json.dumps(CHAT).encode()
PAGE = "https://app.example"


def post(site, path, body, encoding="gzip", **headers):
    return site.http.post(path, content=body, headers={"content-encoding": encoding} | headers)


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(BODY)),
        ("GZIP", gzip.compress(BODY[: 1 << 16]) + gzip.compress(BODY[1 << 16 :], 0)),
        ("deflate", zlib.compress(BODY)),
        ("identity", BODY),
    ],
    ids=["gzip", "two members", "deflate", "identity"],
)
def test_a_compressed_body_is_read_in_every_dialect(shared, encoding, body):
    for path in ("/v1/chat/completions", "/v1/messages", f"{shared.ai}/run/m"):
        assert '"one two"' in post(shared, path, body, encoding).text
        assert shared.backend.seen[-1][0].messages == CHAT["messages"]
    pieces = (body[at : at + 100] for at in range(0, len(body), 100))
    assert post(shared, f"{shared.ai}/run/m?queueRequest=true", pieces, encoding).status_code == 202


def test_a_compressed_upload_is_stored_as_it_was_written(shared):
    content = b"a line\n" * 500_000
    form = httpx.Request("POST", shared.url, files={"file": content}, data={"purpose": "batch"})
    file = post(shared, "/v1/files", gzip.compress(form.read()), **{"content-type": form.headers["content-type"]})
    assert shared.http.get(f"/v1/files/{file.json()['id']}/content").content == content


def test_the_size_limits_count_what_a_body_becomes(start):
    site, bomb = start(max_body_mb=2, max_request_mb=1), gzip.compress(b" " * (20 * MB))
    for path in ("/v1/chat/completions", "/v1/messages/batches", f"{site.ai}/run/m?queueRequest=true"):
        assert post(site, path, bomb).status_code == 413


def test_a_body_that_is_not_as_encoded_or_has_another_encoding_is_refused_by_name(shared):
    whole = gzip.compress(BODY)
    for body in (BODY, whole[:-4], whole[:-8] + bytes(8), whole + b"more", gzip.compress(b"") * 10_000 + whole):
        answer = post(shared, "/v1/chat/completions", body)
        assert (answer.status_code, "Content-Encoding" in answer.json()["error"]["message"]) == (400, True)
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/files", f"{shared.ai}/run/m"):
        answer = post(shared, path, BODY, "br")
        assert (answer.status_code, "`br`" in answer.text) == (415, True)


def preflight(site, path, origin=PAGE):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-api-key"}
    return site.client(None).options(path, headers={"origin": origin} | asked)


def test_listed_origins_can_call_the_api_and_read_its_errors(start):
    site = start(cors_origin=(PAGE,))
    site.worker()
    for path in ("/v1/chat/completions", "/v1/messages", f"{site.ai}/run/m"):
        granted = preflight(site, path)
        assert (granted.status_code, granted.headers["access-control-allow-origin"]) == (200, PAGE)
        assert "x-api-key" in granted.headers["access-control-allow-headers"]
        for client, status in ((site.http, 200), (site.client(None), 401)):
            answer = client.post(path, json=CHAT | {"stream": True}, headers={"origin": PAGE})
            assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, PAGE)
            assert "x-request-id" in answer.headers["access-control-expose-headers"]
        assert "access-control-allow-origin" not in preflight(site, path, "https://other.example").headers


@pytest.mark.parametrize("origin", [PAGE, "*"])
def test_no_origin_reaches_the_operators_routes_or_may_send_cookies(start, origin):
    site = start(cors_origin=(origin,))
    for path in ("/admin/keys", "/%61dmin/keys", "/metrics", "/dashboard/"):
        for answer in (preflight(site, path), site.admin.get(path, headers={"origin": PAGE})):
            assert not [name for name in answer.headers if name.startswith("access-control-")], path
    with_cookie = site.http.get("/v1/models", headers={"origin": PAGE, "cookie": "slackwater_session=a"})
    for answer in (preflight(site, "/v1/messages"), with_cookie):
        assert "access-control-allow-credentials" not in answer.headers


def test_without_the_setting_a_preflight_is_refused_for_its_origin(shared):
    answer = preflight(shared, "/v1/messages")
    assert (answer.status_code, "origin" in answer.text) == (400, True)
    assert "access-control-allow-origin" not in answer.headers


def test_an_origin_that_no_browser_would_send_is_refused_at_start():
    assert load_settings({}, {"SLACKWATER_CORS_ORIGIN": "http://[::1]:3000, *"}).cors_origin == (
        "http://[::1]:3000",
        "*",
    )
    for origin in ("app.example", f"{PAGE}/"):
        with pytest.raises(StartupError, match="scheme://host"):
            load_settings({"cors_origin": [origin]}, {})
