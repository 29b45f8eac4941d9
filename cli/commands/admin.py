"""The commands that call a running server's admin API: controls, pause, resume, keys and usage."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer
from typer import Argument, Option

from slackwater.cli.flags import STORE, Json, calls_server, with_flags
from slackwater.cli.installation import require_server
from slackwater.cli.text import dollars, table
from slackwater.core.config import flag_of, load_settings
from slackwater.core.errors import SlackwaterError
from slackwater.core.hours import EXAMPLE

keys = typer.Typer(help="Manage API keys.", no_args_is_help=True)

_Models = Annotated[list[str] | None, Argument(help="Models' names or aliases.  [default: all]")]
_KeyId = Annotated[str, Argument(help="As `keys list` shows it.")]


def call_admin(flags: Mapping[str, Any], method: str, path: str, body: Mapping[str, object] | None = None) -> Any:
    from slackwater.cli.client import call

    return call(load_settings(flags, os.environ), method, path, body)


def changes_of(given: Mapping[str, object], **removals: tuple[str, bool]) -> dict[str, object]:
    """The body of a PATCH, from flags. `removals` has, by field, the flag that clears it and whether it was given."""
    changes = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        if isinstance(value, float) and not math.isfinite(value):  # As JSON it would be null, which clears the field.
            raise SlackwaterError(
                f"Give {flag_of(name)} a number" + (f", or use {removals[name][0]}." if name in removals else ".")
            )
    for name, (flag, is_given) in removals.items():
        if is_given and name in changes:
            raise SlackwaterError(f"Give {flag_of(name)} or {flag}, not both.")
        if is_given:
            changes[name] = None
    return changes


@calls_server
def controls(
    model: Annotated[str, typer.Argument(help="A model's name or alias.")],
    paused: Annotated[bool | None, typer.Option("--pause/--resume", help="Hold or release queued work.")] = None,
    slack: Annotated[float | None, typer.Option(help="The share by which queued tokens may slow a sync step.")] = None,
    token_target_ms: Annotated[
        float | None, typer.Option(help="The time per live token that queued work may fill, if more than slack allows.")
    ] = None,
    no_token_target: Annotated[bool, typer.Option("--no-token-target", help="Remove that target.")] = False,
    min_share: Annotated[float | None, typer.Option(help="The share of the device that a starved queue gets.")] = None,
    max_wait_s: Annotated[float | None, typer.Option(help="How long the queue may get less than that.")] = None,
    max_queued: Annotated[int | None, typer.Option(help="A cap on queued items that run at once.")] = None,
    no_max_queued: Annotated[bool, typer.Option("--no-max-queued", help="Remove that cap.")] = False,
    gate_close: Annotated[float | None, typer.Option(help="Pause above this share of load from others.")] = None,
    gate_open: Annotated[float | None, typer.Option(help="Resume below this share.")] = None,
    hours: Annotated[str | None, Option(help=f"When queued work may run, such as '{EXAMPLE}'.")] = None,
    no_hours: Annotated[bool, Option("--no-hours", help="Let it run at any time.")] = False,
    time_zone: Annotated[str | None, Option(help="The zone of the hours, such as Europe/Berlin.")] = None,
    **flags: Any,
) -> None:
    """Show or change how much of its device a model's queue may take, on a running server."""
    given = {
        "paused": paused,
        "slack": slack,
        "token_target_ms": token_target_ms,
        "min_share": min_share,
        "max_wait_s": max_wait_s,
        "max_queued": max_queued,
        "gate_close": gate_close,
        "gate_open": gate_open,
        "hours": hours,
        "time_zone": time_zone,
    }
    changes = changes_of(
        given,
        max_queued=("--no-max-queued", no_max_queued),
        token_target_ms=("--no-token-target", no_token_target),
        hours=("--no-hours", no_hours),
    )
    path = f"models/{quote(model, safe='')}/controls"
    print(json.dumps(call_admin(flags, "PATCH" if changes else "GET", path, changes or None), indent=2))


@calls_server
def pause(models: _Models = None, **flags: Any) -> None:
    """Hold queued work. Live requests go on, and submits are still accepted."""
    _set_paused(flags, models, True)


@calls_server
def resume(models: _Models = None, **flags: Any) -> None:
    """Let queued work run again."""
    _set_paused(flags, models, False)


def _set_paused(flags: Mapping[str, Any], models: Sequence[str] | None, paused: bool) -> None:
    for model in models or [model["name"] for model in call_admin(flags, "GET", "models")]:
        now = call_admin(flags, "PATCH", f"models/{quote(model, safe='')}/controls", {"paused": paused})
        hours = f" in its hours, {now['hours']} ({now['time_zone']})" if now.get("hours") else ""
        print(f"Queued work for {model} {'is paused' if paused else f'may run{hours}'}.")


