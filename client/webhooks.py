"""Checks that a webhook came from the server."""

from collections.abc import Mapping
from typing import Any

from standardwebhooks import Webhook
from standardwebhooks.webhooks import WebhookVerificationError

from slackwater.core.errors import SlackwaterError


class BadSignature(SlackwaterError):
    pass


def verify_webhook(body: bytes | str, headers: Mapping[str, str], secret: str) -> dict[str, Any]:
    """Check a webhook's signature, and return its event.

    Pass the body exactly as it arrived. A webhook that is over five minutes old is rejected as a replay.
    """
    try:
        return dict(Webhook(secret).verify(body, dict(headers.items())))
    except (WebhookVerificationError, ValueError) as error:
        raise BadSignature(f"The webhook is not signed with this secret, or is too old ({error}).") from None
