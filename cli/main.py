"""The `slackwater` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields
from enum import StrEnum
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

_STORE = ["data_dir", "database_url"]
_SERVICE = [*_STORE, "redis_url", "log_format"]
_GATEWAY = """host port admin_key metrics_key stream_choices requests_per_minute tokens_per_minute drain_s max_body_mb
    max_request_mb max_batch_requests max_json_depth min_free_mb webhook_allow"""
_WORKER = """model alias device devices memory_share threads kv_cache_mb context_length slots max_sync_requests
    worker_host worker_port advertise_host drain_s hang_s lease_s"""
_TASKS = "retention_days webhook_allow webhook_timeout_s"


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
    from slackwater.cli.serve import serve

    serve(load_settings(flags, os.environ))


@app.command()
@_with_flags([*_SERVICE, *_GATEWAY.split()])
def gateway(**flags: Any) -> None:
    """Run one gateway of a fleet: the HTTP API."""
    from slackwater.cli.fleet import gateway

    gateway(load_settings(flags, os.environ))


@app.command()
@_with_flags([*_SERVICE, *_WORKER.split()])
def worker(**flags: Any) -> None:
    """Run this machine's part of a fleet: a replica of each model on each device."""
    from slackwater.cli.serve import worker

    worker(load_settings(flags, os.environ))


@app.command()
@_with_flags([*_SERVICE, *_TASKS.split()])
def tasks(**flags: Any) -> None:
    """Run a fleet's webhook deliveries, recovery of dead leases, and retention."""
    from slackwater.cli.fleet import tasks

    tasks(load_settings(flags, os.environ))


@app.command()
@_with_flags(_STORE)
def migrate(**flags: Any) -> None:
    """Create the database's tables, or bring them up to this release."""
    from slackwater.cli.fleet import migrate

    migrate(load_settings(flags, os.environ))


@app.command()
@_with_flags(_STORE)
def copy_database(**flags: Any) -> None:
    """Copy the SQLite installation in --data-dir into the empty PostgreSQL database at --database-url."""
    from slackwater.cli.fleet import copy

    copy(load_settings(flags, os.environ))


@app.command()
@_with_flags(_STORE)
def workers(**flags: Any) -> None:
    """List the workers."""
    from slackwater.cli.operate import list_workers

    list_workers(load_settings(flags, os.environ))


@app.command()
@_with_flags(_STORE)
def drain(
    names: Annotated[list[str] | None, typer.Argument(help="Workers or hosts.  [default: this host]")] = None,
    wait: Annotated[bool, typer.Option(help="Return only once they have left.")] = True,
    **flags: Any,
) -> None:
    """Make workers give back their queued items, finish their live requests, and exit."""
    from slackwater.cli.operate import drain

    drain(load_settings(flags, os.environ), names or [], wait=wait)


class _Checked(StrEnum):
    WORKER = "worker"
    TASKS = "tasks"


@app.command()
@_with_flags(_STORE)
def health(role: _Checked, **flags: Any) -> None:
    """Exit with 0 if a process of this role on this machine is making progress. A gateway has /health/ready."""
    from slackwater.cli.operate import check_health

    check_health(load_settings(flags, os.environ), role)


@keys.command("create")
@_with_flags(_STORE)
def create_key(
    account: Annotated[str, typer.Argument(help="It is created if it is new.")],
    requests_per_minute: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Limits sync requests.")] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Limits sync tokens.")] = None,
    **flags: Any,
) -> None:
    """Make a key for an account and print it. It cannot be shown again."""
    from slackwater.cli.keys import create

    print(create(load_settings(flags, os.environ), account, requests_per_minute, tokens_per_minute))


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
