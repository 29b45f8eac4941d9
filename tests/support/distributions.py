"""Builds Slackwater's two distributions, and runs what they install outside the checkout."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.serving import environment

ROOT = Path(__file__).parents[2]
CLIENT = "slackwater-client"


def copy_source(target: Path) -> Path:
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "tests", "benchmarks", "docs")
    return shutil.copytree(ROOT, target, ignore=left_out)


def build_wheel(project: Path, folder: Path) -> Path:
    """By way of the sdist, so that a file that either one lacks is missed."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def run(program: Path, *arguments: object, cwd: Path, **variables: object) -> subprocess.CompletedProcess[str]:
    command, variables = [program, *map(str, arguments)], {"SLACKWATER_DATA_DIR": cwd / "data"} | variables
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=200)


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
