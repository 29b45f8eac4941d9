import asyncio
import random
import threading

from slackwater.workers.shares import FairSemaphore, FairThreads, Shares
from tests.workers.backends.attached.test_backend import in_loop


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def fill(shares, account):
    while shares.has_room(account):
        shares.take(account)
    return shares.held[account]


def test_each_account_that_comes_gets_an_equal_share_until_twice_the_capacity_is_held():
    shares = Shares(12)
    assert [fill(shares, account) for account in "abcde"] == [12, 6, 4, 2, 0]


def test_two_accounts_that_both_want_everything_settle_at_half_each():
    shares, chance = Shares(12), random.Random(0)
    for _ in range(100):
        fill(shares, "a")
        fill(shares, "b")
        shares.give_back(chance.choice("ab"))
    assert (fill(shares, "a"), fill(shares, "b")) == (6, 6)


@in_loop
async def test_an_account_with_less_overtakes_the_calls_that_wait():
    semaphore = FairSemaphore(2)
    a, b = ([asyncio.create_task(semaphore.acquire(account)) for _ in range(5)] for account in "ab")

    async def started():
        await settle()
        return [sum(task.done() for task in tasks) for tasks in (a, b)]

    assert await started() == [2, 1]
    semaphore.release("a")
    assert await started() == [2, 1]
    semaphore.release("b")
    assert await started() == [2, 2]


@in_loop
async def test_a_unit_stays_free_for_an_account_that_called_lately():
    now = 0.0
    semaphore = FairSemaphore(4, expect_s=60, clock=lambda: now)
    async with semaphore.hold("b"):
        pass
    a = [asyncio.create_task(semaphore.acquire("a")) for _ in range(9)]
    await settle()
    assert sum(task.done() for task in a) == 3
    now = 61.0
    semaphore.release("a")
    await settle()
    assert sum(task.done() for task in a) == 5


@in_loop
async def test_a_call_that_is_cancelled_before_or_at_its_turn_keeps_nothing():
    semaphore = FairSemaphore(1)
    await semaphore.acquire("a")
    early, late, last = (asyncio.create_task(semaphore.acquire("a")) for _ in range(3))
    await settle()
    early.cancel()
    semaphore.release("a")
    late.cancel()
    await asyncio.wait_for(last, 60)


@in_loop
async def test_work_that_its_caller_left_still_counts_and_never_takes_anothers_thread():
    threads, release, started = FairThreads(2, "test"), threading.Event(), []
    try:
        for _ in range(8):
            call = asyncio.create_task(threads.run("a", lambda: started.append(1) or release.wait(60)))
            await settle()
            call.cancel()
        assert await asyncio.wait_for(threads.run("b", lambda: "done"), 30) == "done"
        assert len(started) <= 2
    finally:
        release.set()
        threads.close()
