import asyncio

import pytest
import redis

from slackwater.store.accounts import rates
from slackwater.store.accounts.rates import Charge, TokenBuckets


@pytest.fixture(params=["alone", "redis"])
def take(request):
    with asyncio.Runner() as runner:
        buckets = TokenBuckets(request.getfixturevalue("redis_url") if request.param == "redis" else None)
        yield lambda *draws: runner.run(buckets.take(draws))
        runner.run(buckets.close())


def test_a_bucket_gives_a_minutes_allowance_and_then_says_how_long_to_wait(take):
    assert [take(Charge("a", 3, 1)) for _ in range(3)] == [[0]] * 3
    assert 10 < take(Charge("a", 3, 1))[0] <= 20
    assert take(Charge("b", 3, 1)) == [0]


def test_a_refusal_by_one_bucket_draws_nothing_from_the_other(take):
    take(Charge("empty", 1, 1))
    assert [bool(wait_s) for wait_s in take(Charge("full", 1, 1), Charge("empty", 1, 1))] == [False, True]
    assert take(Charge("full", 1, 1)) == [0]


def test_what_is_owed_is_paid_off_at_a_raised_limit(take):
    take(Charge("a", 100, 380), Charge("b", 100, 380))
    assert take(Charge("a", 1_000_000, 1)) == [0]
    for _ in range(2):  # A refusal converts the debt too, and only once.
        assert 45 < take(Charge("b", 200, 1))[0] <= 55


def test_a_lowered_limit_counts_what_was_spent_but_does_no_more_than_empty_the_bucket(take):
    take(Charge("some", 6, 3), Charge("much", 1_000_000, 900_000))
    assert 10 < take(Charge("some", 3, 1))[0] <= 20
    assert 50 < take(Charge("much", 1, 1))[0] <= 60


def test_a_request_that_began_under_an_earlier_limit_settles_at_the_current_one(take):
    take(Charge("a", 1_000_000, 1))
    take(Charge("a", 60, 10))
    take(Charge("a", 1_000_000, 170, even_if_empty=True))
    assert 110 < take(Charge("a", 60, 1))[0] <= 122


def test_a_bucket_in_redis_stays_as_release_73b6fa9_reads_and_writes_it(redis_url):
    async def take():
        buckets = TokenBuckets(redis_url)
        waits = [await buckets.take([Charge(bucket, 60, 30)]) for bucket in ("old", "new")]
        await buckets.close()
        return waits

    with redis.Redis.from_url(redis_url) as client:
        now = client.time()[0]
        client.set("slackwater:rate:old", now + 180)
        (old,), (new,) = asyncio.run(take())
        assert (110 < old <= 121, new, 30 <= float(client.get("slackwater:rate:new")) - now < 40) == (True, 0, True)


def test_a_large_charge_overdraws_and_can_be_refunded(take):
    assert take(Charge("a", 60, 180)) == [0]
    assert 110 < take(Charge("a", 60, 1))[0] <= 121
    assert take(Charge("a", 60, -170, even_if_empty=True)) == take(Charge("a", 60, 1)) == [0]


def test_a_burst_gets_no_more_than_the_allowance(redis_url):
    async def burst():
        buckets = TokenBuckets(redis_url)
        waits = await asyncio.gather(*(buckets.take([Charge("a", 3, 1)]) for _ in range(300)))
        await buckets.close()
        return waits

    assert asyncio.run(burst()).count([0]) == 3


def test_buckets_are_kept_here_while_redis_is_down_and_shared_again_afterwards(redis_server, monkeypatch):
    monkeypatch.setattr(rates, "RECONNECT_S", 0)

    async def story():
        one, other = TokenBuckets(redis_server.url), TokenBuckets(redis_server.url)

        async def admitted(*gateways, bucket):
            return [await each.take([Charge(bucket, 1, 1)]) == [0] for each in gateways]

        assert await admitted(one, other, bucket="before") == [True, False]
        redis_server.stop()
        assert await admitted(one, other, one, bucket="during") == [True, True, False]
        redis_server.start()
        assert await admitted(one, other, bucket="after") == [True, False]
        await asyncio.gather(one.close(), other.close())

    asyncio.run(story())
