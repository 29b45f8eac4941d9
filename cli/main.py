"""The `slackwater` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Annotated, Any

import typer

from slackwater.cli.bench.command import bench
from slackwater.cli.config import HELP, flag_of, is_list, load_settings, type_of
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings

app = typer.Typer(
    help="Self-hosted inference that runs queued requests in the capacity live traffic leaves.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
keys = typer.Typer(help="Manage API keys.", no_args_is_help=True)
app.add_typer(keys, name="keys")

Command = Callable[..., None]


def _with_flags(names: Iterable[str]) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` one flag for each of these settings, and `--config`."""
    defaults = Settings()

    def parameter(name: str, kind: Any, text: str, metavar: str) -> inspect.Parameter:
        annotation = Annotated[kind, typer.Option(flag_of(name), help=text, metavar=metavar)]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    # Flags stay text here, so that one place checks a value whichever way it came.
    flags = [parameter("config", str | None, "A TOML file of settings.", "FILE")]
    for name in names:
        default = getattr(defaults, name)
        shown = ", ".join(default) if is_list(name) else default
        text = HELP.get(name, "") + (f"  [default: {shown}]" if shown else "")
        metavar = "NUMBER" if type_of(name) in (int, float) else "TEXT"
        flags.append(parameter(name, list[str] | None if is_list(name) else str | None, text, metavar))

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        vars(command)["__signature__"] = inspect.Signature([*own, *flags])
        command.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return command

    return decorate


@app.command()
@_with_flags(field.name for field in fields(Settings))
def serve(**flags: Any) -> None:
    """Run the gateway, a worker for each model, and the tasks on this machine.

    Every flag is also a variable, such as SLACKWATER_PORT, and a key in the --config file.
    """
    from slackwater.cli.serve import run

    run(load_settings(flags, os.environ))


@keys.command("create")
@_with_flags(["data_dir", "database_url"])
def create_key(account: Annotated[str, typer.Argument(help="It is created if it is new.")], **flags: Any) -> None:
    """Make a key for an account and print it. It cannot be shown again."""
    from slackwater.cli.keys import create

    print(create(load_settings(flags, os.environ), account))


@app.command()
@_with_flags(["data_dir"])
def controls(
    model: Annotated[str, typer.Argument(help="A model's name or alias.")],
    paused: Annotated[bool | None, typer.Option("--pause/--resume", help="Hold or release queued work.")] = None,
    slack: Annotated[float | None, typer.Option(help="The share by which queued tokens may slow a sync step.")] = None,
    min_share: Annotated[float | None, typer.Option(help="The share of the device that a starved queue gets.")] = None,
    max_wait_s: Annotated[float | None, typer.Option(help="How long the queue may get less than that.")] = None,
    max_queued: Annotated[int | None, typer.Option(help="A cap on queued items that run at once.")] = None,
    no_max_queued: Annotated[bool, typer.Option("--no-max-queued", help="Remove that cap.")] = False,
    gate_close: Annotated[float | None, typer.Option(help="Pause above this share of load from others.")] = None,
    gate_open: Annotated[float | None, typer.Option(help="Resume below this share.")] = None,
    **flags: Any,
) -> None:
    """Show or change how much of its device a model's queue may take, on a running server.

    It calls SLACKWATER_URL with SLACKWATER_API_KEY; without them, this machine's server with its admin key.
    """
    from slackwater.cli.controls import exchange

    if no_max_queued and max_queued is not None:
        raise SlackwaterError("Give --max-queued or --no-max-queued, not both.")
    given = {
        "paused": paused,
        "slack": slack,
        "min_share": min_share,
        "max_wait_s": max_wait_s,
        "max_queued": max_queued,
        "gate_close": gate_close,
        "gate_open": gate_open,
    }
    changes: dict[str, object] = {name: value for name, value in given.items() if value is not None}
    if no_max_queued:
        changes["max_queued"] = None
    print(exchange(load_settings(flags, os.environ), model, changes))


app.command()(bench)


def main() -> None:
    try:
        app(prog_name="slackwater")
    except SlackwaterError as error:
        sys.exit(str(error))
