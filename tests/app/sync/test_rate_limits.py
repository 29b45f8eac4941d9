import openai
import pytest


def test_a_keys_requests_are_counted_across_gateways_and_the_429_offers_the_queue(start, redis_url):
    site = start(redis_url=redis_url)
    site.worker()
    _, secret = site.store.keys.create("alice", requests_per_minute=3)
    clients = [site.client(secret), site.another_gateway(secret)]
    answers = [clients[number % 2].post(f"{site.ai}/run/m", json={"prompt": "a"}) for number in range(5)]

    assert [answer.status_code for answer in answers] == [200, 200, 200, 429, 429]
    (error,) = answers[3].json()["errors"]
    assert (error["code"], 1 <= int(answers[3].headers["retry-after"]) <= 20) == (3021, True)
    assert "3 requests per minute" in error["message"]
    assert "queueRequest=true" in error["message"]
    assert clients[0].post(f"{site.ai}/run/m?queueRequest=true", json={"prompt": "a"}).status_code == 202
    assert site.run({"prompt": "a"}).status_code == 200


def test_tokens_that_were_generated_count_and_those_of_a_refused_request_do_not(start):
    site = start(tokens_per_minute=100)
    client = site.openai()

    def chat(text, **options):
        return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}], **options)

    for _ in range(3):
        with pytest.raises(openai.RateLimitError, match="No worker"):
            chat("word " * 200)
    site.worker()
    chat("a", max_tokens=299, extra_body={"ignore_eos": True})
    with pytest.raises(openai.RateLimitError, match="100 tokens per minute") as refusal:
        chat("a", stream=True)
    assert refusal.value.code == "rate_limit_exceeded"
    assert 100 < int(refusal.value.response.headers["retry-after"]) <= 121


@pytest.mark.parametrize("shared_counts", [False, True], ids=["alone", "redis"])
def test_an_overdrawn_key_works_once_its_limit_is_raised(start, request, shared_counts):
    site = start(redis_url=request.getfixturevalue("redis_url") if shared_counts else None)
    site.worker()
    client, key_id = site.new_key(tokens_per_minute=100)

    def status(**body):
        return client.post(f"{site.ai}/run/m", json={"prompt": "a", **body}).status_code

    assert [status(max_tokens=379, ignore_eos=True), status()] == [200, 429]
    site.admin.patch(f"/admin/keys/{key_id}", json={"tokens_per_minute": 1_000_000}).raise_for_status()
    assert status() == 200
