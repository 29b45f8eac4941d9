import subprocess
import sys

import httpx
import pytest

from slackwater.client import ApiError, BadSignature, Client, Unreachable, verify_webhook
from tests.support.services import free_port


@pytest.fixture
def client(shared):
    with Client(shared.url, shared.secret) as client:
        yield client


def test_run_stream_and_errors(client):
    answer = client.run("m", "one two", affinity="a")
    assert (answer.text, answer.finish_reason, answer.usage.completion_tokens) == ("one two", "stop", 2)
    for model in ("m", "@cf/moonshotai/kimi-k2.5"):
        assert list(client.stream(model, {"prompt": "one t\u2028wo"})) == ["one", " t\u2028wo"]
    with pytest.raises(ApiError):
        list(client.stream("m", "one !fail"))
    with pytest.raises(ApiError, match="temperature") as refusal:
        client.run("m", {"prompt": "a", "temperature": -1})
    assert (refusal.value.status, refusal.value.code) == (400, 5006)


def test_results_come_while_a_batch_runs_and_it_can_be_cancelled_and_deleted(client):
    batch = client.submit("m", ["first", {"prompt": "!block", "external_reference": "b"}])
    results = client.results(batch)
    assert next(results).answer.text == "first"
    with pytest.raises(TimeoutError):
        client.wait(batch, timeout_s=0)
    client.cancel(batch)
    assert [(each.index, each.external_reference, each.cancelled) for each in results] == [(1, "b", True)]
    assert client.wait(batch).status == "cancelled" and batch in [each.id for each in client.batches()]
    client.delete(batch)
    assert batch not in [each.id for each in client.batches()]


def test_a_lost_answer_repeats_a_submit_once_only_and_a_live_request_never(client, shared, monkeypatch):
    real, calls = httpx.HTTPTransport.handle_request, []

    def lossy(transport, request):
        calls.append(response := real(transport, request))
        if len(calls) in (1, 3):
            response.read()
            raise httpx.ReadError("lost")
        return response

    before = len(shared.batches())
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lossy)
    client.submit("m", ["a"])
    with pytest.raises(Unreachable):
        client.run("m", "a")
    assert (len(calls), len(shared.batches())) == (3, before + 1)


def test_a_server_that_is_down_is_named():
    with (
        Client(url := f"http://127.0.0.1:{free_port()}", "key", retry_s=0.3) as client,
        pytest.raises(Unreachable, match=url),
    ):
        client.models()


def test_a_real_webhook_verifies_and_a_changed_one_does_not(site, receiver):
    site.worker(), site.tasks()
    with Client(site.url, site.admin_key) as client:
        batch = client.submit("m", ["a"], webhook_url=receiver.url)
        secret = client.call("GET", "/v1/webhook_secret")["signing_secret"]
    (post,) = receiver.wait("succeeded")
    assert batch in str(verify_webhook(post.body, post.headers, secret))
    for body, headers in ((post.body + b" ", post.headers), (post.body, post.headers | {"webhook-signature": "x"})):
        with pytest.raises(BadSignature):
            verify_webhook(body, headers, secret)


@pytest.mark.parametrize(
    ("module", "heavy"), [("client", "torch fastapi sqlalchemy numpy"), ("cli.main", "httpx numpy pydantic pyarrow")]
)
def test_what_must_start_quickly_loads_nothing_heavy(module, heavy):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, slackwater.{module}; print(*sys.modules)"], text=True
    )
    assert not set(loaded.split()) & set(heavy.split())
