"""The request bodies of the admin API."""

from dataclasses import replace
from typing import Annotated, Any, Literal
from zoneinfo import available_timezones

from pydantic import Field

from slackwater.core import hours
from slackwater.core.models import Capabilities, Controls
from slackwater.protocol.common.body import Body, optional, required, validated_fields
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.limits import MAX_INT32
from slackwater.protocol.openai.webhook_endpoints import NewEndpoint

_NO_CONTROLS = r"^[^\x00-\x1f\x7f-\x9f]*$"
_ACCOUNT = {"max_length": 100, "pattern": r"^[^\x00-\x1f\x7f-\x9f\s]([^\x00-\x1f\x7f-\x9f]*[^\x00-\x1f\x7f-\x9f\s])?$"}
_MAX_COUNT = 2**53
_PRICE = "a number from 0 to 10,000; dollars per million tokens"
_HOURS = f'days and times such as "22:00-06:00" or "{hours.EXAMPLE}"'
_ZONE = 'the name of a time zone, such as "Europe/Berlin" or "UTC"'


class ControlsPatch(Body, extra="forbid"):
    """A field that is left out keeps its value."""

    paused: bool = optional("true or false; true stops this model's queued work")
    slack: float = optional("a number from 0 to 100; the share that queued tokens may add to a step", ge=0, le=100)
    token_target_ms: float | None = optional(
        "a number of milliseconds above 0 and at most 60,000, or null for no target", gt=0, le=60_000
    )
    min_share: float = optional("a number from 0 to 1; the share of the device for a starved queue", ge=0, le=1)
    max_wait_s: float = optional("a number of seconds above 0 and at most 604,800", gt=0, le=604_800)
    max_queued: int | None = optional("a whole number from 1 to 2,147,483,647, or null for no cap", ge=1, le=MAX_INT32)
    gate_close: float = optional("a number from 0 to 1; other processes' load that stops queued work", ge=0, le=1)
    gate_open: float = optional("a number above 0 and at most 1; the load under which it resumes", gt=0, le=1)
    hours: str | None = optional(f"{_HOURS}, or null for all; queued work runs only then", min_length=1, max_length=500)
    time_zone: str = optional(f"{_ZONE}; the one in which `hours` are meant", max_length=100)


def patched_controls(controls: Controls, value: Any, capabilities: Capabilities) -> Controls:
    patched = replace(controls, **validated_fields(ControlsPatch, value))
    if patched.gate_open > patched.gate_close:
        problem = f"({patched.gate_open}) must not be above `gate_close` ({patched.gate_close}); change them together"
        raise field_error(("gate_open",), problem)
    if value.get("token_target_ms") is not None and capabilities.task != "generate":
        raise field_error(("token_target_ms",), "has no effect on an encoder, which generates no tokens; leave it out")
    if "time_zone" in value:
        patched = replace(patched, time_zone=_zone_named(patched.time_zone))
    if patched.hours is not None:
        try:
            hours.parse_hours(patched.hours, patched.time_zone)
        except ValueError as entry:
            raise field_error(("hours",), f'must be {_HOURS}, but it has "{printable(str(entry), 40)}"') from None
    return patched


def _zone_named(name: str) -> str:
    """The zone's own spelling of its name. `localtime` would mean another zone on each host."""
    for known in available_timezones() - {"localtime"}:
        if known.lower() == name.strip().lower():
            return known
    raise field_error(("time_zone",), f'must be {_ZONE}, but it is "{printable(name, 40)}"')


class AccountPatch(Body, extra="forbid"):
    """A field that is left out keeps its value."""

    weight: float = optional("a number from 0.01 to 1,000; its share of queued work beside others", ge=0.01, le=1000)
    monthly_budget: float | None = optional(
        "a number of dollars from 0 to 1,000,000,000, or null for no budget; for each month in UTC", ge=0, le=1e9
    )


class NewPrices(Body, extra="forbid"):
    input: float = required(_PRICE, ge=0, le=10_000)
    cached_input: float = required(f"{_PRICE}, for those of the input that came from the cache", ge=0, le=10_000)
    output: float = required(_PRICE, ge=0, le=10_000)
    queued_discount: float = optional("a number from 0 to 1; the share off for flex and batch, or 0.5", ge=0, le=1)


class KeyRules(Body, extra="forbid"):
    """A key's limits. A field that is left out keeps its value, and null removes the limit."""

    name: str = optional("one line of at most 100 characters", max_length=100, pattern=_NO_CONTROLS)
    expires_at: float | None = optional("seconds since 1970, or null", gt=0, le=2**37)
    models: Annotated[list[str], Field(fail_fast=True)] | None = optional(
        "a list of one or more models' names, or null for all", min_length=1, max_length=1000
    )
    requests_per_minute: int | None = optional("a whole number from 1 to 2,147,483,647, or null", ge=1, le=MAX_INT32)
    tokens_per_minute: int | None = optional("a whole number from 1 to 2,147,483,647, or null", ge=1, le=MAX_INT32)
    token_budget: int | None = optional("a whole number from 0, or null; tokens in the key's life", ge=0, le=_MAX_COUNT)
    max_queued_items: int | None = optional("a whole number from 0, or null", ge=0, le=_MAX_COUNT)
    tier: Literal["flex"] | None = optional('"flex", or null; "flex" runs every held request at queued priority')


class NewKey(KeyRules, extra="forbid"):
    account: str = required("a name of 1 to 100 printable characters; it is created if it is new", **_ACCOUNT)


class NewAccountEndpoint(NewEndpoint):
    account: str = required("the name of an account", **_ACCOUNT)


class Rotation(Body, extra="forbid"):
    keep_old: bool = optional("true or false; unless it is false, the old secret also signs for 24 hours")
