"""Account endpoints and a submit's own `webhook_url`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from slackwater.workers.tasks import run_tasks
from tests.support.services import Reply, wait_for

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
        webhooks.create(name="a", url=receiver.url, event_types=["eval.run.failed"])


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


def test_an_endpoint_is_changed_rotated_and_tested_through_the_openai_package(site, receiver):
    webhooks = site.openai().webhooks
    made = webhooks.create(name="a", url=f"{receiver.url}/old", event_types=["batch.failed"])
    changed = webhooks.update(made.id, url=receiver.url, event_types=webhooks.event_types.list().data)
    assert (changed.name, len(changed.event_types)) == ("a", 13)
    secret = webhooks.rotate_secret(made.id).signing_secret
    assert webhooks.test(made.id, event_type="response.completed").status_code == 200
    (post,) = receiver.wait()
    assert webhooks.unwrap(post.body, post.headers, secret=secret).type == "response.completed"
    with pytest.raises(openai.InvalidWebhookSignatureError):
        webhooks.unwrap(post.body, post.headers, secret=made.signing_secret)


def subscribe(site, **changes):
    source = {"type": "workersAi.model", "model_name": "m"}
    fields = {
        "name": "s",
        "source": source,
        "destination": {"type": "queues.queue", "queue_id": "jobs"},
        "events": ["batch.succeeded"],
    }
    return site.cloudflare().queues.subscriptions.create(account_id="a", **fields | changes)


def test_the_cloudflare_package_subscribes_pulls_retries_and_acknowledges(site_on_each_database):
    site = site_on_each_database
    queues, own = site.cloudflare().queues, {"account_id": "a"}
    made, off = subscribe(site), subscribe(site)
    subscribe(site, source={"type": "workersAi.model", "model_name": "another"})
    assert not queues.subscriptions.update(off.id, enabled=False, **own).enabled
    assert len(list(queues.subscriptions.list(per_page=2, **own))) == 3
    assert site.openai().webhooks.list().data == []
    site.worker()
    site.finished(batch := site.submit("a"))

    def pull(lease_ms=60_000):
        return queues.messages.pull("jobs", visibility_timeout_ms=lease_ms, **own).messages

    assert site.admin.post("/client/v4/accounts/a/queues/jobs/messages/pull").json()["result"]["messages"] == []
    (first,) = pull(1)
    event = json.loads(first.body)
    assert (event["payload"]["requestId"], event["metadata"]["eventSubscriptionId"]) == (batch, made.id)
    (second,) = wait_for(pull)
    assert (second.id, second.attempts, pull()) == (first.id, 2, [])
    assert queues.messages.ack("jobs", retries=[{"lease_id": second.lease_id}], **own).retry_count == 1
    assert len(pull()) == 1
    acked = queues.messages.ack("jobs", acks=[{"lease_id": first.lease_id}, {"lease_id": "odd"}], **own)
    assert (acked.ack_count, list(acked.warnings)) == (1, ["odd"])
    assert queues.messages.pull("jobs", **own).message_backlog_count == 0
    assert queues.subscriptions.delete(made.id, **own).id == made.id


def test_a_subscription_can_push_to_a_cloudflare_queue(site, receiver):
    made = subscribe(site, destination={"type": "queues.queue", "queue_id": "q", "url": receiver.url, "token": "t0ken"})
    assert "t0ken" not in made.to_json()
    site.worker()
    batch = site.submit("a")
    wait_for(lambda: receiver.posts)
    (post,) = receiver.posts
    assert (post.headers["authorization"], post.event["body"]["payload"]) == ("Bearer t0ken", {"requestId": batch})


def test_an_event_that_is_being_tried_follows_its_subscription_and_the_new_token_stays_off_the_old_host(site, receiver):
    def place(url, token):
        return {"type": "queues.queue", "queue_id": "q", "url": url, "token": token}

    receiver.respond = lambda post: Reply(500 if post.path == "/hook" else 200)
    made = subscribe(site, destination=place(receiver.url, "old"))
    site.worker()
    site.submit("a")
    wait_for(lambda: receiver.posts)
    site.cloudflare().queues.subscriptions.update(made.id, account_id="a", destination=place(f"{receiver.url}2", "new"))
    wait_for(lambda: receiver.posts[-1].path == "/hook2")
    assert {(post.path, post.headers["authorization"]) for post in receiver.posts} == {
        ("/hook", "Bearer old"),
        ("/hook2", "Bearer new"),
    }
