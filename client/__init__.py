"""A client for a running Slackwater. It imports neither torch nor the server."""

from slackwater.client.api import BatchWarning, Client
from slackwater.client.transport import ApiError, Unreachable
from slackwater.client.types import Answer, Batch, Hold, Model, Page, Progress, Result, Usage, UsageReport
from slackwater.client.webhooks import BadSignature, verify_webhook
from slackwater.core.errors import SlackwaterError

__all__ = [
    "Answer",
    "ApiError",
    "BadSignature",
    "Batch",
    "BatchWarning",
    "Client",
    "Hold",
    "Model",
    "Page",
    "Progress",
    "Result",
    "SlackwaterError",
    "Unreachable",
    "Usage",
    "UsageReport",
    "verify_webhook",
]
