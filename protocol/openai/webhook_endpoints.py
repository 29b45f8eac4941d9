"""An account's webhook endpoints, in OpenAI's shapes."""

from typing import Annotated

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from slackwater.core.events import ENDPOINT_EVENTS
from slackwater.protocol.common.body import Body, optional, required
from slackwater.protocol.openai.pagination import Page

_TYPES = f"a list of one or more of {', '.join(ENDPOINT_EVENTS)}"


class NewEndpoint(Body):
    name: str = required("a string of 1 to 256 characters", min_length=1, max_length=256)
    url: str = required("an http or https URL")
    event_types: Annotated[list[str], Field(fail_fast=True)] = required(_TYPES, min_length=1, max_length=64)


class EndpointPatch(Body):
    name: str | None = optional("a string of 1 to 256 characters", min_length=1, max_length=256)
    url: str | None = optional("an http or https URL")
    event_types: Annotated[list[str], Field(fail_fast=True)] | None = optional(_TYPES, min_length=1, max_length=64)


class SecretRotation(Body):
    keep_old_secret_active_for_24_hours: bool | None = optional("true or false")


class EndpointTest(Body):
    event_type: str = required(f"one of {', '.join(ENDPOINT_EVENTS)}")


class TestResult(Struct, tag_field="object", tag="webhook_endpoint.test"):
    webhook_endpoint_id: str
    event_type: str
    status_code: int
    success: bool = True


class EventTypes(Struct, tag_field="object", tag="list"):
    data: list[str]


class WebhookEndpoint(Struct, tag_field="object", tag="webhook_endpoint"):
    """`signing_secret` appears only when the endpoint is created or its secret is rotated."""

    id: str
    name: str
    url: str
    event_types: list[str]
    created_at: int
    signing_secret_hint: str
    signing_secret: str | UnsetType = UNSET
    updated_at: int | UnsetType = UNSET


class DeletedEndpoint(Struct, tag_field="object", tag="webhook_endpoint.deleted"):
    id: str
    deleted: bool = True


class WebhookSecret(Struct, tag_field="object", tag="webhook_secret"):
    signing_secret: str


EndpointList = Page[WebhookEndpoint]
