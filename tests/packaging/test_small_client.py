"""The small client's wheel, with only the libraries that it declares, and without what Windows lacks."""

import json
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import openpyxl
import pytest
from packaging.requirements import Requirement

from tests.support.distributions import CLIENT, ROOT, build_wheel, read_csv, run
from tests.support.services import free_port

SERVER, SMALL = (tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"] for name in (".", CLIENT))


def with_dependencies(requirements, extras=("",)):
    for each in map(Requirement, requirements):
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            yield (found := distribution(each.name))
            yield from with_dependencies(found.requires or [], ("", *each.extras))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Its libraries are links to this environment's, which is quicker than installing them."""
    folder = tmp_path_factory.mktemp("client")
    wheel = build_wheel(ROOT / CLIENT, folder)
    venv.create(folder / "venv", symlinks=True)
    install = ["pip", "install", "--no-deps", "--offline", "--no-cache", "--python", folder / "venv", wheel]
    subprocess.run([sys.executable, "-m", "uv", *install], check=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    libraries = with_dependencies(SMALL["dependencies"])
    for path in {each.locate_file(file.parts[0]) for each in libraries for file in each.files}:
        if path.name not in ("..", "__pycache__"):
            (packages / path.name).symlink_to(path)
    shutil.copy(Path(__file__).with_name("without_posix.py"), packages)
    (packages / "without_posix.pth").write_text("import without_posix")
    return folder / "venv/bin"


@pytest.fixture
def command(installed, shared, tmp_path):
    def run_command(*arguments, program="slackwater", **variables):
        server = {"SLACKWATER_URL": shared.url, "SLACKWATER_API_KEY": shared.admin_key}
        return run(installed / program, *arguments, cwd=tmp_path, PYTHONWARNDEFAULTENCODING=1, **server | variables)

    return run_command


def test_the_two_distributions_agree_on_their_version_and_on_every_range():
    def requirements(project):
        return {
            *project["dependencies"],
            *(each for extra in project["optional-dependencies"].values() for each in extra),
        }

    assert (SMALL["version"], SMALL["requires-python"]) == (SERVER["version"], SERVER["requires-python"])
    assert set(SMALL["dependencies"]) <= set(SERVER["dependencies"])
    assert requirements(SMALL) <= requirements(SERVER)


def test_it_brings_no_part_of_the_server(installed):
    (packages,) = installed.parent.glob("lib/*/site-packages")
    assert {each.name for each in (packages / "slackwater").iterdir()} == {"LICENSE", "cli", "client", "core"}
    heavy = {"torch", "numpy", "pyarrow", "psycopg", "sqlalchemy", "fastapi"}
    assert heavy.isdisjoint(each.name for each in packages.iterdir())


def test_version_names_the_distribution(command, tmp_path):
    assert command("--version").stdout == f"slackwater-client {SMALL['version']}\n"
    whole = run(Path(sys.executable).with_name("slackwater"), "--version", cwd=tmp_path)
    assert whole.stdout == f"slackwater {SERVER['version']}\n"


@pytest.mark.parametrize(("code", "missing"), [("import fcntl", "fcntl"), ("import signal; signal.SIGHUP", "SIGHUP")])
def test_what_windows_lacks_is_really_hidden(command, code, missing):
    failed = command("-c", f"__name__ = 'slackwater.example'; {code}", program="python")
    assert failed.returncode == 1
    assert missing in failed.stderr.splitlines()[-1]


def test_a_table_goes_through_a_server_and_the_job_can_be_managed(command, tmp_path):
    (tmp_path / "in.csv").write_text("body\ncafé 東京\nsecond\n", encoding="utf-8")
    (tmp_path / "in.jsonl").write_text('{"body": "café 東京"}\n{"body": "second"}\n', encoding="utf-8")
    book = openpyxl.Workbook()
    for cell in ("body", "café 東京", "second"):
        book.active.append([cell])
    book.save(tmp_path / "in.xlsx")
    for source, output in (("in.csv", "out.xlsx"), ("in.xlsx", "out.jsonl"), ("in.jsonl", "out.csv")):
        done = command("run", source, "-o", output, "--model", "m", "--prompt", output + " {body}")
        assert done.returncode == 0, done.stderr
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"].value == "out.xlsx café 東京"
    assert json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0])["answer"] == "out.jsonl café 東京"
    assert [row["answer"] for row in read_csv(tmp_path / "out.csv")] == ["out.csv café 東京", "out.csv second"]
    job = json.loads(command("batches", "jobs", "--json").stdout)[0]["id"]
    assert "second" in command("batches", "tail", job).stdout
    assert command("batches", "delete", job).stdout == f"Deleted {job}.\n"


def test_a_schema_and_request_lines_need_nothing_of_the_server(command, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "object", "properties": {"n": {"type": "integer"}}}')
    (tmp_path / "in.jsonl").write_text(json.dumps({"body": '{"n": 7}'}))
    done = command("run", "in.jsonl", "-o", "out.csv", "--model", "m", "--prompt", "{body}", "--schema", "schema.json")
    assert done.returncode == 0, done.stderr
    assert read_csv(tmp_path / "out.csv")[0]["n"] == "7"

    (tmp_path / "lines.jsonl").write_text('{"prompt": "one two"}\n')
    done = command("run", "lines.jsonl", "-o", "out.jsonl", "--model", "m")
    assert done.returncode == 0, done.stderr
    assert "one two" in (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(
    "arguments", ["status", "usage", "controls m", "resume", "keys create bob", "accounts list", "models list"]
)
def test_the_other_client_commands_work(command, arguments):
    done = command(*arguments.split())
    assert done.returncode == 0, done.stderr
    assert done.stdout


@pytest.mark.parametrize("arguments", ["serve", "bench", "keys create bob", "run in.csv -o out.csv --prompt {body}"])
def test_what_needs_the_server_says_what_to_install(command, tmp_path, arguments):
    (tmp_path / "in.csv").write_text("body\nhello\n")
    failed = command(*arguments.split(), SLACKWATER_URL="", SLACKWATER_PORT=free_port())
    assert failed.returncode == 1
    assert "Traceback" not in failed.stderr
    assert "pip install ." in failed.stderr.splitlines()[-1]


@pytest.mark.parametrize(("source", "extra"), [("in.parquet", "pyarrow"), ("s3://bucket/in.csv", "s3fs")])
def test_a_missing_extra_is_named(command, shared, tmp_path, source, extra):
    (tmp_path / "in.parquet").write_bytes(b"PAR1")
    failed = command("run", source, "-o", "out.csv", "--model", "m", "--prompt", "{body}", AWS_ENDPOINT_URL=shared.url)
    assert failed.returncode == 1
    assert "Traceback" not in failed.stderr
    assert f"pip install {extra}" in failed.stderr


def test_on_windows_arguments_are_not_expanded_and_a_pipe_gets_utf_8(command):
    as_on_windows = """
import os, sys, types, typer.core, slackwater.cli.main as cli
typer.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
cli.sys = types.SimpleNamespace(**vars(sys) | {"platform": "win32"})
cli.main()
"""
    arguments = ["-c", as_on_windows, "keys", "create", "carol", "--name", "東京 $PRICE"]
    assert command(*arguments, program="python", PRICE=5).returncode == 0
    listed = command("-c", as_on_windows, "keys", "list", program="python", PYTHONIOENCODING="cp1252")
    assert "東京 $PRICE" in listed.stdout
