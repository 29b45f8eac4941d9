"""Keys, health, limits, bad input on the wire, and the OpenAPI document."""

import json
import re

import pytest

from slackwater.protocol.common.limits import MB
from tests.support.services import wait_for


def test_every_documented_route_but_health_needs_a_key(shared):
    spec = shared.client(None).get("/openapi.json").json()
    for client in (shared.client(None), shared.client("wrong")):
        for path, operations in spec["paths"].items():
            for method in operations:
                answer = client.request(method, re.sub(r"{\w+}", "m", path))
                assert answer.status_code == (200 if path.startswith("/health/") else 401), path
                if path.startswith("/v1/messages"):
                    assert answer.json()["error"]["type"] == "authentication_error"
                elif path.startswith("/v1/"):
                    assert answer.json()["error"]["code"] == "invalid_api_key"
                elif path.startswith("/client/"):
                    assert answer.json()["errors"][0]["code"] == 10000


def test_new_key_works_at_once_and_a_replaced_one_stops(site):
    old, new = site.client(site.admin_key), site.client("the-next-admin-key")
    assert (old.get("/v1/models").status_code, new.get("/v1/models").status_code) == (200, 401)
    site.store.keys.set_admin("the-next-admin-key")
    assert new.get("/v1/models").status_code == 200
    wait_for(lambda: old.get("/v1/models").status_code == 401)


def test_model_is_ready_only_while_a_worker_is_up(site):
    anyone = site.client(None)

    def ready(model):
        return anyone.get("/health/ready", params={"model": model}).status_code

    assert (anyone.get("/health/ready").status_code, ready("m")) == (200, 503)
    site.worker()
    assert (ready("m"), ready(site.alias), ready("other")) == (200, 200, 503)


def test_bodies_past_a_limit_get_413_with_or_without_a_length(start):
    site = start(max_body_mb=2, max_request_mb=1, max_batch_requests=3)
    submit = f"{site.ai}/run/m?queueRequest=true"
    for answer, limit in (
        (site.http.post(submit, content=b" " * (2 * MB + 1)), "2 MB"),
        (site.http.post(submit, content=(b" " * MB for _ in range(3))), "2 MB"),
        (site.http.post(submit, json={"requests": [{"prompt": "a" * MB}]}), "Item 0 of `requests` is past the limit"),
        (site.http.post(submit, json={"requests": [{"prompt": "a"}] * 4}), "more than 3 items"),
    ):
        (error,) = answer.json()["errors"]
        assert (answer.status_code, error["code"]) == (413, 3006)
        assert limit in error["message"]
    assert site.http.post("/v1/completions", json={"model": "m", "prompt": "a" * MB}).status_code == 413
    assert site.batches() == []


def test_odd_text_in_paths_queries_and_headers_gets_a_4xx(site_on_each_database):
    site = site_on_each_database
    admin = site.client(site.admin_key)
    for odd in ("%00", "a%0Ab", "%ff", "%ed%a0%80", "9" * 5000):
        for path in (
            f"{site.ai}/batches/{odd}",
            f"{site.ai}/batches?after={odd}",
            f"{site.ai}/batches?model={odd}",
            f"{site.ai}/batches?limit={odd}",
            f"{site.ai}/models/search?page={odd}",
            f"{site.ai}/models/schema?model={odd}",
            f"/v1/models/{odd}",
            f"/v1/webhook_endpoints/{odd}",
            f"/v1/webhook_endpoints?after={odd}",
            f"/admin/models/{odd}/controls",
            f"/{odd}",
        ):
            assert admin.get(path).status_code in (400, 404), path
        assert site.run({"prompt": "a"}, model=odd).status_code == 400
        assert site.run({"prompt": "a"}, f"?queueRequest={odd}").status_code == 400
    assert site.run({"request_id": "a\x00b"}).status_code == 404
    assert site.run({"prompt": "a"}, headers={b"authorization": b"Bearer \xff"}).status_code == 401
    assert site.run({"prompt": "a"}, "?queueRequest=1", headers={"idempotency-key": "k" * 256}).status_code == 400
    assert site.run({"prompt": "a"}, "?queueRequest=1", headers={b"idempotency-key": b"\xff"}).status_code == 202


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff\xfe", b'{"model":"\\ud800"}', b'{"seed":NaN}', b'{"a":' + b"[" * 100_000, b'{"\\u0000":1e999}'],
    ids=["empty", "list", "not UTF-8", "surrogate", "NaN", "deep", "infinite"],
)
def test_malformed_body_gets_400_on_every_route_that_takes_one(shared, body):
    admin = shared.client(shared.admin_key)
    for path in (f"{shared.ai}/run/m", "/v1/chat/completions", "/v1/completions", "/v1/webhook_endpoints"):
        assert admin.post(path, content=body).status_code == 400
    assert admin.patch("/admin/models/m/controls", content=body).status_code == 400


def test_openapi_describes_the_real_bodies(shared):
    anyone = shared.client(None)
    assert "/openapi.json" in anyone.get("/docs").text
    spec = anyone.get("/openapi.json").json()
    schemas = spec["components"]["schemas"]
    assert set(re.findall(r'"\$ref": "([^"]+)"', json.dumps(spec))) <= {
        f"#/components/schemas/{name}" for name in schemas
    }
    run = spec["paths"]["/client/v4/accounts/{account_id}/ai/run/{model}"]["post"]
    assert {"account_id", "model", "queueRequest"} <= {parameter["name"] for parameter in run["parameters"]}
    examples = run["requestBody"]["content"]["application/json"]["examples"]
    assert shared.run(examples["submit"]["value"]).status_code == 202
    always = schemas["RunOutput"]["properties"].keys() - {"tool_calls", "service_tier"}
    assert shared.run(examples["sync"]["value"]).json()["result"].keys() == always
