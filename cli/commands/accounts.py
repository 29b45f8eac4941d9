"""`slackwater accounts`: each account's weight and monthly budget."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import quote

import typer
from typer import Argument, Option

from slackwater.cli.commands.admin import call_admin, changes_of
from slackwater.cli.flags import Json, calls_server
from slackwater.cli.text import dollars, table
from slackwater.core.errors import SlackwaterError

commands = typer.Typer(help="Show and change accounts' weights and monthly budgets.", no_args_is_help=True)


@commands.command("list")
@calls_server
def list_accounts(as_json: Json = False, **flags: Any) -> None:
    """List every account, with its weight, its budget and what it has spent this month."""
    listed = call_admin(flags, "GET", "accounts")
    print(json.dumps(listed, indent=2) if as_json else _account_table(listed))


@commands.command("set")
@calls_server
def set_account(
    name: Annotated[str, Argument(help="An account's name.")],
    weight: Annotated[float | None, Option(help="Its share of queued work, beside others' weights.")] = None,
    monthly_budget: Annotated[float | None, Option(metavar="DOLLARS", help="For each month in UTC.")] = None,
    no_monthly_budget: Annotated[bool, Option("--no-monthly-budget", help="Remove that budget.")] = False,
    **flags: Any,
) -> None:
    """Change an account's weight or monthly budget. Work that waited for a higher budget goes on."""
    given = {"weight": weight, "monthly_budget": monthly_budget}
    if not (changes := changes_of(given, monthly_budget=("--no-monthly-budget", no_monthly_budget))):
        raise SlackwaterError("Say what to change: --weight, --monthly-budget or --no-monthly-budget.")
    print(_account_table([call_admin(flags, "PATCH", f"accounts/{quote(name, safe='')}", changes)]))


def _account_table(accounts: Sequence[Mapping[str, Any]]) -> str:
    def row(account: Mapping[str, Any]) -> list[str]:
        budget = "none" if account["monthly_budget"] is None else dollars(account["monthly_budget"])
        return [account["name"], f"{account['weight']:g}", budget, dollars(account["spent_this_month"])]

    return table(["account", "weight", "monthly budget", "spent this month"], map(row, accounts))
