"""The flags of `slackwater run`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from slackwater.cli.flags import with_flags
from slackwater.core.config import load_settings


@with_flags(["data_dir", "attach", "attach_key", "device"])
def run(
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="A .csv, .tsv, .xlsx, .parquet or .jsonl file, or a folder or glob of them. It may be a URL.",
        ),
    ],
    out: Annotated[
        str | None, Option("--out", "-o", help="A file of any of those kinds, or a folder/ for a file per input file.")
    ] = None,
    prompt: Annotated[str | None, Option(help="With columns in braces: 'Classify: {subject} {body}'.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    schema: Annotated[Path | None, Option(help="A JSON schema's file. Its fields become columns.")] = None,
    embed: Annotated[str | None, Option(metavar="COLUMN", help="Make a vector of this column.")] = None,
    model: Annotated[str | None, Option(help="[default: the server's only one that suits]")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The limit for each answer.  [default: 1024]")] = None,
    temperature: Annotated[float | None, Option(min=0, max=5, help="[default: 0]")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut a row that is past the model's context to fit.")] = False,
    sample: Annotated[
        int | None, Option(min=1, max=1000, help="First run this many rows, and show their answers and an estimate.")
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Go on after the sample without asking.")] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the rows that failed again.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Run every row, and reuse no earlier answer.")] = False,
    encoding: Annotated[str, Option(help="The encoding of a text file, such as cp1252 or utf-16.")] = "utf-8",
    separator: Annotated[str | None, Option(help="The cell separator.  [default: found from the header]")] = None,
    quotes: Annotated[bool, Option(help="Whether a quotation mark can enclose a cell.")] = True,
    header_row: Annotated[
        int | None, Option(min=1, help="The header's row number.  [default: the first with the columns]")
    ] = None,
    sheet: Annotated[str | None, Option(help="A workbook's sheet.  [default: the one with the columns]")] = None,
    batch_rows: Annotated[int, Option(min=1, help="The most rows in one submit.")] = 20_000,
    priority: Annotated[
        int | None, Option(help="Among the account's batches, the highest runs first.  [default: 0]")
    ] = None,
    not_before: Annotated[str | None, Option(metavar="TIME", help="Such as 2027-03-01T22:00+01:00.")] = None,
    completion_window: Annotated[
        str | None, Option(metavar="TIME", help="Such as 30m or 12h. Rows that have not run by then are left out.")
    ] = None,
    **flags: Any,
) -> None:
    """Run every row of a file, and write the rows with their answers.

    With no --prompt or --embed, each line of a .jsonl file is an OpenAI batch line or a Workers AI request.

    It uses the running server, or starts one for the job. The same command again goes on where it stopped.
    After an edit, only the rows whose request changed run.
    It exits with 0 if every row has an answer, even one that is marked as cut short, and with 3 if some have none.
    """
    from slackwater.cli.bulk.run import RunOptions, TaskOptions, run_file
    from slackwater.cli.bulk.tables import ReadOptions

    task_options = TaskOptions(prompt, system, schema, embed, max_tokens, temperature, truncate)
    read_options = ReadOptions(encoding, separator, header_row, sheet, quotes)
    schedule = {"priority": priority, "not_before": not_before, "completion_window": completion_window}
    options = RunOptions(
        files,
        out,
        task_options,
        read_options,
        model,
        sample,
        yes,
        retry_failed,
        fresh,
        batch_rows,
        bool(flags["attach"]),
        schedule,
    )
    raise Exit(run_file(load_settings(flags, os.environ), options))