@keys.command("create")
@with_flags(STORE)
def create_key(
    account: Annotated[str, Argument(help="It is created if it is new.")],
    name: Annotated[str | None, Option(help="What the key is for.")] = None,
    expires_in_days: Annotated[float | None, Option(min=0)] = None,
    models: Annotated[list[str] | None, Option("--model", help="A model that it may use.  [default: all]")] = None,
    requests_per_minute: Annotated[int | None, Option(help="Limits its sync requests.")] = None,
    tokens_per_minute: Annotated[int | None, Option(help="Limits its sync tokens.")] = None,
    token_budget: Annotated[int | None, Option(help="The tokens that it may use in all.")] = None,
    max_queued_items: Annotated[int | None, Option(help="The unfinished items that it may have.")] = None,
    flex: Annotated[bool, Option("--flex", help="Run its every request at queued priority.")] = False,
    **flags: Any,
) -> None:
    """Make a key for an account and print it. It cannot be shown again.

    With SLACKWATER_URL it calls that server. Otherwise it opens the database, so no server need be running.
    """
    given = {
        "account": account,
        "name": name,
        "expires_at": None if expires_in_days is None else time.time() + 86400 * expires_in_days,
        "models": models or None,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "token_budget": token_budget,
        "max_queued_items": max_queued_items,
        "tier": "flex" if flex else None,
    }
    body = {name: value for name, value in given.items() if value is not None}
    if os.environ.get("SLACKWATER_URL") and not flags["database_url"]:
        print(call_admin(flags, "POST", "keys", body)["secret"])
    else:
        from slackwater.cli.keys import create_key_offline

        require_server("Without SLACKWATER_URL, `slackwater keys create`")
        print(create_key_offline(load_settings(flags, os.environ), body))


@keys.command("list")
@calls_server
def list_keys(as_json: Json = False, **flags: Any) -> None:
    """List every key, with its account, state and use."""
    listed = call_admin(flags, "GET", "keys")
    rows = ((key["id"], key["account"], key["name"], _state(key), key["tokens_used"]) for key in listed)
    print(json.dumps(listed, indent=2) if as_json else table(["id", "account", "name", "state", "tokens"], rows))


def _state(key: Mapping[str, Any]) -> str:
    if key["revoked_at"]:
        return "revoked"
    if key["expires_at"] and key["expires_at"] <= time.time():
        return "expired"
    if key["token_budget"] is not None and key["tokens_used"] >= key["token_budget"]:
        return "budget spent"
    return f"until {datetime.fromtimestamp(key['expires_at'], UTC):%Y-%m-%d}" if key["expires_at"] else "active"


@keys.command("set")
@calls_server
def set_key(
    key_id: _KeyId,
    token_budget: Annotated[int | None, Option(help="The tokens that it may use in all.")] = None,
    no_token_budget: Annotated[bool, Option("--no-token-budget", help="Remove that budget.")] = False,
    **flags: Any,
) -> None:
    """Change a key's token budget. Work that waited for a higher one goes on."""
    changes = changes_of({"token_budget": token_budget}, token_budget=("--no-token-budget", no_token_budget))
    if not changes:
        raise SlackwaterError("Say what to change: --token-budget or --no-token-budget.")
    key = call_admin(flags, "PATCH", _key_path(key_id), changes)
    budget = "no token budget" if key["token_budget"] is None else f"a budget of {key['token_budget']:,}"
    print(f"{key['id']} of {key['account']} has used {key['tokens_used']:,} tokens, and has {budget}.")


@keys.command("revoke")
@calls_server
def revoke_key(key_id: _KeyId, **flags: Any) -> None:
    """Stop a key for good. Its batches still run."""
    key = call_admin(flags, "POST", f"{_key_path(key_id)}/revoke")
    print(f"Revoked {key['id']} of {key['account']}.")


def _key_path(key_id: str) -> str:
    if not key_id.startswith("key_"):  # A secret given by mistake must not end up in a URL.
        raise SlackwaterError("Give the key's id, which starts with key_; `slackwater keys list` shows it.")
    return f"keys/{quote(key_id, safe='')}"


@calls_server
def usage(
    by: Annotated[str, Option(help="Any of day, account, key, model and tier.")] = "account,model,tier",
    first: Annotated[str | None, Option("--from", help="The first day in UTC, such as 2026-12-01.")] = None,
    last: Annotated[str | None, Option("--to", help="The last day, which is included.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show tokens used and their cost: every account's with the admin key, and otherwise the key's own account's."""
    from slackwater.cli.client import connect
    from slackwater.client import ApiError
    from slackwater.client.api import USAGE_PATH

    given = {"by": by, "from": first, "to": last, "format": "csv" if as_csv else None}
    query, own = urlencode({name: value for name, value in given.items() if value is not None}), None
    with connect(load_settings(flags, os.environ)) as client:
        try:
            lines = client.call("GET", f"/admin/usage?{query}")
        except ApiError as error:
            if error.status != 403:
                raise
            lines = client.call("GET", f"{USAGE_PATH}?{query}")
            if not as_csv:
                own, lines = lines["result"], lines["result"]["usage"]
    if as_csv:
        print(lines, end="")
    elif as_json:
        print(json.dumps(lines, indent=2))
    elif not lines:
        print("Nothing was used in those days.")
    else:
        names = [
            name for name, value in lines[0].items() if value is not None and name not in ("cost", "unpriced_requests")
        ]
        print(table([*names, "cost"], ([*(line[name] for name in names), _cost(line)] for line in lines)))
    if own and not as_json:
        print(*_budgets(own["account"], own["key"]), sep="\n")


def _budgets(account: Mapping[str, Any], key: Mapping[str, Any]) -> Iterator[str]:
    of_budget = "" if account["monthly_budget"] is None else f" of {dollars(account['monthly_budget'])}"
    yield f"The account has spent {dollars(account['spent_this_month'])}{of_budget} this month."
    if key["token_budget"] is not None:
        yield f"This key has used {key['tokens_used']:,} of its {key['token_budget']:,} tokens."


def _cost(line: Mapping[str, Any]) -> str:
    if line["cost"] is None:
        return "unknown"
    return f"${line['cost']:,.6f}" + (" and some unpriced" if line["unpriced_requests"] else "")
