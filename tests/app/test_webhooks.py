"""Account endpoints and a submit's own `webhook_url`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from slackwater.workers.tasks import run_tasks

SUCCEEDED = "cf.workersAi.model.batch.succeeded"
SECRET = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3"


@pytest.fixture
def site(start):
    site = start(webhook_allow=("127.0.0.1",))
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        tasks = pool.submit(run_tasks, site.settings, site.store, stop)
        yield site
        stop.set()
        tasks.result()


def test_openai_package_manages_endpoints_that_only_their_account_sees(site, receiver):
    webhooks = site.openai().webhooks
    made = [webhooks.create(name=name, url=receiver.url, event_types=[SUCCEEDED]) for name in ("a", "b\x00", "c")]
    assert {endpoint.id: endpoint.name for endpoint in webhooks.list(limit=2)} == {each.id: each.name for each in made}
    assert made[0].signing_secret not in webhooks.retrieve(made[0].id).to_json()

    other, path = site.client(site.admin_key), f"/v1/webhook_endpoints/{made[0].id}"
    assert (other.get(path).status_code, other.delete(path).status_code) == (404, 404)
    assert other.get("/v1/webhook_endpoints").json()["data"] == []

    assert webhooks.delete(made[0].id).deleted
    with pytest.raises(openai.NotFoundError):
        webhooks.retrieve(made[0].id)
    with pytest.raises(openai.BadRequestError, match=SUCCEEDED):
        webhooks.create(name="a", url=receiver.url, event_types=["batch.completed"])


def test_each_receiver_can_verify_with_its_own_secret(site, receiver):
    endpoint = site.openai().webhooks.create(name="a", url=f"{receiver.url}/endpoint", event_types=[SUCCEEDED])
    default = site.http.get("/v1/webhook_secret").json()["signing_secret"]
    site.worker()
    jobs = {
        site.submit("a", webhook_url=f"{receiver.url}/default"),
        site.submit("a", webhook_url=f"{receiver.url}/own", webhook_secret=SECRET),
    }
    secrets = {"/hook/endpoint": endpoint.signing_secret, "/hook/default": default, "/hook/own": SECRET}
    posts = receiver.wait("batch.succeeded", count=4)
    assert {post.path for post in posts} == secrets.keys()
    assert {post.verify(secrets[post.path])["payload"]["requestId"] for post in posts} == jobs


def test_only_the_admin_key_may_name_a_private_address(start, receiver):
    site = start()
    submit = {"queueRequest": True, "prompt": "a", "webhook_url": receiver.url}
    endpoint = {"name": "a", "url": receiver.url, "event_types": [SUCCEEDED]}
    for client, statuses in ((site.http, (400, 400)), (site.client(site.admin_key), (202, 200))):
        submitted = client.post(f"{site.ai}/run/m", json=submit)
        assert (submitted.status_code, client.post("/v1/webhook_endpoints", json=endpoint).status_code) == statuses


def test_bad_webhook_url_or_secret_queues_nothing(site, receiver):
    for beside in (
        {"webhook_url": "nowhere"},
        {"webhook_url": receiver.url + "\x00"},
        {"webhook_secret": SECRET},
        {"webhook_url": receiver.url, "webhook_secret": "short\x00"},
    ):
        assert site.run({"requests": [{"prompt": "a"}], **beside}, "?queueRequest=true").status_code == 400
    assert site.batches() == []
