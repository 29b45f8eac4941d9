"""The request fields that say how to serve a request of any task: its tier, streaming and session affinity."""

from typing import Annotated, NamedTuple

from pydantic import Field

from slackwater.core.requests import Tier
from slackwater.protocol.common.body import Body, optional

AFFINITY_HEADER = "x-session-affinity"


class RequestOptions(NamedTuple):
    """How a client that holds its connection wants to be answered."""

    tier: Tier
    stream: bool
    reject_if_busy: bool
    affinity: str | None


class CallOptions(Body):
    rejectIfBusy: bool | None = optional("true or false; true answers 429 instead of waiting for a slot")
    queueRequest: bool | None = optional("true or false; on `ai/run`, the same as the query parameter")
    headers: Annotated[dict[str, str], Field(fail_fast=True)] | None = optional(
        'an object of strings such as {"x-session-affinity": "session-1"}'
    )

    @property
    def affinity(self) -> str | None:
        """The session affinity header, which Workers AI's binding sends in the body."""
        return next((value for name, value in (self.headers or {}).items() if name.lower() == AFFINITY_HEADER), None)


class ServingFields(Body):
    options: CallOptions | None = optional('an object such as {"rejectIfBusy": true}')
    rejectIfBusy: bool | None = optional("true or false; the same as in `options`")
    prompt_cache_key: str | None = optional(f"a string; the same as the header {AFFINITY_HEADER}")
    service_tier: str | None = optional('a string; "flex" holds the call while it runs at queued priority')

    @property
    def request_options(self) -> RequestOptions:
        return RequestOptions(
            tier=Tier.FLEX if self.service_tier == "flex" else Tier.SYNC,
            stream=False,
            reject_if_busy=bool(self.rejectIfBusy or (self.options and self.options.rejectIfBusy)),
            affinity=(self.options.affinity if self.options else None) or self.prompt_cache_key,
        )
