import threading

from slackwater.core.requests import Tier
from slackwater.engine.preparation import Preparation
from tests.engine.harness import request


def test_one_accounts_slow_images_keep_no_other_accounts_sync_request_waiting():
    finish = threading.Event()

    def prepare(one):
        if one.cache_salt == b"a":
            finish.wait()
        return []

    preparation = Preparation(prepare)
    try:
        for number, account in enumerate([*[b"a"] * 20, b"b"]):
            (one := request(number, [1], 1, Tier.SYNC)).cache_salt = account
            preparation.start(one)
        preparation.pending[20][1].result(timeout=10)
        assert [(each.id, tiles) for each, tiles in preparation.take_finished()] == [(20, [])]
    finally:
        finish.set()
