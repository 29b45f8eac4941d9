"""An account's webhook endpoints, in OpenAI's shapes."""

from typing import Annotated

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from slackwater.core.events import BATCH_EVENTS
from slackwater.protocol.schema import Body, required


class NewEndpoint(Body):
    name: str = required("a string of 1 to 256 characters", min_length=1, max_length=256)
    url: str = required("an http or https URL")
    event_types: Annotated[list[str], Field(fail_fast=True)] = required(
        f"a list of one or more of {', '.join(BATCH_EVENTS)}", min_length=1, max_length=64
    )


class WebhookEndpoint(Struct, tag_field="object", tag="webhook_endpoint"):
    """`signing_secret` appears only in the answer that creates the endpoint."""

    id: str
    name: str
    url: str
    event_types: list[str]
    created_at: int
    signing_secret_hint: str
    signing_secret: str | UnsetType = UNSET


class EndpointList(Struct, tag_field="object", tag="list"):
    data: list[WebhookEndpoint]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedEndpoint(Struct, tag_field="object", tag="webhook_endpoint.deleted"):
    id: str
    deleted: bool = True


class WebhookSecret(Struct, tag_field="object", tag="webhook_secret"):
    signing_secret: str
