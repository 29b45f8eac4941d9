"""One attempt at a delivery: sign it, send it, and store what came of it."""

import logging
import random
import time
from datetime import UTC, datetime

from standardwebhooks import Webhook

from slackwater.core.logs import request_id, request_log
from slackwater.protocol.events import encode_event
from slackwater.store.types import DeliveryAttempt, DeliveryLease
from slackwater.store.webhooks.outbox import Outbox
from slackwater.workers.tasks.sender import Sender

log = logging.getLogger(__name__)

FIRST_RETRY_S = 2.0
LONGEST_RETRY_S = 3600.0
GIVE_UP_AFTER_S = 3 * 24 * 3600.0
# How long past its deadline an attempt has to store its outcome, before its sender is taken for dead.
SETTLE_S = 5.0
_GONE = 410


def retry_delay_s(attempt: int, age_s: float, retry_after_s: float = 0.0) -> float | None:
    """How long to wait after a failed attempt (the first is 1), or None to give up.

    The wait doubles, with jitter so that deliveries that failed together do not return together. The last attempt
    falls at the end of the three days, even if the receiver asked for longer.
    """
    if age_s >= GIVE_UP_AFTER_S:
        return None
    backoff_s = min(FIRST_RETRY_S * 2.0 ** min(attempt - 1, 32), LONGEST_RETRY_S) * random.uniform(0.5, 1.0)
    return min(max(backoff_s, retry_after_s), GIVE_UP_AFTER_S - age_s)


class WebhookDeliverer:
    def __init__(self, outbox: Outbox, sender: Sender) -> None:
        self._outbox = outbox
        self._sender = sender

    def deliver(self, lease: DeliveryLease) -> None:
        attempt = self._outbox.begin(lease, lease_s=self._sender.timeout_s + SETTLE_S)
        if attempt is None:
            return
        request_id.set(attempt.event.batch)
        headers, body = _message(attempt)
        began = time.monotonic()
        response = self._sender.post(attempt.url, headers, body, trusted=attempt.trusted)
        record = response.outcome, response.excerpt, time.monotonic() - began
        if response.status is not None and 200 <= response.status < 300:
            self._outbox.delivered(lease, *record)
            request_log.info("announced", extra={"fields": {"event": attempt.event.type, "attempt": attempt.number}})
            return
        failure = f"Webhook {attempt.webhook_id} of batch {attempt.event.batch}, attempt {attempt.number}"
        delay_s = retry_delay_s(attempt.number, attempt.age_s, response.retry_after_s)
        if delay_s is None or response.status == _GONE or attempt.is_test:
            self._outbox.give_up(lease, *record)
            log.warning("%s: %s; giving up", failure, response.outcome)
        else:
            self._outbox.retry(lease, *record, after_s=delay_s)
            log.warning("%s: %s; trying again in %.0f s", failure, response.outcome, delay_s)


def _message(attempt: DeliveryAttempt) -> tuple[dict[str, str], bytes]:
    body, now = encode_event(attempt.event, attempt.subscription), datetime.now(UTC)
    if attempt.to_queue:
        return {"authorization": f"Bearer {''.join(attempt.secrets)}"}, b'{"body":%b}' % body
    signatures = (Webhook(secret).sign(attempt.webhook_id, now, body.decode()) for secret in attempt.secrets)
    headers = {"webhook-id": attempt.webhook_id, "webhook-timestamp": str(int(now.timestamp()))}
    return headers | {"webhook-signature": " ".join(signatures)}, body
