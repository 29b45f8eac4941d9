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
