"""The `slackwater` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import os
import sys
from dataclasses import fields
from enum import StrEnum
from typing import Annotated, Any

import typer

from slackwater.cli.bench.command import bench
from slackwater.cli.bulk.command import run
from slackwater.cli.commands import accounts, admin, batches, models
from slackwater.cli.commands.status import status
from slackwater.cli.flags import STORE, with_flags
from slackwater.cli.installation import name_and_version, require_server
from slackwater.core.config import load_settings
from slackwater.core.errors import SlackwaterError, StartupError
from slackwater.core.settings import Settings

app = typer.Typer(
    help="Self-hosted inference that runs queued requests in the capacity live traffic leaves.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(accounts.commands, name="accounts")
app.add_typer(admin.keys, name="keys")
app.add_typer(batches.commands, name="batches")
app.add_typer(models.commands, name="models")

_CLIENT_COMMANDS = (run, status, admin.controls, admin.pause, admin.resume, admin.usage)
_IN_THE_SMALL_CLIENT = {*(each.__name__ for each in _CLIENT_COMMANDS), *(each.name for each in app.registered_groups)}


def _print_version(asked: bool) -> None:
    if asked:
        print(name_and_version())
        raise typer.Exit


@app.callback()
def _before_each_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    if context.invoked_subcommand not in _IN_THE_SMALL_CLIENT:
        require_server(f"`slackwater {context.invoked_subcommand}`")


_SERVICE = [*STORE, "redis_url", "log_format"]
_GATEWAY = """host port admin_key metrics_key stream_choices requests_per_minute tokens_per_minute drain_s max_body_mb
    max_request_mb max_batch_requests max_json_depth min_free_mb webhook_allow image_urls sampling_defaults
    buffer_mb client_timeout_s max_json_values max_sync_requests on_demand_wait_s cors_origin"""
_WORKER = """attach attach_key cpu_dtype quantize kv_cache_dtype max_step_tokens max_graph_tokens
    model alias device devices memory_share threads kv_cache_mb context_length slots max_sync_requests
    worker_host worker_port advertise_host drain_s hang_s lease_s gpu_kernels image_urls webhook_allow
    tensor_parallel expert_parallel nnodes node_rank master_addr master_port
    role prefill_min_tokens prefill_timeout_s on_demand on_demand_idle_s on_demand_turn_s"""
_TASKS = "retention_days webhook_allow webhook_timeout_s"


@app.command()
@with_flags(field.name for field in fields(Settings))
def serve(**flags: Any) -> None:
    """Run the gateway, a worker for each model, and the tasks on this machine.

    Every flag is also a variable, such as SLACKWATER_PORT, and a key in the --config file.
    """
    from slackwater.cli.commands.serve import serve

    if (settings := load_settings(flags, os.environ)).role != "both":
        raise StartupError(
            f"--role {settings.role} is for `slackwater worker`, since each role needs a command of its own."
        )
    serve(settings)


@app.command()
@with_flags([*_SERVICE, *_GATEWAY.split()])
def gateway(**flags: Any) -> None:
    """Run one gateway of a fleet: the HTTP API."""
    from slackwater.cli.commands.fleet import gateway

    gateway(load_settings(flags, os.environ))


@app.command()
@with_flags([*_SERVICE, *_WORKER.split()])
def worker(**flags: Any) -> None:
    """Run this machine's part of a fleet: a replica of each model on each device."""
    from slackwater.cli.commands.serve import worker

    worker(load_settings(flags, os.environ))


@app.command()
@with_flags([*_SERVICE, *_TASKS.split()])
def tasks(**flags: Any) -> None:
    """Run a fleet's webhook deliveries, recovery of dead leases, and retention."""
    from slackwater.cli.commands.fleet import tasks

    tasks(load_settings(flags, os.environ))


@app.command()
@with_flags(STORE)
def migrate(**flags: Any) -> None:
    """Create the database's tables, or bring them up to this release."""
    from slackwater.cli.commands.fleet import migrate

    migrate(load_settings(flags, os.environ))


@app.command()
@with_flags(STORE)
def copy_database(**flags: Any) -> None:
    """Copy the SQLite installation in --data-dir into the empty PostgreSQL database at --database-url."""
    from slackwater.cli.commands.fleet import copy

    copy(load_settings(flags, os.environ))


@app.command()
@with_flags(STORE)
def workers(**flags: Any) -> None:
    """List the workers."""
    from slackwater.cli.commands.operate import list_workers

    list_workers(load_settings(flags, os.environ))


@app.command()
@with_flags(STORE)
def drain(
    names: Annotated[list[str] | None, typer.Argument(help="Workers or hosts.  [default: this host]")] = None,
    wait: Annotated[bool, typer.Option(help="Return only once they have left.")] = True,
    **flags: Any,
) -> None:
    """Make workers give back their queued items, finish their live requests, and exit."""
    from slackwater.cli.commands.operate import drain

    drain(load_settings(flags, os.environ), names or [], wait=wait)


@app.command()
@with_flags([*_SERVICE, *_WORKER.split()])
def doctor(**flags: Any) -> None:
    """Check the store, Redis, the device, NVML, each model and each attached server. Give it your `serve` flags."""
    from slackwater.cli.commands.doctor import doctor

    doctor(load_settings(flags, os.environ))


class _Role(StrEnum):
    WORKER = "worker"
    TASKS = "tasks"


@app.command()
@with_flags(STORE)
def health(role: _Role, **flags: Any) -> None:
    """Exit with 0 if a process of this role on this machine is making progress. A gateway has /health/ready."""
    from slackwater.cli.commands.operate import check_health

    check_health(load_settings(flags, os.environ), role)


for command in (*_CLIENT_COMMANDS, bench):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Answers may hold what the terminal cannot show. Windows would write a pipe or a file in its legacy code page.
        sys.stdout.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")
    try:
        # On Windows, Typer would replace $NAME, %NAME% and * in every argument, a prompt included.
        app(prog_name="slackwater", windows_expand_args=False)
    except SlackwaterError as error:
        sys.exit(str(error))
