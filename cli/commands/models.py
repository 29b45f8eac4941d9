"""`slackwater models`: list, add and remove the models of a running server."""

import json
import os
import time
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import quote

import typer

from slackwater.cli.flags import Json, calls_server
from slackwater.cli.text import duration, one_line, table
from slackwater.core.config import load_settings
from slackwater.core.errors import SlackwaterError

commands = typer.Typer(help="List, add and remove models while the server runs.", no_args_is_help=True)

_POLL_S = 1.0


def _call(flags: Mapping[str, Any], method: str, path: str, body: Mapping[str, object] | None = None) -> Any:
    from slackwater.cli.client import call

    return call(load_settings(flags, os.environ), method, path, body)


@commands.command("list")
@calls_server
def list_models(as_json: Json = False, **flags: Any) -> None:
    """Show each model, and whether it is loaded."""
    models = _call(flags, "GET", "models/states")
    if as_json:
        return print(json.dumps(models, indent=2))
    rows = [
        (
            each["name"],
            "removed" if each["removed"] else "on demand" if each["on_demand"] else "always on",
            each["state"].replace("_", " "),
            duration(max(time.time() - each["since"], 0)) if each["since"] else "",
            each["pending_items"],
        )
        for each in models
    ]
    print(table(["MODEL", "KIND", "STATE", "FOR", "PENDING ITEMS"], rows))
    for each in models:
        if each["error"]:
            print(one_line(f"{each['name']}: {each['error']}", 1000))


@commands.command("add")
@calls_server
def add_model(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder on the workers' hosts.")], **flags: Any
) -> None:
    """Download a model and offer it on demand. It stays after a restart."""
    state = _call(flags, "POST", "models?wait_s=20", {"name": model})
    if state["state"] == "downloading":
        print(f"Downloading {model}. That goes on if you stop waiting.", flush=True)
    while state and state["state"] == "downloading":
        time.sleep(_POLL_S)
        state = next((each for each in _call(flags, "GET", "models/states") if each["name"] == model), None)
    if state is None or state["state"] == "no_worker":
        raise SlackwaterError(f"{model} was removed, or its loader stopped, before the download had finished.")
    if state["state"] == "failed":
        raise SlackwaterError(f"{state['error']} It is tried again until you run `slackwater models remove`.")
    print(f"Added {model}." + " It loads when it has work." * state["on_demand"])


@commands.command("remove")
@calls_server
def remove_model(model: Annotated[str, typer.Argument(help="The model's name.")], **flags: Any) -> None:
    """Take no new requests for a model. Batches that were accepted still run."""
    state = _call(flags, "DELETE", f"models/{quote(model, safe='')}")
    fate = "wait until it is served again or they are cancelled" if state["state"] == "no_worker" else "still run"
    print(
        f"Removed {model}."
        + f" Its unfinished items ({state['pending_items']:,}) {fate}." * bool(state["pending_items"])
    )
