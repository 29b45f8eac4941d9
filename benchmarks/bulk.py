"""`slackwater run` on a large table, with a backend that does no work: its time, and its peak memory.

python -m benchmarks.bulk 300000
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from pyarrow import parquet
from xlsxwriter import Workbook

from benchmarks.idle_fleet import PeakMemory, idle_fleet
from benchmarks.no_work import WIDTH
from benchmarks.servers import record
from slackwater.cli.bench.target import words
from tests.support.serving import SLACKWATER, environment

SCHEMA = {"properties": {"topic": {"enum": ["billing", "login"]}, "urgent": {"type": "boolean"}}}
STEPS = {
    "classify": ["in.xlsx", "-o", "topics.csv", "--prompt", "Classify: {subject} {body}", "--schema", "schema.json"],
    "embed": ["topics.csv", "-o", "vectors.parquet", "--embed", "body"],
}


def measure(rows: int, folder: Path) -> dict[str, dict[str, float]]:
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    with Workbook(folder / "in.xlsx") as book:  # with its text in one shared table, as Excel saves it
        sheet, dice = book.add_worksheet(), random.Random(0)
        sheet.write_row(0, 0, ["id", "opened", "subject", "body"])
        for n in range(rows):
            sheet.write_row(n + 1, 0, [f"{n:07}", "01/02/2026", words(6, n), words(dice.randint(20, 140), -n)])
    figures = {}
    with idle_fleet(folder, encoder=True) as fleet:
        variables = environment(
            SLACKWATER_URL=fleet.url, SLACKWATER_API_KEY=fleet.key, SLACKWATER_DATA_DIR=folder / "client"
        )
        for name, flags in STEPS.items():
            began, process = time.monotonic(), subprocess.Popen([SLACKWATER, "run", *flags], cwd=folder, env=variables)
            with PeakMemory(psutil.Process(process.pid)) as memory:
                assert process.wait() == 0
            figures[name] = {"seconds": time.monotonic() - began, "peak_mb": memory.peak / 1e6}
    result = parquet.read_table(folder / "vectors.parquet", columns=["id", "topic", "embedding"])
    assert result["id"].to_pylist() == [f"{n:07}" for n in range(rows)] and not result["topic"].null_count
    assert len(result["embedding"][rows - 1]) == WIDTH
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record("bulk", figures := measure(int(sys.argv[1]), Path(temporary)))
    print(json.dumps(figures, indent=1))
