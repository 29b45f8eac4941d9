"""Turns settings into a command's flags."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from slackwater.cli.config import HELP
from slackwater.core.config import flag_of, is_list, type_of
from slackwater.core.settings import Settings

Command = Callable[..., None]

STORE = ["data_dir", "database_url"]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_WHICH_SERVER = (
    "It calls SLACKWATER_URL with SLACKWATER_API_KEY; without them, this machine's server with its admin key."
)


def with_flags(names: Iterable[str]) -> Callable[[Command], Command]:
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
        kind = bool | None if type_of(name) is bool else list[str] | None if is_list(name) else str | None
        flags.append(parameter(name, kind, text, "" if type_of(name) is bool else metavar))

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        vars(command)["__signature__"] = inspect.Signature([*own, *flags])
        command.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return command

    return decorate


def calls_server(command: Command) -> Command:
    command.__doc__ = f"{command.__doc__}\n\n{_WHICH_SERVER}"
    return with_flags(["data_dir"])(command)
