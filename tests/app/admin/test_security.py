"""Who may see and do what, over every route that the OpenAPI document has."""

import re

import pytest

from slackwater.app.session import COOKIE, OWN_PAGE_HEADER
from slackwater.core.events import BATCH_EVENTS
from slackwater.store import tables
from slackwater.store.types import Webhook
from tests.store import support as s


def routes(site):
    paths = site.http.get("/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, operations in paths.items() for method in operations]


SUBSCRIPTIONS = "/client/v4/accounts/a/event_subscriptions/subscriptions"


def test_no_route_lets_an_account_read_change_or_detect_anothers_things(site_on_each_database):
    site, (bob, _) = site_on_each_database, site_on_each_database.new_key("bob")
    endpoint = {"name": "alice's", "url": "https://alice.example/hook", "event_types": list(BATCH_EVENTS)}
    subscription = {"destination": {"type": "queues.queue", "queue_id": "q"}, "events": ["batch.queued"]}
    message_batch = {"requests": [{"custom_id": "alice's", "params": {"model": "m"}}]}
    hers = {
        "message_batch_id": site.http.post("/v1/messages/batches", json=message_batch).json()["id"],
        "request_id": site.submit("alice's prompt"),
        "endpoint_id": site.http.post("/v1/webhook_endpoints", json=endpoint).json()["id"],
        "file_id": (file_id := site.openai().files.create(file=b"alice's", purpose="batch").id),
        "batch_id": site.openai()
        .batches.create(input_file_id=file_id, endpoint="/v1/responses", completion_window="1h")
        .id,
        "response_id": site.openai().responses.create(model="m", input="alice's", background=True).id,
        "subscription_id": site.http.post(SUBSCRIPTIONS, json=subscription).json()["result"]["id"],
    }
    # The ids keep some letters: where `after` is a number, an id of digits alone would be read as one.
    nobodys = {name: re.sub(r"[0-9a-f]{8}", "0123abcd", id) for name, id in hers.items()}
    private = [*hers.values(), "alice", site.key.account, site.store.keys.webhook_secret(site.key.account)]

    def ask(method, path, ids):
        """A route with a kind of id that this test does not know fails it here."""
        path = path.replace("messages/batches/{batch_id}", "messages/batches/{message_batch_id}")
        path = path.format(**ids, account_id=site.key.account, model="m", queue_id="q")
        answers = [
            bob.request(method, path, json={"request_id": ids["request_id"]}),
            bob.request(method, path, json={"event_type": "batch.failed"}),
            *(bob.request(method, path, params={"after": id, "after_id": id}) for id in ids.values()),
        ]
        return [(answer.status_code, answer.text.replace(answer.headers["x-request-id"], "")) for answer in answers]

    for method, path in routes(site):
        if path.startswith(("/admin/", "/metrics")):
            assert bob.request(method, re.sub(r"{\w+}", "1", path)).status_code == 403, path
            continue
        assert (answers := ask(method, path, hers)) == ask(method, path, nobodys), path
        assert not [secret for secret in private if secret in str(answers)], path

    assert site.poll(hers["request_id"])["status"] == "queued"
    assert site.http.get(f"/v1/webhook_endpoints/{hers['endpoint_id']}").status_code == 200


def test_accounts_share_no_idempotency_key_no_event_and_no_cache_salt(site):
    backend, (bob, _) = site.worker(), site.new_key("bob")
    site.store.endpoints.create(site.key, "https://alice.example/hook")
    submit = {"url": f"{site.ai}/run/m?queueRequest=true", "json": {"prompt": "a"}, "headers": {"idempotency-key": "k"}}
    his, hers = (client.post(**submit).json()["result"]["request_id"] for client in (bob, site.http))
    site.finished(hers)
    assert his != hers
    assert {delivery["batch"] for delivery in site.get("webhooks/deliveries")} == {hers}
    bob.post(f"{site.ai}/run/m", json={"prompt": "a"})
    assert len({account for _, _, account in backend.seen}) == 2


def log_in(site, **headers):
    answer = site.admin.post("/admin/session", headers=headers).raise_for_status()
    site.admin.cookies.clear()
    browser = site.client(None)
    browser.cookies.set(COOKIE, re.search(r"=([^;]+)", answer.headers["set-cookie"])[1])
    return browser, answer.headers["set-cookie"]


def test_the_cookie_is_hidden_from_scripts_and_changes_nothing_for_another_origin(site):
    browser, cookie = log_in(site)
    assert ("HttpOnly" in cookie, "SameSite=strict" in cookie, "Secure" in cookie) == (True, True, False)
    assert "Secure" in log_in(site, **{"x-forwarded-proto": "https"})[1]
    assert browser.get("/admin/keys").headers["cache-control"] == "no-store"
    for method, path in routes(site):
        if method != "GET":
            assert browser.request(method, re.sub(r"{\w+}", "m", path), json={}).status_code == 403, path
    preflight = browser.options("/admin/keys", headers={"origin": "https://elsewhere.example"})
    assert "access-control-allow-origin" not in preflight.headers
    assert browser.post("/admin/keys", json={"account": "a"}, headers={OWN_PAGE_HEADER: "1"}).status_code == 200


@pytest.mark.parametrize("end", ["log out", "new admin key", "time"])
def test_a_login_ends(site, end):
    browser, _ = log_in(site)
    stolen = {"cookie": f"{COOKIE}={browser.cookies[COOKIE]}"}
    assert "app.js" in browser.get("/dashboard").text
    assert browser.post("/admin/session", headers={OWN_PAGE_HEADER: "1"}).status_code == 403
    if end == "log out":
        browser.delete("/admin/session", headers={OWN_PAGE_HEADER: "1"}).raise_for_status()
    elif end == "new admin key":
        site.store.keys.set_admin("another")
    else:
        with site.store.database.write() as connection:
            connection.execute(tables.sessions.update().values(expires_at=0))
    assert site.client(None).get("/admin/overview", headers=stolen).status_code == 401
    assert "login.js" in site.client(None).get("/dashboard", headers=stolen).text


def test_the_policy_allows_no_inline_script_and_only_assets_are_served(shared):
    anyone = shared.client(None)
    policy = anyone.get("/dashboard").headers["content-security-policy"]
    assert ("script-src 'self';" in policy, "unsafe" in policy, "frame-ancestors 'none'" in policy) == (
        True,
        False,
        True,
    )
    assert [anyone.get(f"/dashboard/{name}").status_code for name in ("app.js", "index.html", "..%2Fmain.py")] == [
        200,
        404,
        404,
    ]


def test_every_admin_route_that_changes_something_is_logged(site, caplog):
    site.worker()
    endpoint = site.store.endpoints.create(site.key, "https://alice.example/hook")
    ids = {
        "model": "m",
        "name": "alice",
        "key_id": site.key.id,
        "endpoint_id": endpoint.id,
        "delivery_id": 1,
        "request_id": s.submit(site.store, site.key, ["!block"], webhook=Webhook("https://alice.example/own")).id,
        "worker_id": site.store.workers.live()[0].id,
    }
    bodies = {
        "keys": {"account": "a"},
        "{request_id}": {"priority": 1},
        "prices": {"input": 1, "cached_input": 1, "output": 1},
        "endpoints": {
            "account": "alice",
            "name": "n",
            "url": "https://a.example/?token=hunter2",
            "event_types": BATCH_EVENTS,
        },
    }
    changes = [(method, path) for method, path in routes(site) if path.startswith("/admin/") and method != "GET"]
    # These need a loader, and are checked in tests/cli/on_demand.
    changes = [each for each in changes if each not in (("POST", "/admin/models"), ("DELETE", "/admin/models/{model}"))]
    with caplog.at_level("INFO", "slackwater"):
        for count, (method, path) in enumerate(sorted(changes, key=lambda route: route[0] == "DELETE"), 1):
            body = bodies.get(path.rpartition("/")[2], {})
            site.admin.request(method, path.format(**ids), json=body).raise_for_status()
            assert len(site.get("actions")) == caplog.text.count("Admin action") == count, path
    assert "hunter2" not in f"{site.get('actions')} {site.get('webhooks/endpoints')} {caplog.text}"


def test_odd_text_in_any_admin_path_or_query_gets_no_500(site_on_each_database):
    site = site_on_each_database
    batch = site.submit("a")
    for path, operations in site.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items() if path.startswith("/admin/") else ():
            for odd in ("%00", "%ff%25_", "9" * 30, "-1"):
                assert site.admin.request(method, re.sub(r"{\w+}", odd, path), json={}).status_code < 500, path
                for name in (each["name"] for each in operation["parameters"] if each["in"] == "query"):
                    url = f"{path.format(request_id=batch)}?{name}={odd}"
                    assert site.admin.request(method, url).status_code < 500, url
